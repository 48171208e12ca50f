"""Indexing by tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from ..indexing.sizes import is_integer, known_equal
from ..indexing.slices import Selection
from ..ir.graph import Shape
from ..program.ops import PRESERVED
from .table import Differentiable, composite
from .values import Traced, broadcast_shape, tensors, where


def sorted_scatter(
    values: torch.Tensor, *indices: torch.Tensor, shape: Shape, view: tuple[Any, ...], axes: Sequence[int]
) -> tuple[torch.Tensor]:
    """Eager's backward of indexing these `axes` of `x[view]`. It sorts the indices, and so needs no atomics."""
    result, by_axis = values.new_zeros(shape), dict(zip(axes, indices, strict=True))
    key = [by_axis.get(axis) for axis in range(axes[-1] + 1)]
    torch.ops.aten._index_put_impl_(result[view], key, values, accumulate=True, unsafe=True)
    return (result,)


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _has_index_tensors(a: Traced, key: Any) -> bool:
    def is_plain(entry: object) -> bool:
        if isinstance(entry, Traced):
            return entry.ndim > 0 and entry.numel > 0 and entry.dtype in (torch.int32, torch.int64)
        if isinstance(entry, slice):
            return all(bound is None or is_integer(bound) for bound in (entry.start, entry.stop, entry.step))
        return entry is None or entry is ... or is_integer(entry)

    return a.numel > 0 and bool(tensors(_entries(key))) and all(map(is_plain, _entries(key)))


@composite(torch.Tensor.__getitem__, applies=_has_index_tensors)
def _getitem(a: Traced, key: Any) -> Differentiable:
    viewed, indices = _basic_index(a, _entries(key))
    view = tuple(slice(None) if isinstance(entry, Traced) else entry for entry in _entries(key))
    options: dict[str, Any] = {"shape": a.shape, "view": view, "axes": tuple(indices)}
    result = advanced_index(viewed, indices)
    return result, lambda g: [(a, g.call(sorted_scatter, *indices.values(), result_shape=a.shape, **options))]


def _basic_index(a: Traced, entries: Sequence[Any]) -> tuple[Traced, dict[int, Traced]]:
    """The view that all entries but the tensors select, and for each of its axes that has one, the index tensor."""
    named = sum(entry is not None and entry is not ... for entry in entries)
    at = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
    entries = [*entries[:at], *(slice(None) for _ in range(a.ndim - named)), *entries[at + 1 :]]
    sizes = iter(a.shape)
    ranges: list[Selection] = []  # For each axis of `a`.
    shape: list[int] = []
    indices: dict[int, Traced] = {}
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        size = next(sizes)
        if is_integer(entry):
            ranges.append(Selection.of(size, entry, entry + 1 or None, 1))
            continue
        if isinstance(entry, Traced):
            indices[len(shape)] = entry
            ranges.append(Selection(0, size))
        else:
            ranges.append(Selection.of(size, entry.start, entry.stop, entry.step))
        shape.append(ranges[-1].count)
    if not known_equal(tuple(each.count for each in ranges), a.shape):
        a = a.slice(*zip(*((each.start, each.stop, each.step) for each in ranges), strict=True))
    return a.reshape(shape), indices


def advanced_index(a: Traced, indices: Mapping[int, Traced]) -> Traced:
    """Flattens the indexed axes and takes from them.

    If they are adjacent, the index's axes take their place in the result. Otherwise those come first.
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
    like = [rest.reshape((*before, *after)).broadcast_along(range(place, stop), result.shape)]
    like += (index.broadcast(result.shape, range(stop - index.ndim, stop)) for index in indices.values())
    return result.laid_out(PRESERVED, *like)


def _linear_index(indices: Sequence[tuple[Traced, int]]) -> Traced:
    """From the index and the size of each axis. If one is out of range, so is the result, which `take` reports."""
    if len(indices) > 1:
        indices = [(index.to(torch.int64), size) for index, size in indices]
    wrapped = [(where(index < 0, index + size, index), size) for index, size in indices]
    linear = wrapped[0][0]
    for index, size in wrapped[1:]:
        linear = linear * size + index
    in_range = [(index >= 0) & (index < size) for index, size in wrapped[1:]]
    return where(reduce(operator.and_, in_range), linear, -1) if in_range else linear
