"""Where the rows of a product lie in a tensor that is made from it, and how shape ops move them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....indexing.sizes import known_equal
from ....ir.graph import Shape
from ...statements import Op, Value

# Their result has the elements of their first operand, in the same places.
MOVING = ("reshape", "permute", "slice", "pad")


class NotRowwise(Exception):
    """The work cannot be done chunk by chunk, or would gain nothing from it."""


def require(holds: object, complaint: str) -> None:
    """Unlike the IR's `require`, a failure is no error: the pass catches it, and leaves the logits whole."""
    if not holds:
        raise NotRowwise(complaint)


class Cut(NamedTuple):
    """The rows were arranged as `shape`, and then sliced, as by the shift of a language model."""

    shape: Shape
    start: Shape
    stop: Shape

    @property
    def kept(self) -> Shape:
        return tuple(high - low for low, high in zip(self.start, self.stop, strict=True))

    @property
    def widths(self) -> tuple[tuple[int, int, int], ...]:
        """The widths of the pad that brings the shape back."""
        return tuple((low, size - high, 0) for size, low, high in zip(*self, strict=True))


@dataclass(frozen=True)
class Rows:
    """The axes of a tensor other than `class_axis` run through the product's rows in order, less those of `cuts`.

    A tensor with a class axis is called wide. One without has a single number for each row.
    """

    class_axis: int | None
    cuts: tuple[Cut, ...] = ()

    def is_same(self, other: Rows) -> bool:
        return known_equal(self, other)

    def without_classes(self, per_axis: Shape) -> Shape:
        return tuple(entry for axis, entry in enumerate(per_axis) if axis != self.class_axis)

    def with_one_class(self, shape: Shape) -> Shape:
        return tuple(1 if axis == self.class_axis else size for axis, size in enumerate(shape))

    def in_result(self, op: Op) -> Rows:
        """The rows of the result of an op that is `MOVING`, if these are the rows of its operand."""
        if op.name == "permute":
            return self._permuted(op.attrs["order"])
        if op.name == "reshape":
            return self.reshaped(op.inputs[0], op.result)
        return self._cut(op) if op.name == "slice" else self._uncut(op)

    def in_operand(self, op: Op) -> Rows:
        """The rows of the operand of such an op, if these are the rows of its result."""
        if op.name == "permute":
            order = op.attrs["order"]
            return self._permuted(tuple(map(order.index, range(len(order)))))
        if op.name == "reshape":
            return self.reshaped(op.result, op.inputs[0])
        return self._uncut(op) if op.name == "slice" else self._cut(op)

    def reshaped(self, old: Value, new: Value) -> Rows:
        if self.class_axis is None:
            return self
        before, classes = math.prod(old.shape[: self.class_axis]), old.shape[self.class_axis]
        for axis, size in enumerate(new.shape):
            if known_equal((math.prod(new.shape[:axis]), size), (before, classes)):
                return replace(self, class_axis=axis)
        raise NotRowwise("a reshape splits the classes, or joins them with rows")

    def cut_of(self, op: Op) -> Cut | None:
        """The rows that a slice keeps, or that a pad surrounds. It is None if they are all."""
        if op.name == "slice":
            require(all(known_equal(step, 1) for step in op.attrs["step"]), "a slice has a step")
            whole, start, stop = op.inputs[0].shape, op.attrs["start"], op.attrs["stop"]
        else:
            widths, whole = op.attrs["widths"], op.result.shape
            require(all(low >= 0 and high >= 0 and not gap for low, high, gap in widths), "a pad crops or has gaps")
            start = tuple(low for low, _, _ in widths)
            stop = tuple(low + size for low, size in zip(start, op.inputs[0].shape, strict=True))
        cut = Cut(*map(self.without_classes, (whole, start, stop)))
        return None if known_equal(cut.kept, cut.shape) else cut

    def _permuted(self, order: Shape) -> Rows:
        others = [axis for axis in order if axis != self.class_axis]
        require(others == sorted(others), "a transpose changes the order of the rows")
        return self if self.class_axis is None else replace(self, class_axis=order.index(self.class_axis))

    def _cut(self, op: Op) -> Rows:
        cut = self.cut_of(op)
        return self if cut is None else replace(self, cuts=(*self.cuts, cut))

    def _uncut(self, op: Op) -> Rows:
        if (cut := self.cut_of(op)) is None:
            return self
        require(self.cuts and known_equal(self.cuts[-1], cut), "rows move to the places of others")
        return replace(self, cuts=self.cuts[:-1])
