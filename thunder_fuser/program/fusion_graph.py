"""A region as the graph of one fusion, which is what the compiler takes and a repro prints."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..ir import Graph, GraphBuilder, Node
from .ops import CONTIGUOUS, PRESERVED, is_always_view
from .statements import Op, Operand, Region, Source, Value


@dataclass(frozen=True)
class FusionGraph:
    graph: Graph
    arguments: list[Value]  # The value for each input. A number that is read in two dtypes is two inputs.
    sources: dict[Node, Source]  # For the nodes that have one.


def fusion_graph(region: Region) -> FusionGraph:
    lowering = _Lowering(region.device)
    for op in region.ops:
        lowering.add(op)
    return FusionGraph(lowering.build(region.results), lowering.arguments, lowering.sources)


class _Lowering:
    def __init__(self, device: torch.device) -> None:
        self.arguments: list[Value] = []
        self.sources: dict[Node, Source] = {}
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

    def build(self, results: tuple[Value, ...]) -> Graph:
        return self._g.build(*(self._in_memory.get(result) or self._nodes[result] for result in results))

    def _apply(self, op: Op, *operands: Node) -> Node:
        if op.name == "alias":
            return operands[0]
        if op.name == "lay_out" and op.attrs["layout"] == CONTIGUOUS:
            return self._g.contiguous(*operands, order=tuple(range(len(op.result.shape))))
        return self._g.apply("clone_like" if op.name == "lay_out" else op.name, *operands, **op.attrs)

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
            g = self._g
            self._nodes[value] = g.scalar(value.dtype) if is_passed_by_value else g.input(value.shape, value.dtype)
            self.arguments.append(value)
        return self._nodes[value]
