"""Evaluates a graph with ATen, op by op: the reference for every kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .builder import convert_number
from .graph import Graph, Node, Number
from .ops import OPS


def evaluate(
    graph: Graph, args: Sequence[Tensor | Number], device: torch.device | str, *, float64: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the new value of each updated input. No argument is changed.

    With `float64`, every floating-point value is computed in float64, and casts between floats do not round.
    """
    last_use = {arg: node for node in graph.nodes for arg in node.args}
    results = {*graph.outputs, *(value for _, value in graph.updates)}
    given = dict(zip(graph.inputs, args, strict=True))
    values: dict[Node, Tensor] = {}
    with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
        for node in graph.nodes:
            dtype = torch.float64 if float64 and node.dtype.is_floating_point else node.dtype
            values[node] = _value(node, dtype, given.get(node), [values[arg] for arg in node.args], device).to(dtype)
            for arg in set(node.args):
                if last_use[arg] is node and arg not in results:
                    del values[arg]
    return [values[output] for output in graph.outputs], [values[value] for _, value in graph.updates]


def _value(node: Node, dtype: torch.dtype, given: Any, args: list[Tensor], device: torch.device | str) -> Tensor:
    attrs = node.attrs
    if isinstance(given, Tensor):
        return given.detach().to(device)
    if node.op in ("scalar", "constant"):
        number = convert_number(attrs.get("value", given), node.dtype)
        wide = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else node.dtype, device=device)
        return wide.to(node.dtype)
    if node.op == "iota":
        return torch.arange(attrs["length"], device=device) * attrs["step"] + attrs["start"]
    if node.op == "cast":
        attrs = {"dtype": dtype}
    if node.op == "nextafter":
        args = [arg.to(node.dtype) for arg in args]
    meaning = OPS[node.op].aten
    assert meaning is not None
    return meaning(*args, **attrs)
