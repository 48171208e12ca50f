"""Indexing by tensors, and assignment to what a key selects."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from ..indexing.sizes import is_integer, known_equal
from ..indexing.slices import Selection
from ..ir.graph import DTYPES, Number, Shape
from ..program.ops import PRESERVED
from .scatters import INDEX_DTYPES, fits_dtype, is_fill_value, scattered, wrapped
from .table import Differentiable, Gradients, composite
from .values import Traced, broadcast_shape, tensors, where


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_plain(entry: object) -> bool:
    if isinstance(entry, Traced):
        return entry.ndim > 0 and entry.numel > 0 and entry.dtype in INDEX_DTYPES
    if isinstance(entry, slice):
        return all(bound is None or is_integer(bound) for bound in (entry.start, entry.stop, entry.step))
    return entry is None or entry is ... or is_integer(entry)


class _Key:
    """What `a[key]` selects. All entries but the tensors select a view, which the tensors then index."""

    def __init__(self, a: Traced, key: Any) -> None:
        entries = _entries(key)
        named = sum(entry is not None and entry is not ... for entry in entries)
        at = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
        self.ranges: list[Selection] = []  # For each axis of `a`.
        self.shape: list[int] = []  # Of the view.
        self.indices: dict[int, Traced] = {}  # By the axis of the view.
        entries = (*entries[:at], *(slice(None) for _ in range(a.ndim - named)), *entries[at + 1 :])
        for entry in entries:
            if entry is None:
                self.shape.append(1)
                continue
            size = a.shape[len(self.ranges)]
            if is_integer(entry):
                self.ranges.append(Selection.of(size, entry, entry + 1 or None, 1))
                continue
            if isinstance(entry, Traced):
                self.indices[len(self.shape)] = entry
                self.ranges.append(Selection(0, size))
            else:
                self.ranges.append(Selection.of(size, entry.start, entry.stop, entry.step))
            self.shape.append(self.ranges[-1].count)
        self.counts = tuple(each.count for each in self.ranges)
        self._appended = next((at for at, entry in enumerate(reversed(entries)) if entry is not None), 0)

    def view(self, a: Traced) -> Traced:
        if not known_equal(self.counts, a.shape):
            a = a.slice(*zip(*((each.start, each.stop, each.step) for each in self.ranges), strict=True))
        return a.reshape(self.shape)

    def load(self, a: Traced) -> Traced:
        return advanced_index(self.view(a), self.indices, self._appended) if self.indices else self.view(a)

    def store(self, a: Traced, values: Traced) -> Traced:
        """`a` with these values, which are broadcast to the shape of the selection."""
        if not self.indices:
            return with_slice(a, _fitted(values, self.shape).reshape(self.counts), self.ranges)
        return with_slice(a, advanced_put(self.view(a), self.indices, values).reshape(self.counts), self.ranges)


def _has_index_tensors(a: Traced, key: Any) -> bool:
    return a.numel > 0 and bool(tensors(_entries(key))) and all(map(_is_plain, _entries(key)))


@composite(torch.Tensor.__getitem__, applies=_has_index_tensors)
def _getitem(a: Traced, key: Any) -> Differentiable:
    selected = _Key(a, key)

    def backward(g: Traced) -> Gradients:
        summed = advanced_put(g.accumulable().full(0, selected.shape), selected.indices, g, accumulate=True)
        return [(a, placed(summed.reshape(selected.counts).to(a.dtype), a.shape, selected.ranges))]

    return selected.load(a), backward


def with_item(a: torch.Tensor, key: Any, value: Any) -> torch.Tensor:
    """`a[key] = value` on a copy."""
    result = a.clone()
    result[key] = value
    return result


def _sets_items(a: Traced, key: Any, value: Any) -> bool:
    if a.numel == 0 or not all(map(_is_plain, _entries(key))):
        return False
    if not isinstance(value, Traced):
        return fits_dtype(value, a.dtype)
    return value.dtype == a.dtype or not tensors(_entries(key))


@composite(with_item, applies=_sets_items)
def _with_item(a: Traced, key: Any, value: Traced | Number) -> Differentiable:
    selected = _Key(a, key)

    def backward(g: Traced) -> Gradients:
        yield a, selected.store(g, g.full(0))
        if isinstance(value, Traced):
            yield value, _unfitted(selected.load(g), value)

    return selected.store(a, value.to(a.dtype) if isinstance(value, Traced) else a.full(value)), backward


def _puts_at_positions(input: Traced, indices: Any, values: Any, accumulate: bool = False) -> bool:
    """As in ATen, None stands for a whole axis."""
    given = [index for index in indices if index is not None]
    are_positions = all(isinstance(x, Traced) and x.dtype in INDEX_DTYPES and not x.is_empty for x in given)
    is_alike = isinstance(values, Traced) and values.dtype == input.dtype and (input.dtype in DTYPES or not accumulate)
    return bool(given) and len(indices) <= input.ndim and are_positions and is_alike and not input.is_empty


@composite(torch.index_put, applies=_puts_at_positions)
def _index_put(input: Traced, indices: Sequence[Any], values: Traced, accumulate: bool = False) -> Differentiable:
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}

    def backward(g: Traced) -> Gradients:
        kept = g if accumulate else advanced_put(g, by_axis, g.full(0))
        return [(input, kept), (values, _unfitted(advanced_index(g, by_axis), values))]

    return advanced_put(input, by_axis, values, accumulate=accumulate).laid_out(PRESERVED, input), backward


def _fills_by_mask(a: Traced, key: Any, value: Any, accumulate: bool = False) -> bool:
    mask, *others = key if isinstance(key, tuple | list) and key else (key,)
    if others or accumulate or not isinstance(mask, Traced) or mask.dtype != torch.bool or a.is_empty:
        return False
    return is_fill_value(value, a.dtype) and mask.ndim > 0 and mask.shape == a.shape[: mask.ndim]


@composite(with_item, torch.index_put, applies=_fills_by_mask)
def _fill_by_mask(a: Traced, key: Any, value: Traced | Number, accumulate: bool = False) -> Differentiable:
    given = key if isinstance(key, Traced) else key[0]
    mask = given.broadcast(a.shape, range(given.ndim))
    result = where(mask, value, a, a.dtype).laid_out(PRESERVED, a)
    return result, lambda g: [(a, where(mask, 0.0, g)), (value, where(mask, g.widened(), 0.0))]


def _fitted(values: Traced, shape: Sequence[int]) -> Traced:
    """What is assigned may also have more axes than its place, if they lead and have size 1."""
    return values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).broadcast(shape)


def _unfitted(gradient: Traced, values: Traced) -> Traced:
    return gradient.reshape((*(1,) * (values.ndim - gradient.ndim), *gradient.shape))


def _widths(shape: Shape, ranges: Sequence[Selection]) -> list[tuple[int, int, int]]:
    widths = []
    for size, each in zip(shape, ranges, strict=True):
        start, count, step = each.start, each.count, each.step
        widths.append((start, size - start - (count - 1) * step - 1, step - 1 if step > 1 and count > 1 else 0))
    return widths


def placed(part: Traced, shape: Shape, ranges: Sequence[Selection]) -> Traced:
    """Zeros of `shape`, with `part` at these positions along each axis."""
    if known_equal(part.shape, shape):
        return part
    if not all(each.count for each, size in zip(ranges, shape, strict=True) if not known_equal(each.count, size)):
        return part.full(0, shape)
    return part.apply("pad", 0, widths=_widths(shape, ranges))


def with_slice(base: Traced, part: Traced, ranges: Sequence[Selection]) -> Traced:
    """`base` with `part` at these positions. If that is written back to `base`, a pass makes it a scatter."""
    if known_equal(part.shape, base.shape):
        return part
    is_inside = placed(part.full(True, part.shape, torch.bool), base.shape, ranges)
    return where(is_inside, placed(part, base.shape, ranges), base)


def advanced_put(a: Traced, indices: Mapping[int, Traced], values: Traced, *, accumulate: bool = False) -> Traced:
    """Stores `values` where `advanced_index` would load. All its indices run along the first indexed axis."""
    axes, index_shape = list(indices), broadcast_shape(index.shape for index in indices.values())
    first, count = axes[0], math.prod(index_shape)
    others = [size for axis, size in enumerate(a.shape) if axis not in indices]
    place = first if axes[-1] - first < len(axes) else 0
    before, after = others[:place], others[place:]
    rows = _fitted(values, (*before, *index_shape, *after)).reshape((*before, count, *after))
    if place != first:
        rows = rows.apply("permute", order=(*range(1, first + 1), 0, *range(first + 1, rows.ndim)))
    shape = [count if axis == first else 1 if axis in indices else size for axis, size in enumerate(a.shape)]
    positions = {
        axis: wrapped(index, a.shape[axis]).broadcast(index_shape).reshape((count,)).broadcast(shape, (first,))
        for axis, index in indices.items()
    }
    return scattered(a, rows.reshape(shape), positions, "add" if accumulate else "set", ordered=bool(accumulate))


def advanced_index(a: Traced, indices: Mapping[int, Traced], appended: int = 0) -> Traced:
    """Flattens the indexed axes and takes from them.

    If they are adjacent, the index's axes take their place in the result. Otherwise those come first. The last
    `appended` axes are from a `None` in the key, and have no say in the result's layout.
    """
    axes = list(indices)
    others = [axis for axis in range(a.ndim) if axis not in indices]
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    before, after = ([a.shape[axis] for axis in part] for part in (others[:place], others[place:]))
    merged = a
    if len(axes) > 1:
        merged = a.apply("permute", order=(*others[:place], *axes, *others[place:]))
        merged = merged.reshape((*before, math.prod(a.shape[axis] for axis in axes), *after))
    result = merged.apply(
        "take", _linear_index([(index, a.shape[axis]) for axis, index in indices.items()]), axis=place
    )

    index_rank = len(broadcast_shape(index.shape for index in indices.values()))
    if result.ndim <= 2 and index_rank == 1:
        return result
    # Eager lays the result out as an elementwise op on the axes that are not indexed and on the indices.
    stop = place + index_rank
    rest = a.slice([0] * a.ndim, [1 if axis in indices else size for axis, size in enumerate(a.shape)])
    rest = rest.reshape((*before, *after[: len(after) - appended]))
    like = [rest.broadcast_along((*range(place, stop), *range(result.ndim - appended, result.ndim)), result.shape)]
    like += (index.broadcast(result.shape, range(stop - index.ndim, stop)) for index in indices.values())
    return result.laid_out(PRESERVED, *like)


def _linear_index(indices: Sequence[tuple[Traced, int]]) -> Traced:
    """From the index and the size of each axis. If one is out of range, so is the result, which `take` reports."""
    if len(indices) > 1:
        indices = [(index.to(torch.int64), size) for index, size in indices]
    (linear, _), *later = ((wrapped(index, size), size) for index, size in indices)
    for index, size in later:
        linear = linear * size + index
    in_range = [(index >= 0) & (index < size) for index, size in later]
    return where(reduce(operator.and_, in_range), linear, -1) if in_range else linear
