"""The builder that expansions write to. It knows the given graph, and notes what the problem has to know of theirs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...indexing.sizes import typical
from ...ir import OPS, Graph, Kind, Node
from ...ir.graph import Number, Shape, users_of
from ...ir.simplify import SimplifyingBuilder
from ..settings import Settings
from ..target import Target


class ExpandingBuilder(SimplifyingBuilder):
    """`strides` are those of the given graph's nodes. `in_place` has its scatters that may write their argument."""

    def __init__(
        self,
        graph: Graph,
        strides: Mapping[Node, Shape],
        in_place: Mapping[Node, Node],
        settings: Settings,
        target: Target,
        *,
        sums_in_chunks: bool,
    ) -> None:
        super().__init__()
        self.strides, self.in_place, self.settings, self.target = strides, in_place, settings, target
        self.users = users_of(graph.nodes)  # In the given graph.
        self.reductions = [node for node in graph.nodes if OPS[node.op].kind is Kind.REDUCTION]
        self.input_strides: dict[Node, Shape] = {}
        self.calls: dict[Node, tuple[str, tuple[Node, ...]]] = {}  # From a library's result to its op and operands.
        self.materialized: set[Node] = set()  # Values that are computed once, and not in each of their readers.
        # A stack is a cat of reductions' results, or is computed from one without a broadcast.
        self.stacks: set[Node] = set()
        self._reduced: set[Node] = set()  # Reductions, and what is computed from one without a broadcast.
        # `two_steps.py` uses the rest.
        self.sums_in_chunks, self.could_sum_in_chunks = sums_in_chunks, False
        self.chunk_sums: set[Node] = set()  # The first step of each sum in chunks.
        self.summed_from: dict[Node, tuple[Node, Shape]] = {}  # The operand and the axes behind each second step.

    def apply(self, op: str, *operands: Node | Number, **attrs: Any) -> Node:
        if op == "cast" and attrs["dtype"] == torch.float8_e4m3fn and _torch_saturates():
            operands = (self._saturated(*operands),)
        node = super().apply(op, *operands, **attrs)
        as_large = [arg for arg in node.args if typical(arg.numel) >= typical(node.numel)]
        passes_on = OPS[node.op].kind in (Kind.ELEMENTWISE, Kind.REINDEX)
        if OPS[node.op].kind is Kind.REDUCTION or (passes_on and not self._reduced.isdisjoint(as_large)):
            self._reduced.add(node)
        starts_a_stack = node.op == "cat" and all(arg in self._reduced or arg in self.stacks for arg in node.args)
        if starts_a_stack or (passes_on and not self.stacks.isdisjoint(as_large)):
            self.stacks.add(node)
        return node

    def _saturated(self, x: Any) -> Node:
        x, largest = self.cast(x, dtype=torch.float32), torch.finfo(torch.float8_e4m3fn).max
        return self.where(self.gt(x, largest), largest, self.where(self.lt(x, -largest), -largest, x))

    def is_broadcast_again(self, reduction: Node) -> bool:
        """Whether a reduction of the given graph is needed along its rows, as those of a norm are."""
        reached, seen = [reduction], {reduction}
        for value in reached:
            for user in self.users.get(value, ()):
                if user.op == "broadcast" and typical(user.numel) > typical(value.numel):
                    return True
                if user not in seen and OPS[user.op].kind in (Kind.ELEMENTWISE, Kind.REINDEX):
                    seen.add(user)
                    reached.append(user)
        return False

    def call(self, op: str, *operands: Node) -> Node:
        """The result of a library op on these values."""
        copies = tuple(map(self.private_copy, operands))
        result = self.input(*OPS[op].infer(*operands))
        self.calls[result] = op, copies
        return result

    def stored_operand(self, result: Node) -> Node:
        """The first operand of a library call, as it lies in memory. Reading that saves computing it again."""
        _, (first, *_) = self.calls[result]
        return first

    def materialize(self, value: Node) -> Node:
        self.materialized.add(value)
        return value

    def count(self, length: int, dtype: torch.dtype, step: int = 1) -> Node:
        return self.iota(length=length, start=0, step=step, dtype=dtype)

    def narrow(self, x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
        """A slice of a stack is taken of the operands instead, so that it reads only the reductions that it needs."""
        if x in self.stacks and OPS[x.op].kind is Kind.ELEMENTWISE:
            operands = (self.narrow(arg, axis, start, stop, step) if arg.shape else arg for arg in x.args)
            return self.apply(x.op, *operands, **x.attrs)
        rank = len(x.shape)
        starts, stops, steps = (
            [*rest[:axis], own, *rest[axis + 1 :]]
            for own, rest in ((start, [0] * rank), (stop, x.shape), (step, [1] * rank))
        )
        return self.slice(x, start=starts, stop=stops, step=steps)

    def stack(self, parts: Sequence[Node], axis: int) -> Node:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.cat(*(self.reshape(part, shape=shape) for part in parts), axis=axis)

    def along(self, vector: Node, shape: Shape, axis: int) -> Node:
        """`vector` along one axis of `shape`, and repeated along the others."""
        return self.broadcast(vector, shape=shape, axes=[axis])


@functools.cache
def _torch_saturates() -> bool:
    """A value too large for e4m3fn becomes NaN in older releases of torch, and the largest number in newer ones."""
    return bool(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isfinite())
