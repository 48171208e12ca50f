"""Gives a translated value the strides and the memory that its ATen graph promises, wherever that can be seen."""

from __future__ import annotations

from collections.abc import Iterable

from ...indexing.sizes import is_static, upper
from ...indexing.strides import dense_strides, same_layout
from ...ir.graph import Shape
from ...program import Call, ProgramBuilder, Statement, Value
from ...program.ops import is_op, may_be_view
from .graphs import Demand


class Memory:
    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self._made_by: dict[Value, Statement] = {}
        self.strides: dict[Value, Shape] = {}  # Those that are known. The compiler chooses all others.
        self.promised: dict[Value, Shape] = {}  # To be checked in each call, since a library may differ from its meta.
        self.changing: dict[Value, Shape] = {}  # The strides that the graph gives, where they are symbolic.

    def note_strides(self, value: Value, strides: Shape) -> None:
        if not is_static(*strides):
            self.changing[value] = strides

    def note(self, statements: Iterable[Statement]) -> None:
        self._made_by.update((result, statement) for statement in statements for result in statement.results)

    def check_if_needed(self, value: Value, demand: Demand) -> None:
        if demand is Demand.ADDRESSES and value.fusible and value.shape and value.numel:
            self.promised[value] = self.strides[value]

    def root(self, value: Value) -> tuple[Value, bool]:
        """The tensor whose memory `value` may show, and whether it shows each element of that once."""
        is_whole = True
        while may_be_view(maker := self._made_by.get(value)):
            is_whole &= maker.inputs[0].numel == value.numel
            value = maker.inputs[0]
        return value, is_whole and not (isinstance(maker, Call) and maker.aliases)

    def as_new_tensor(self, value: Value, strides: Shape, demand: Demand, taken: set[Value]) -> Value:
        """For the result of an op that is no view. `taken` holds the roots that belong to other nodes of the graph.

        A copy of an intermediate is left out, unless the copy has to have memory of its own.
        """
        start, (root, is_whole) = len(self._builder.statements), self.root(value)
        maker = self._made_by.get(root)
        is_input = maker is None or is_op(maker, "write")
        if value.fusible and (not is_whole or (root in taken and (demand >= Demand.OWN_MEMORY or is_input))):
            root = value = self._builder.clone(value)
        taken.add(root)
        known = self.strides.get(value)
        has_choice = sum(upper(size) > 1 for size in value.shape) > 1 and upper(value.numel) > 0
        if demand and value.fusible and has_choice and not (known and same_layout(value.shape, known, strides)):
            value = self._builder.contiguous(value, order=axis_order(value.shape, strides))
        if demand:
            self.strides[value] = strides
            self.check_if_needed(value, demand)
        self.note(self._builder.statements[start:])
        return value


def axis_order(shape: Shape, strides: Shape) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return same_layout(shape, strides, dense_strides(shape, axis_order(shape, strides)))
