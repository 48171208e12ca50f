"""Evaluates a graph with ATen, op by op: the reference for every kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .builder import convert_number
from .graph import FLOAT8S, Graph, Node, Number
from .ops import OPS, Kind


def evaluate(
    graph: Graph, args: Sequence[Tensor | Number], device: torch.device | str, *, float64: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the new value of each updated input. No argument is changed.

    With `float64`, every floating-point value is computed in float64, and casts between floats do not round.
    """
    results = walk(graph, args, device, lambda node, operands: evaluate_node(node, operands, device, float64=float64))
    if float64:  # An input that is returned as it is has not been widened yet.
        results = [result.to(_computed_in(result.dtype, float64)) for result in results]
    return results[: len(graph.outputs)], results[len(graph.outputs) :]


def walk(
    graph: Graph,
    args: Sequence[Tensor | Number],
    device: torch.device | str,
    compute: Callable[[Node, list[Tensor]], Tensor],
) -> list[Tensor]:
    """The outputs and then the updates, where `compute(node, operands)` gives each node that is not an input.

    A value is dropped after its last use, so that a large graph needs little memory.
    """
    results = [*graph.outputs, *(value for _, value in graph.updates)]
    kept, last_use = set(results), {arg: node for node in graph.nodes for arg in node.args}
    given = dict(zip(graph.inputs, args, strict=True))
    values: dict[Node, Tensor] = {}
    with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
        for node in graph.nodes:
            if node in given:
                values[node] = _as_tensor(given[node], node.dtype, device)
            else:
                values[node] = compute(node, [values[arg] for arg in node.args])
            for arg in set(node.args) - kept:
                if last_use[arg] is node:
                    del values[arg]
    return [values[node] for node in results]


def evaluate_node(
    node: Node, operands: Sequence[Tensor], device: torch.device | str, *, float64: bool = False
) -> Tensor:
    """The value of one op, for use inside `walk`. `float64` means what it does for `evaluate`."""
    dtype = _computed_in(node.dtype, float64)
    args = [operand.to(_computed_in(arg.dtype, float64)) for arg, operand in zip(node.args, operands, strict=True)]
    return _value(node, dtype, args, device).to(dtype)


def _computed_in(dtype: torch.dtype, float64: bool) -> torch.dtype:
    return torch.float64 if float64 and dtype.is_floating_point else dtype


def _as_tensor(given: Tensor | Number, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().to(device).to(dtype)
    number = convert_number(given, dtype)
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else dtype, device=device).to(dtype)


def _value(node: Node, dtype: torch.dtype, args: list[Tensor], device: torch.device | str) -> Tensor:
    attrs = node.attrs
    if node.op == "constant":
        return _as_tensor(attrs["value"], node.dtype, device)
    if node.op == "iota":
        return torch.arange(attrs["length"], device=device) * attrs["step"] + attrs["start"]
    if node.op == "cast":
        attrs = {"dtype": dtype}
    if node.op == "nextafter":
        args = [arg.to(node.dtype) for arg in args]
    if node.op != "cast" and (OPS[node.op].kind is not Kind.REINDEX or node.op == "flip"):
        args = [arg.float() if arg.dtype in FLOAT8S else arg for arg in args]  # ATen has few ops for these.
    meaning = OPS[node.op].aten
    assert meaning is not None
    return meaning(*args, **attrs)
