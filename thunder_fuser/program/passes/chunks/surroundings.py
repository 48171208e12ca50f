"""What the chunks read from the rest of the program, in the form that they need it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ....indexing.sizes import known_equal
from ....ir.graph import Shape
from ...builder import ProgramBuilder
from ...dataflow import downstream, producers
from ...statements import Op, Program, Scalar, Value
from ...storage import Storage
from .logits import LogitsFlow
from .rows import Cut, NotRowwise, Rows, require


class Surroundings:
    """`builder` collects the ops that run once, before the first chunk."""

    def __init__(self, program: Program, flow: LogitsFlow) -> None:
        self.flow, self.made_by, self.storage = flow, producers(program.statements), Storage(program)
        self.from_logits = downstream(program.statements, [flow.logits])
        self.builder = self.new_builder()
        self._made: dict[Hashable, Value] = {}

    def new_builder(self) -> ProgramBuilder:
        builder = ProgramBuilder()
        builder.backward, builder.source = self.flow.product.backward, self.flow.product.source
        return builder

    def given(self, value: Value) -> Value:
        """For a value that has to be ready before the first chunk, and stay the same until the last."""
        require(value not in self.from_logits, "a row needs the numbers of others")
        require(not self.storage.is_written(value), "the loss reads memory that is written")
        return value

    def maker(self, value: Value) -> Op:
        """The op that a chunk has to repeat for its own part of `value`."""
        op = self.made_by.get(value)
        if not (isinstance(op, Op) and op.fusible and op.recomputable) or self.storage.is_written(value):
            raise NotRowwise("the loss reads another tensor as large as the logits")
        return op

    def weight(self) -> Value:
        product = self.flow.product
        return self.transposed(product.right) if product.is_transposed else self.given(product.right)

    def transposed(self, matrix: Value) -> Value:
        return self._op("permute", matrix, order=(1, 0))

    def as_matrix(self, x: Value) -> Value:
        return self._reshaped(x, (self.flow.row_count, x.shape[-1]))

    def for_each_row(self, value: Value, cuts: tuple[Cut, ...]) -> Value:
        """A vector with an element for each row of the product. Those that were cut get 0, which is a valid class."""
        for cut in reversed(cuts):
            value = self._op("pad", self._reshaped(value, cut.kept), 0, widths=cut.widths)
        return self._reshaped(value, (self.flow.row_count,))

    def is_kept(self, cuts: tuple[Cut, ...]) -> Value:
        true, shape = Scalar(True, torch.bool), cuts[-1].kept
        kept = self._once(cuts, lambda: self.builder.full(true, shape=shape, device=self.flow.logits.device))
        return self.for_each_row(kept, cuts)

    def broadcast_to_rows(self, broadcast: Op, rows: Rows) -> Value:
        shape = rows.with_one_class(broadcast.result.shape)
        return self._op("broadcast", broadcast.inputs[0], shape=shape, axes=broadcast.attrs["axes"])

    def _reshaped(self, value: Value, shape: Shape) -> Value:
        return self.given(value) if known_equal(value.shape, shape) else self._op("reshape", value, shape=shape)

    def _op(self, name: str, value: Value, *others: int, **attrs: Any) -> Value:
        key = name, value, *attrs.values()
        return self._once(key, lambda: self.builder.apply(name, self.given(value), *others, **attrs))

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
