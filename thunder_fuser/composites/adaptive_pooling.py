"""Pooling to a given size. Where that divides the input's, it is ordinary pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.integers import ceil_div
from ..indexing.sizes import is_static
from ..ir.graph import Shape
from .parsing import composite_of_parsed, per_axis
from .pooling import as_pooled, average_pooled, found_with, is_image, max_pooled, peak_and_label
from .shaping import along, index_dtype, laid_out_like, summed
from .sliding import Sliding, taps_in
from .table import Differentiable, DifferentiableTuple, Gradients
from .values import Traced, where


class _Ranges:
    """An axis of `length` is cut into `count` equal parts, and each range holds the elements that one part touches.

    That is symmetric: with the two sizes swapped, each range lists the parts that touch one element.
    """

    def __init__(self, beside: Traced, length: int, count: int) -> None:
        parts = beside.arange(count, index_dtype((length + 1) * (count + 1)))
        starts, stops = (parts * length).div(count), ((parts + 1) * length + (count - 1)).div(count)
        shared = math.gcd(length, count) if is_static(length, count) else 1
        shape = count, ceil_div(length + count - shared, count)
        reached = along(starts, 0, shape) + beside.arange(shape[1], parts.dtype)
        self.sizes = stops - starts
        self.is_real = reached < along(stops, 0, shape)
        self.positions = reached.minimum(along(stops - 1, 0, shape))  # A short range repeats its last element.


class _Grid:
    """Ranges on the last axes of a tensor. In what they read, each axis is followed by one within a range."""

    def __init__(self, beside: Traced, lengths: Shape, counts: Shape) -> None:
        self._first = beside.ndim - len(lengths)
        self.ranges = [_Ranges(beside, length, count) for length, count in zip(lengths, counts, strict=True)]
        self.axes = range(self._first, self._first + 2 * len(lengths), 2)
        self.inner_axes = tuple(axis + 1 for axis in self.axes)

    def read(self, x: Traced) -> Traced:
        for axis, ranges in zip(self.axes, self.ranges, strict=True):
            x = x.apply("take", ranges.positions, axis=axis)
        return x

    def total(self, values: Traced) -> Traced:
        """The sum of each range, without the elements that it repeats."""
        for axis, ranges in zip(self.axes, self.ranges, strict=True):
            values = where(along(ranges.is_real, axis, values.shape), values, 0.0)
        return values.sum(self.inner_axes)


def _even_windows(a: Traced, counts: Shape) -> list[Sliding] | None:
    axes = list(enumerate(counts, a.ndim - len(counts)))
    if any(a.shape[axis] % count for axis, count in axes):
        return None
    return [Sliding(axis, a.shape[axis], count, *[a.shape[axis] // count] * 2) for axis, count in axes]


def adaptive_average(a: Traced, counts: Shape) -> Differentiable:
    rank = len(counts)
    if windows := _even_windows(a, counts):
        return average_pooled(a, windows, taps_in(windows))
    x, lengths = a.widened(), a.shape[-rank:]
    grid = _Grid(x, lengths, counts)
    sizes: Any = math.prod(along(ranges.sizes.to(x.dtype), at, counts) for at, ranges in enumerate(grid.ranges))

    def backward(g: Traced) -> Gradients:
        holders = _Grid(g, counts, lengths)
        return [(a, laid_out_like(holders.total(holders.read(g.widened() * (1 / sizes))).to(a.dtype), g))]

    return as_pooled((grid.total(grid.read(x)) / sizes).to(a.dtype), a, rank, keeps_format=rank < 3), backward


def _adaptive_maximum(a: Traced, counts: Shape, return_indices: bool) -> Differentiable | DifferentiableTuple:
    rank = len(counts)
    if windows := _even_windows(a, counts):
        return max_pooled(a, windows, return_indices, keeps_format=rank < 3)
    lengths, arranged = a.shape[-rank:], partial(as_pooled, like=a, rank=rank, keeps_format=rank < 3)
    grid, area = _Grid(a, lengths, counts), math.prod(lengths)
    values, dtype = grid.read(a.widened()), index_dtype(area + 1)
    labels = summed(
        along(ranges.positions.to(dtype) * math.prod(lengths[at + 1 :]), grid.axes[at], values.shape)
        for at, ranges in enumerate(grid.ranges)
    )
    peak, chosen = peak_and_label(values, labels, grid.inner_axes, area)
    chosen = laid_out_like(chosen, a)

    def backward(g: Traced) -> Gradients:
        holders = _Grid(g, counts, lengths)
        dy = holders.read(g.widened())
        own = g.arange(area, dtype).reshape(lengths).broadcast(dy.shape, holders.axes)
        return [(a, laid_out_like(holders.total(where(holders.read(chosen).eq(own), dy, 0.0)).to(a.dtype), chosen))]

    result = arranged(found_with(peak.to(a.dtype), chosen))
    if not return_indices:
        return result, backward
    return (result, arranged(chosen.to(torch.int64).clone())), lambda cotangents: backward(cotangents[0])


def _counts(a: Traced, rank: int, output_size: Any) -> Shape | None:
    """None among the sizes keeps the input's."""
    if not is_image(a, rank):
        return None
    if isinstance(output_size, Sequence):
        if len(output_size) != rank:
            return None
        kept = a.shape[-rank:] if rank > 1 else (None,)
        output_size = [own if size is None else size for size, own in zip(output_size, kept, strict=True)]
    counts = per_axis(output_size, rank)
    return counts if counts and all(count > 0 for count in counts) else None


def _define_average(rank: int, function: Callable[..., Any]) -> None:
    def parsed(input: Traced, output_size: Any) -> tuple[Traced, Shape] | None:
        return (input, counts) if (counts := _counts(input, rank, output_size)) else None

    composite_of_parsed(parsed, adaptive_average, function)


def _define_maximum(rank: int, function: Callable[..., Any], *, always_indices: bool = False) -> None:
    def parsed(input: Traced, output_size: Any, return_indices: bool = False) -> tuple[Traced, Shape, bool] | None:
        counts = _counts(input, rank, output_size)
        return (input, counts, always_indices or return_indices) if counts else None

    composite_of_parsed(parsed, _adaptive_maximum, function)


for _rank in (1, 2, 3):
    _define_average(_rank, getattr(F, f"adaptive_avg_pool{_rank}d"))
    _define_maximum(_rank, getattr(F, f"adaptive_max_pool{_rank}d"))
    _define_maximum(_rank, getattr(F, f"adaptive_max_pool{_rank}d_with_indices"), always_indices=True)
