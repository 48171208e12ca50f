"""Builds graphs. A graph's printed form is a sequence of calls to this class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from ..indexing.sizes import Guards, evaluated
from .graph import Graph, GraphError, Node, Number, Shape, ancestors, by_symbol, symbol_name
from .infer import require
from .ops import OPS


class GraphBuilder:
    """Has a method for each op of the table: operands by position, attributes by name.

    A Python number among the operands becomes a constant of the other operands' dtype.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._inputs: list[Node] = []
        self._updates: dict[Node, Node] = {}
        self._guards = Guards()
        self._sizes: list[int] = []

    def size(self, value: int) -> int:
        """A size that changes between calls, and is `value` in this one. Shapes and bounds may be computed from it."""
        require(type(value) is int, f"size: {value!r} is not an int")
        self._sizes.append(value)
        return self._guards.symbol(symbol_name(len(self._sizes) - 1), value, low=min(value, 0))

    def input(self, shape: Shape, dtype: torch.dtype) -> Node:
        """A tensor argument."""
        return self.apply("input", shape=shape, dtype=dtype)

    def scalar(self, dtype: torch.dtype) -> Node:
        """An argument of rank 0 that may be a Python number or a tensor on either the CPU or the device."""
        return self.apply("scalar", dtype=dtype)

    def constant(self, value: Number, dtype: torch.dtype) -> Node:
        return self.apply("constant", value=convert_number(value, dtype), dtype=dtype)

    def update(self, target: Node, value: Node) -> None:
        """Overwrites the input `target` once all else is computed. A later update of it replaces this one."""
        require(target.op == "input" and self._owns(target) and self._owns(value), "update: the target is no input")
        require((target.shape, target.dtype) == (value.shape, value.dtype), f"update: {value} does not fit {target}")
        self._updates[target] = value

    def build(self, *outputs: Node) -> Graph:
        """The graph with these outputs. It keeps every input, and drops other nodes that nothing needs."""
        require(all(map(self._owns, outputs)), "an output is not a node of this builder")
        nodes = ancestors([*self._inputs, *outputs, *self._updates.values()])
        graph = Graph(tuple(nodes), tuple(self._inputs), outputs, tuple(self._updates.items()))
        return resized(replace(graph, template=graph), self._sizes) if self._sizes else graph

    def apply(self, op: str, *operands: Node | Number, **attrs: Any) -> Node:
        require(op in OPS, f"there is no op named {op!r}")
        attrs = {name: frozen(value) for name, value in attrs.items()}
        try:
            args = tuple(self._operand(op, operand, operands) for operand in operands)
            shape, dtype = OPS[op].infer(*args, **attrs)
        except (GraphError, TypeError) as error:
            raise GraphError(f"{op}: {error}") from None
        node = Node(len(self._nodes), op, args, MappingProxyType(attrs), shape, dtype)
        self._nodes.append(node)
        if op in ("input", "scalar"):
            self._inputs.append(node)
        return node

    def __getattr__(self, op: str) -> Callable[..., Node]:
        if op not in OPS:
            raise AttributeError(f"there is no op named {op!r}")
        return partial(self.apply, op)

    def _owns(self, node: object) -> bool:
        return isinstance(node, Node) and node.id < len(self._nodes) and self._nodes[node.id] is node

    def _operand(self, op: str, operand: Node | Number, operands: tuple[Node | Number, ...]) -> Node:
        if isinstance(operand, Node):
            require(self._owns(operand), f"{operand} is not a node of this builder")
            return operand
        dtype = number_dtype(op, operands)
        if dtype is None:
            raise GraphError("no operand tells the number's dtype; use constant(value, dtype)")
        return self.constant(operand, dtype)


def resized(graph: Graph, sizes: Sequence[int]) -> Graph:
    """The graph with other values for its template's symbols. Each node keeps its position."""
    template, values = graph.template, by_symbol(sizes)
    assert template is not None
    g = GraphBuilder()
    new: dict[Node, Node] = {}
    for node in template.nodes:
        new[node] = g.apply(node.op, *(new[arg] for arg in node.args), **evaluated(dict(node.attrs), values))
    for target, value in template.updates:
        g.update(new[target], new[value])
    built = g.build(*(new[output] for output in template.outputs))
    return replace(built, inputs=tuple(new[node] for node in template.inputs), template=template, sizes=tuple(sizes))


def number_dtype(op: str, operands: tuple[Any, ...]) -> torch.dtype | None:
    """The dtype that Python numbers take among these operands."""
    values = operands[1:] if op == "where" else operands
    return next((operand.dtype for operand in values if hasattr(operand, "dtype")), None)


def convert_number(value: Number, dtype: torch.dtype) -> Number:
    """`value` as the Python type for `dtype`. Integers wrap; floats are rounded only where they are used."""
    require(isinstance(value, bool | int | float), f"{value!r} is not a number")
    if dtype == torch.bool:
        return bool(value)
    try:
        if dtype.is_floating_point:
            return float(value)
        limits = torch.iinfo(dtype)
        return (int(value) - limits.min) % 2**limits.bits + limits.min
    except (OverflowError, ValueError, TypeError):
        raise GraphError(f"{value!r} has no value in {dtype}") from None


def frozen(value: Any) -> Any:
    """An attribute with tuples in place of lists and ranges."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | range) else value
