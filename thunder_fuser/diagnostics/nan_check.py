"""`check_nans`: raises at the first fusion whose results hold a NaN, and says where that began."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.printer import node_names
from ..program.sources import Line, Producer, Provenance
from ..runtime.errors import FusionError
from ..runtime.unwrapping import copy_in_same_layout
from .comparing import first_nan, has_nan, masked_fill
from .nan_boundary import cause_of, quoted
from .nan_origin import NanOrigin, find_origin

# The origin of the NaN in each tensor that only the backward reads. It is an error only if it reaches a result there.
_saved_nans: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()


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
    had_nans = {value: before[graph.inputs.index(target)].isnan() for target, value in graph.updates}
    found = _with_new_nans(graph, args, outputs, had_nans)
    saved = {graph.outputs[position] for position in provenance.only_saved} - had_nans.keys()

    def origin_of(*nodes: Node) -> NanOrigin | None:
        return find_origin(replace(graph, outputs=nodes, updates=()), before, device, had_nans)

    if (spoilt := next((x for node, x in found if node not in saved), None)) is None:
        for node, x in found:
            if origin := origin_of(node):
                _saved_nans[x.untyped_storage()] = _explanation(subject, graph, provenance, origin, args)
        return outputs
    if origin := origin_of(*(node for node, _ in found if node not in saved)):
        error = NanError(_explanation(subject, graph, provenance, origin, args))
    else:
        error = NanError(
            f"{subject} has a NaN at element {list(first_nan(spoilt))} of a result of shape {list(spoilt.shape)}, "
            "which its ops do not make one by one. Rounding at the edge of a domain can do that; "
            f"validate_fusions=True tells it from a fault in the kernel.{''.join(map(quoted, provenance.lines))}"
        )
    error.inputs = before
    raise error


def _with_new_nans(
    graph: Graph, args: Sequence[Any], outputs: Sequence[Tensor], had_nans: Mapping[Node, Tensor]
) -> list[tuple[Node, Tensor]]:
    """An input may have had NaNs all along, as a cache from `torch.empty` has in the rows that nobody reads.

    So a view of one does not count, and an update only where `had_nans` is false.
    """
    given = {x.untyped_storage() for x in args if isinstance(x, Tensor)}
    results = [(node, x) for node, x in zip(graph.outputs, outputs, strict=True) if x.untyped_storage() not in given]
    for target, value in graph.updates:
        results.append((value, masked_fill(args[graph.inputs.index(target)].detach(), had_nans[value], 0)))
    return [(node, x) for node, x in results if has_nan(x)]


def _explanation(subject: str, graph: Graph, provenance: Provenance, origin: NanOrigin, args: Sequence[Any]) -> str:
    node = origin.node
    where = f"element {list(origin.element)} of shape {list(node.shape)}"
    line = provenance.line_of.get(graph.nodes.index(node)) or _line_of_reader(graph, provenance, node)
    if node not in graph.inputs:
        name = f", {name} in the repro" if (name := node_names(graph).get(node)) else ""
        lines = [line] if line else provenance.lines
        return f"{subject} makes a NaN: {_call(origin)}, at {where}{name}{''.join(map(quoted, lines))}"
    position = graph.inputs.index(node)
    if isinstance(given := args[position], Tensor) and (earlier := _saved_nans.get(given.untyped_storage())):
        return f"{earlier}\nIt was saved, and spoils the results of {subject.rstrip(',')}."
    cause = cause_of(provenance.producers[position] if provenance.producers else Producer())
    read_at = f"\nThe fusion reads it at{quoted(line)}" if line else ""
    return f"{subject} was given a NaN, at {where} of in{position}. It {cause}{read_at}"


def _call(origin: NanOrigin) -> str:
    op = origin.node.op
    if op == "constant":
        return "a constant NaN"
    if op == "cast" and origin.operands:  # float8_e4m3fn has no infinity to overflow to.
        return f"a cast of {origin.operands[0]:g} to {origin.node.dtype}"
    if origin.operands:
        return f"{op}({', '.join(f'{value:g}' for value in origin.operands)})"
    joins_many = OPS[op].kind in (Kind.LIBRARY, Kind.SCAN, Kind.SCATTER, Kind.SEGMENTED)
    return f"{op} over infinite values" if joins_many else op


def _line_of_reader(graph: Graph, provenance: Provenance, node: Node) -> Line | None:
    return next((line for at, line in provenance.line_of.items() if node in graph.nodes[at].args), None)
