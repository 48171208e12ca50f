"""Windows that slide along axes: how to read them, and how to add what they hold back into place without a scatter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..indexing.integers import ceil_div
from ..indexing.sizes import is_static, known_equal
from ..ir.graph import Number, Shape
from ..ir.infer import require
from .parsing import per_axis
from .shaping import index_dtype, padded, resized, summed
from .values import Traced

# Up to this many terms are written out. More become a reduction, which keeps a kernel's code short.
MAX_TERMS = 27


@dataclass(frozen=True)
class Sliding:
    """`count` windows along an axis of `length`. Tap `q` of window `j` is at `j * stride + q * dilation - before`."""

    axis: int
    length: int
    count: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window reaches past the end. It is negative if that window stops short."""
        return (self.count - 1) * self.stride + self.reach - self.before - self.length

    @property
    def overlap(self) -> int:
        """How many windows have to be visited to find all that hold one element."""
        if known_equal(self.size, self.stride) and self.dilation == 1:
            return 1
        return ceil_div(self.size, self.stride) if self.dilation == 1 else self.size

    def transposed(self) -> Sliding:
        """For a stride of 1, the windows that hold each element. They come in the opposite order of their taps."""
        return replace(self, length=self.count, count=self.length, before=self.reach - 1 - self.before)

    def starts(self, beside: Traced) -> Traced:
        """The position of each window's first tap."""
        return beside.arange(self.count, index_dtype(self.length + self.reach)) * self.stride - self.before


def sliding(
    shape: Shape, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, *, ceil_mode: bool = False
) -> list[Sliding] | None:
    """The windows on the last `rank` axes, from torch's arguments. None if those are invalid, or no window fits."""
    given = [per_axis(argument, rank) for argument in (size, stride, padding, dilation)]
    if None in given:
        return None
    found = []
    for axis, numbers in enumerate(zip(*filter(None, given), strict=True), len(shape) - rank):
        taps, step, before, spacing = numbers
        if min(taps, step, spacing) < 1 or before < 0:
            return None
        room = shape[axis] + 2 * before - (taps - 1) * spacing - 1
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode and (count - 1) * step >= shape[axis] + before:  # No window starts in the padding at the end.
            count -= 1
        if count < 1:
            return None
        found.append(Sliding(axis, shape[axis], count, taps, step, spacing, before))
    return found


def taps_in(windows: Iterable[Sliding]) -> int:
    return math.prod(w.size for w in windows)


def has_few_taps(windows: Sequence[Sliding]) -> bool:
    """A size that changes between calls is never written out, since each value would need a trace of its own."""
    return is_static(taps_in(windows)) and taps_in(windows) <= MAX_TERMS


def has_few_overlaps(windows: Iterable[Sliding]) -> bool:
    return math.prod(w.overlap for w in windows) <= MAX_TERMS


# Reading.


def taps(x: Traced, windows: Sequence[Sliding], fill: Number = 0) -> Iterator[Traced]:
    """For each tap, in row-major order, its element of every window."""
    whole = padded(x, {w.axis: (w.before, w.after) for w in windows}, fill)
    for tap in itertools.product(*(range(w.size) for w in windows)):
        start, stop, step = [0] * x.ndim, list(whole.shape), [1] * x.ndim
        for w, q in zip(windows, tap, strict=True):
            start[w.axis], step[w.axis] = q * w.dilation, w.stride
            stop[w.axis] = start[w.axis] + (w.count - 1) * w.stride + 1
        yield whole.slice(start, stop, step)


def windowed(x: Traced, windows: Sequence[Sliding], fill: Number = 0) -> Traced:
    """Each axis that slides counts its windows, and has a new last axis for its taps."""
    x = padded(x, {w.axis: (w.before, w.after) for w in windows}, fill)
    for w in windows:
        x = x.apply("window", axis=w.axis, size=w.size, step=w.stride, dilation=w.dilation)
    return x


# Adding back. Here each axis that counts windows is followed by the axis of their taps.


def tap_axes(windows: Sequence[Sliding]) -> list[int]:
    return [w.axis + earlier + 1 for earlier, w in enumerate(windows)]


def broadcast_to_taps(y: Traced, windows: Sequence[Sliding]) -> Traced:
    """Gives each tap the value of its window."""
    shape = y.shape
    for w in reversed(windows):
        shape = resized(shape, w.axis, w.count, w.size)
    return y.broadcast_along(tap_axes(windows), shape)


def added_back(values: Traced, windows: Sequence[Sliding]) -> Traced:
    """For each element, the sum of the taps that fall on it."""
    if has_few_overlaps(windows):
        groups = itertools.product(*(range(w.overlap) for w in windows))
        return summed(_placed(values, windows, group) for group in groups)
    for w in windows:
        values = added_back_by_reduction(values, w)
    return values


def _placed(values: Traced, windows: Sequence[Sliding], groups: Sequence[int]) -> Traced:
    """One group of taps along each axis, at their elements. A group fits into a stride, so no two of them meet."""
    within, filled, ends, merged = {}, {}, {}, values.shape
    for w, axis, group in reversed(list(zip(windows, tap_axes(windows), groups, strict=True))):
        per_group = w.stride if w.dilation == 1 else 1
        first, stop = group * per_group, min((group + 1) * per_group, w.size)
        within[axis], filled[axis] = (first, stop), (0, w.stride - (stop - first))
        merged = (*merged[: axis - 1], w.count * w.stride, *merged[axis + 1 :])
        shift = first * w.dilation - w.before
        ends[w.axis] = shift, w.length - shift - w.count * w.stride
    bounds = (within.get(axis, (0, size)) for axis, size in enumerate(values.shape))
    return padded(padded(values.slice(*zip(*bounds, strict=True)), filled).reshape(merged), ends)


def added_back_by_reduction(values: Traced, w: Sliding) -> Traced:
    """It does what `added_back` does, along one axis and for any number of overlaps.

    The taps are cut into groups of one stride. Group `t` of window `j` falls on stride `j + t` of the result, so each
    stride is the sum of one antidiagonal of (window, group).
    """
    axis, groups = w.axis, ceil_div(w.reach, w.stride)
    widths = [(0, 0, 0)] * values.ndim
    widths[axis : axis + 2] = (groups - 1, groups - 1, 0), (0, groups * w.stride - w.reach, w.dilation - 1)
    values = values.apply("pad", 0, widths=widths)
    outer, rows, inner = values.shape[:axis], values.shape[axis], (w.stride, *values.shape[axis + 2 :])
    flipped = values.reshape((*outer, rows, groups, *inner)).apply("flip", axes=(axis + 1,))
    diagonals = flipped.reshape((*outer, rows * groups, *inner))
    diagonals = diagonals.apply("window", axis=axis, size=groups, step=groups, dilation=groups + 1)
    covered = (w.count + groups - 1) * w.stride
    total = diagonals.sum((diagonals.ndim - 1,)).reshape((*outer, covered, *inner[1:]))
    return padded(total, {axis: (-w.before, w.length + w.before - covered)})


def gradient_of_unfold(g: Traced, axis: int, length: int, step: int) -> Traced:
    """The gradient of `Tensor.unfold` along an axis of `length`."""
    require(g.numel, "it is empty")
    last = g.ndim - 1
    paired = g.widened().apply("permute", order=(*range(axis + 1), last, *range(axis + 1, last)))
    return added_back(paired, [Sliding(axis, length, g.shape[axis], g.shape[last], step)])
