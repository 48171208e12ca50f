"""Max and average pooling over windows of one size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.sizes import is_integer, upper
from ..program.ops import SUGGESTED
from .parsing import composite_of_parsed
from .shaping import along, index_dtype, laid_out_like, summed
from .sliding import (
    Sliding,
    added_back,
    added_back_by_reduction,
    broadcast_to_taps,
    has_few_overlaps,
    has_few_taps,
    sliding,
    tap_axes,
    taps,
    taps_in,
    windowed,
)
from .table import Differentiable, DifferentiableTuple, Gradients, is_float
from .values import Traced, where


def is_image(a: Traced, rank: int) -> bool:
    """It has channels, `rank` more axes, and perhaps a batch."""
    return is_float(a) and a.ndim in (rank + 1, rank + 2)


def as_pooled(result: Traced, like: Traced, rank: int, *, keeps_format: bool) -> Traced:
    """Gives `result` eager's strides. Eager pools a sequence as an image of one row, which may be channels-last."""
    if not keeps_format or result.ndim < rank + 2:
        return result.laid_out()
    if rank > 1:
        return result.laid_out(SUGGESTED, like)
    row, like = (x.reshape((*x.shape[:2], 1, x.shape[2])) for x in (result, like))
    return row.laid_out(SUGGESTED, like).reshape(result.shape)


