"""A region as the graph of one fusion, which is what the compiler takes and a repro prints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..indexing.sizes import evaluated, symbols_in
from ..ir import Graph, GraphBuilder, Node
from ..ir.graph import Shape
from .ops import CONTIGUOUS, PRESERVED, is_always_view
from .statements import Op, Operand, Region, Source, Value


@dataclass(frozen=True)
class FusionGraph:
    graph: Graph
    arguments: list[Value]  # The value for each input. A number that is read in two dtypes is two inputs.
    sources: dict[Node, Source]  # For the nodes that have one.
    symbols: list[str]  # The program's name for each of the graph's sizes.


def fusion_graph(region: Region, strides: Mapping[Value, Shape] | None = None) -> FusionGraph:
    """If `strides` has symbolic ones for an operand, the graph has sizes that change even if its shapes do not."""
    lowering = _Lowering(region.device)
    for op in region.ops:
        lowering.add(op)
    if strides and not lowering.sizes:
        lowering.in_own_sizes([strides.get(value) for value in lowering.arguments])
    graph = lowering.build(region.results)
    twins = zip((graph.template or graph).nodes, graph.nodes, strict=True)
    sources = {node: lowering.sources[twin] for twin, node in twins if twin in lowering.sources}
    return FusionGraph(graph, lowering.arguments, sources, list(lowering.sizes))


class _Lowering:
    def __init__(self, device: torch.device) -> None:
        self.arguments: list[Value] = []
        self.sources: dict[Node, Source] = {}
        self.sizes: dict[str, int] = {}  # The graph's symbol for each of the program's.
        self._g = GraphBuilder()
        self._device = device
        self._nodes: dict[Value, Node] = {}
        self._numbers: dict[tuple[Value, torch.dtype], Node] = {}
        # A graph's inputs keep their old values until it ends. So after a write, arithmetic reads the value that was
        # written, while an output or another write needs the input itself, or a view of it. Those stand here.
        self._in_memory: dict[Value, Node] = {}

    def add(self, op: Op) -> None:
        if op.name == "write":
            self._write(op)
            return
        operands = [self._node(operand) for operand in op.operands]
        node = self._nodes[op.result] = self._apply(op, *operands)
        if op.source and op.name != "alias":
            self.sources[node] = op.source
        if is_always_view(op) and op.inputs[0] in self._in_memory:
            self._in_memory[op.result] = self._apply(op, self._in_memory[op.inputs[0]])

    def in_own_sizes(self, thing: Any) -> Any:
        """The graph numbers its symbols as it meets them, so that equal regions give equal graphs."""
        for symbol in symbols_in(thing):
            if symbol.text not in self.sizes:
                self.sizes[symbol.text] = self._g.size(symbol.value)
        return evaluated(thing, self.sizes) if self.sizes else thing

    def build(self, results: tuple[Value, ...]) -> Graph:
        return self._g.build(*(self._in_memory.get(result) or self._nodes[result] for result in results))

    def _apply(self, op: Op, *operands: Node) -> Node:
        if op.name == "alias":
            return operands[0]
        if op.name == "lay_out" and op.attrs["layout"] == CONTIGUOUS:
            return self._g.contiguous(*operands, order=tuple(range(len(op.result.shape))))
        return self._g.apply(
            "clone_like" if op.name == "lay_out" else op.name, *operands, **self.in_own_sizes(dict(op.attrs))
        )

    def _write(self, op: Op) -> None:
        source, target = op.inputs
        new, memory = self._node(source), self._in_memory.get(target) or self._node(target)
        self._g.update(memory, new)
        self._in_memory[op.result] = memory
        # What is computed from the new value is laid out after the target, and not after the source.
        self._nodes[op.result] = self._g.clone_like(new, memory, layout=PRESERVED) if len(target.shape) > 1 else new

    def _node(self, operand: Operand) -> Node:
        if isinstance(operand, Value):
            return self._tensor(operand)
        source, dtype = operand.source, operand.dtype
        if not isinstance(source, Value):
            return self._g.constant(source, dtype)
        if source.is_tensor:
            node = self._tensor(source)
            return node if node.dtype == dtype else self._g.cast(node, dtype=dtype)
        if (source, dtype) not in self._numbers:
            self._numbers[source, dtype] = self._g.scalar(dtype)
            self.arguments.append(source)
        return self._numbers[source, dtype]

    def _tensor(self, value: Value) -> Node:
        if value not in self._nodes:
            assert value.dtype is not None
            is_passed_by_value = value.device != self._device  # It is a CPU tensor of rank 0.
            g, shape = self._g, self.in_own_sizes(value.shape)
            self._nodes[value] = g.scalar(value.dtype) if is_passed_by_value else g.input(shape, value.dtype)
            self.arguments.append(value)
        return self._nodes[value]
