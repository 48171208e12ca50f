"""`check_nans`: raises at the first fusion whose results hold a NaN, and says where that began."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.printer import node_names
from ..program.sources import Line, Producer, Provenance
from ..runtime.errors import FusionError
from ..runtime.unwrapping import copy_in_same_layout
from .nan_boundary import cause_of, first_nan, has_nan, quoted
from .nan_origin import NanOrigin, find_origin


class NanError(FusionError):
    """A fusion's results hold a NaN. `inputs` are its arguments as they were before it ran."""

    inputs: Sequence[Any] = ()


def checked(
    subject: str,
    graph: Graph,
    provenance: Provenance,
    device: torch.device,
    run: Callable[..., list[Tensor]],
    *args: Any,
) -> list[Tensor]:
    """Returns `run(*args)`, or raises NanError."""
    before = [copy_in_same_layout(x) if graph.updates and isinstance(x, Tensor) else x for x in args]
    outputs = run(*args)
    given = dict(zip(graph.inputs, args, strict=True))
    results = [*outputs, *(given[target] for target, _ in graph.updates)]
    if (spoilt := next((x for x in results if has_nan(x)), None)) is None:
        return outputs
    if origin := find_origin(graph, before, device):
        error = NanError(_explanation(subject, graph, provenance, origin))
    else:
        error = NanError(
            f"{subject} has a NaN at element {list(first_nan(spoilt))} of a result of shape {list(spoilt.shape)}, "
            "which its ops do not make one by one. Rounding at the edge of a domain can do that; "
            f"validate_fusions=True tells it from a fault in the kernel.{''.join(map(quoted, provenance.lines))}"
        )
    error.inputs = before
    raise error


def _explanation(subject: str, graph: Graph, provenance: Provenance, origin: NanOrigin) -> str:
    node = origin.node
    where = f"element {list(origin.element)} of shape {list(node.shape)}"
    line = provenance.line_of.get(graph.nodes.index(node)) or _line_of_reader(graph, provenance, node)
    if node not in graph.inputs:
        name = f", {name} in the repro" if (name := node_names(graph).get(node)) else ""
        lines = [line] if line else provenance.lines
        return f"{subject} makes a NaN: {_call(origin)}, at {where}{name}{''.join(map(quoted, lines))}"
    position = graph.inputs.index(node)
    cause = cause_of(provenance.producers[position] if provenance.producers else Producer())
    read_at = f"\nThe fusion reads it at{quoted(line)}" if line else ""
    return f"{subject} was given a NaN, at {where} of in{position}. It {cause}{read_at}"


def _call(origin: NanOrigin) -> str:
    op = origin.node.op
    if op == "constant":
        return "a constant NaN"
    if origin.operands:
        return f"{op}({', '.join(f'{value:g}' for value in origin.operands)})"
    return f"{op} over infinite values" if OPS[op].kind is Kind.LIBRARY else op


def _line_of_reader(graph: Graph, provenance: Provenance, node: Node) -> Line | None:
    return next((line for at, line in provenance.line_of.items() if node in graph.nodes[at].args), None)