def _windows(
    a: Traced, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> list[Sliding] | None:
    if not is_image(a, rank) or type(ceil_mode) is not bool:
        return None
    stride = size if stride is None or (isinstance(stride, Sequence) and not stride) else stride
    windows = sliding(a.shape, rank, size, stride, padding, dilation, ceil_mode=ceil_mode)
    # With a wider dilation, a window could hold nothing but padding.
    is_valid = windows and all(2 * w.before <= w.size and (w.before == 0 or w.dilation <= w.length) for w in windows)
    return windows if is_valid else None


# The maximum.


def peak_and_label(values: Traced, labels: Traced, axes: tuple[int, ...], bound: int) -> tuple[Traced, Traced]:
    """The maximum over `axes`, and as in eager the label of the last NaN or else of the first maximum.

    `labels` rise along the axes, and are below `bound`. One reduction finds either, by ranking NaNs above maxima.
    """
    peak = values.apply("amax", axes=axes)
    of_maxima = where(values.eq(peak.broadcast_along(axes, values.shape)), -1 - labels, -1 - bound)
    best = where(values.ne(values), labels, of_maxima).apply("amax", axes=axes)
    return peak, where(best < 0, -1 - best, best)


def found_with(peak: Traced, chosen: Traced) -> Traced:
    """Makes `peak` need the strides of `chosen`, which costs nothing.

    What no result needs is left to the backward, which would have to keep and read the whole input to find `chosen`.
    """
    return peak.apply("lay_out", chosen, layout=SUGGESTED)


def _first_real_tap(x: Traced, windows: Sequence[Sliding]) -> Traced:
    """It is the one that eager picks if all of a window is minus infinity, like the padding."""
    shape = (*x.shape[: windows[0].axis], *(w.count for w in windows))
    first = x.full(0, shape, torch.int32)
    for at, w in enumerate(windows):
        if upper(w.before) > 0:
            skipped = (w.dilation - 1 - w.starts(x)).maximum(0).to(torch.int32).div(w.dilation)
            first = first + along(skipped * taps_in(windows[at + 1 :]), w.axis, shape)
    return first


def _peak_and_tap(x: Traced, windows: Sequence[Sliding]) -> tuple[Traced, Traced]:
    first = _first_real_tap(x, windows)
    if has_few_taps(windows):
        (peak, *others), chosen = taps(x, windows, -math.inf), first
        for number, value in enumerate(others, 1):
            chosen, peak = where((value > peak) | value.ne(value), number, chosen), peak.maximum(value)
        return peak, chosen
    values, count = windowed(x, windows, -math.inf), taps_in(windows)
    numbers = x.arange(count, torch.int32).reshape(values.shape[x.ndim :]).broadcast(values.shape)
    peak, chosen = peak_and_label(values, numbers, tuple(range(x.ndim, values.ndim)), count)
    return peak, laid_out_like(where(peak.eq(-math.inf), first, chosen), x)


def _flat_indices(chosen: Traced, windows: Sequence[Sliding]) -> Traced:
    """The positions of the chosen taps within their planes."""
    dtype, parts = index_dtype(math.prod(w.length + w.reach for w in windows)), []
    for at, w in enumerate(windows):
        later = windows[at + 1 :]
        tap = chosen.div(taps_in(later)).fmod(w.size).to(dtype)
        position = tap * w.dilation + along(w.starts(chosen), w.axis, chosen.shape)
        parts.append(position * math.prod(other.length for other in later))
    return summed(parts).to(torch.int64)


def max_pooled(
    a: Traced, windows: Sequence[Sliding], return_indices: bool, *, keeps_format: bool = True
) -> Differentiable | DifferentiableTuple:
    """The backward keeps only the number of each window's chosen tap, which is mostly one byte."""
    count, arranged = taps_in(windows), partial(as_pooled, like=a, rank=len(windows), keeps_format=keeps_format)
    peak, chosen = _peak_and_tap(a.widened(), windows)
    small = chosen.to(torch.int8 if upper(count) <= 128 else torch.int32)
    result = arranged(found_with(peak.to(a.dtype).clone(), small))

    def backward(g: Traced) -> Gradients:
        dy, picked = broadcast_to_taps(g.widened(), windows), broadcast_to_taps(small, windows)
        numbers = g.arange(count, small.dtype).reshape([w.size for w in windows]).broadcast(dy.shape, tap_axes(windows))
        return [(a, laid_out_like(added_back(where(picked.eq(numbers), dy, 0.0), windows).to(a.dtype), small))]

    if not return_indices:
        return result, backward
    return (result, arranged(_flat_indices(chosen, windows))), lambda cotangents: backward(cotangents[0])


def _define_max_pool(rank: int, *functions: Callable[..., Any], always_indices: bool = False) -> None:
    def parsed(
        input: Traced,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> tuple[Traced, list[Sliding], bool] | None:
        windows = _windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        # Many overlaps are added back axis by axis, and what lies between two axes is far larger than the input.
        if not windows or (rank > 1 and not has_few_overlaps(windows)):
            return None
        return input, windows, always_indices or return_indices

    composite_of_parsed(parsed, max_pooled, *functions)


# The average.


def _divisor(a: Traced, windows: Sequence[Sliding], count_include_pad: bool) -> Traced | int:
    """How many taps of each window count. Those past the padding, where `ceil_mode` can reach, never do."""
    fixed, counts, plane = 1, [], tuple(w.count for w in windows)
    for at, w in enumerate(windows):
        margin = w.before if count_include_pad else 0
        if upper(w.before - margin) <= 0 and w.after <= margin:
            fixed *= w.size
        else:
            starts = w.starts(a)
            counts.append(along((starts + w.size).minimum(w.length + margin) - starts.maximum(-margin), at, plane))
    return math.prod(counts, start=fixed)  # type: ignore[arg-type, return-value]


def _window_sums(x: Traced, windows: Sequence[Sliding]) -> Traced:
    """Large windows that overlap are summed axis by axis, which shares most of the work."""
    if has_few_taps(windows):
        return summed(taps(x, windows))
    for stage in [windows] if has_few_overlaps(windows) else [[w] for w in windows]:
        x = windowed(x, stage).sum(range(x.ndim, x.ndim + len(stage)))
    return x


def average_pooled(a: Traced, windows: Sequence[Sliding], divisor: Traced | int) -> Differentiable:
    total = _window_sums(a.widened(), windows)
    by = divisor.to(total.dtype) if isinstance(divisor, Traced) else divisor

    def backward(g: Traced) -> Gradients:
        dx = g.widened() * (1 / by) if isinstance(by, Traced) else g.widened()
        if has_few_overlaps(windows):
            dx = added_back(broadcast_to_taps(dx, windows), windows)
        elif all(w.stride == 1 for w in windows):
            dx = _window_sums(dx, [w.transposed() for w in windows])
        else:
            for w in windows:
                dx = added_back_by_reduction(broadcast_to_taps(dx, [w]), w)
        dx = dx if isinstance(by, Traced) else dx * (1 / by)  # Once for each element, and not for each tap.
        return [(a, laid_out_like(dx.to(a.dtype), g))]

    return as_pooled((total / by).to(a.dtype), a, len(windows), keeps_format=len(windows) < 3), backward


def _define_avg_pool(rank: int, function: Callable[..., Any]) -> None:
    def parsed(
        input: Traced,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> tuple[Traced, list[Sliding], bool, int | None] | None:
        windows = _windows(input, rank, kernel_size, stride, padding, 1, ceil_mode)
        has_divisor = divisor_override is None or (rank > 1 and is_integer(divisor_override) and divisor_override != 0)
        if not (windows and has_divisor) or (rank == 3 and any(w.size > w.length for w in windows)):
            return None
        return input, windows, count_include_pad, divisor_override

    def define(a: Traced, windows: list[Sliding], count_include_pad: bool, divisor: int | None) -> Differentiable:
        return average_pooled(a, windows, divisor or _divisor(a, windows, count_include_pad))

    composite_of_parsed(parsed, define, function)


for _rank in (1, 2, 3):
    _define_max_pool(_rank, getattr(F, f"max_pool{_rank}d"), getattr(torch, f"max_pool{_rank}d"))
    _define_max_pool(_rank, getattr(F, f"max_pool{_rank}d_with_indices"), always_indices=True)
    _define_avg_pool(_rank, getattr(F, f"avg_pool{_rank}d"))
