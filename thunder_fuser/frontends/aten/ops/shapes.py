"""Views, and the ops that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ....composites import COMPOSITES, Traced
from ....composites.indexing import placed, with_slice
from ....composites.parsing import pad_ends
from ....indexing.sizes import known_equal
from ....indexing.slices import Selection
from ....ir.graph import Number
from ....ir.infer import require
from .table import aten, axis_of, prims, translates


@translates(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, is_view=True)
def _view(out: Traced, a: Traced, *sizes: Any) -> Traced:
    return a.reshape(out.shape)


@translates(aten.expand, is_view=True)
def _expand(out: Traced, a: Traced, sizes: Sequence[int], *, implicit: bool = False) -> Traced:
    return a.broadcast(out.shape)


@translates(prims.broadcast_in_dim, is_view=True)
def _broadcast_in_dim(out: Traced, a: Traced, sizes: Sequence[int], axes: Sequence[int]) -> Traced:
    return a.broadcast(out.shape, axes)


@translates(aten.permute, is_view=True)
def _permute(out: Traced, a: Traced, dims: Sequence[int]) -> Traced:
    order = [dim % a.ndim for dim in dims]
    return a if order == sorted(order) else a.apply("permute", order=order)


@translates(aten.transpose.int, aten.t, is_view=True)
def _transpose(out: Traced, a: Traced, first: int = 0, second: int = -1) -> Traced:
    order = list(range(a.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(out, a, order)


@translates(aten.slice.Tensor, is_view=True)
def _slice(out: Traced, a: Traced, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Traced:
    axis = axis_of(a, dim)
    positions = Selection.of(a.shape[axis], start, end, step)
    if known_equal(positions.count, a.shape[axis]):
        return a
    starts, stops, steps = [0] * a.ndim, list(a.shape), [1] * a.ndim
    starts[axis], stops[axis], steps[axis] = positions.start, positions.stop, positions.step
    return a.slice(starts, stops, steps)


@translates(aten.select.int, is_view=True)
def _select(out: Traced, a: Traced, dim: int, index: int) -> Traced:
    axis = axis_of(a, dim)
    return a.narrow(axis, index + a.shape[axis] if index < 0 else index, 1).reshape(out.shape)


@translates(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes, is_view=True)
def _split(outs: Sequence[Traced], a: Traced, sizes: Any, dim: int = 0) -> list[Traced]:
    axis = axis_of(a, dim)
    lengths = [out.shape[axis] for out in outs]
    return [a.narrow(axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


@translates(aten.unbind.int, is_view=True)
def _unbind(outs: Sequence[Traced], a: Traced, dim: int = 0) -> list[Traced]:
    return [_select(out, a, dim, index) for index, out in enumerate(outs)]


@translates(aten.cat.default)
def _cat(out: Traced, pieces: Sequence[Traced], dim: int = 0) -> Traced:
    """Eager skips an empty vector, whatever the rank of the others."""
    first, *others = (piece.to(out.dtype) for piece in pieces if piece.ndim == out.ndim)
    return first.apply("cat", *others, axis=axis_of(out, dim))


@translates(aten.flip)
def _flip(out: Traced, a: Traced, dims: Sequence[int]) -> Traced:
    return a.apply("flip", axes=sorted(dim % a.ndim for dim in dims)) if a.ndim and dims else a


@translates(aten.repeat)
def _repeat(out: Traced, a: Traced, counts: Sequence[int]) -> Traced:
    require(out.numel, "its result is empty")
    return COMPOSITES[torch.Tensor.repeat].define(a, counts)[0]


@translates(aten.constant_pad_nd)
def _pad(out: Traced, a: Traced, pad: Sequence[int], value: Number = 0) -> Traced:
    return a.apply("pad", value, widths=[(*ends, 0) for ends in pad_ends(pad, a.ndim)])


def _ranges(whole: Traced, dim: int, start: Any, end: Any, step: int) -> list[Selection]:
    axis = axis_of(whole, dim)
    return [
        Selection.of(size, start, end, step) if at == axis else Selection(0, size)
        for at, size in enumerate(whole.shape)
    ]


@translates(aten.slice_backward)
def _slice_backward(out: Traced, g: Traced, sizes: Any, dim: int, start: int, end: int, step: int) -> Traced:
    return placed(g, out.shape, _ranges(out, dim, start, end, step))


@translates(aten.select_backward)
def _select_backward(out: Traced, g: Traced, sizes: Any, dim: int, index: int) -> Traced:
    return _slice_backward(out, _with_axis(g, out, dim), sizes, dim, *_around(index), 1)


@translates(aten.slice_scatter)
def _slice_scatter(
    out: Traced, base: Traced, part: Traced, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Traced:
    return with_slice(base, part.to(out.dtype), _ranges(out, dim, start, end, step))


@translates(aten.select_scatter)
def _select_scatter(out: Traced, base: Traced, part: Traced, dim: int, index: int) -> Traced:
    return _slice_scatter(out, base, _with_axis(part, out, dim), dim, *_around(index))


def _with_axis(selected: Traced, whole: Traced, dim: int) -> Traced:
    return selected.reshape([1 if axis == axis_of(whole, dim) else size for axis, size in enumerate(whole.shape)])


def _around(index: int) -> tuple[int, Any]:
    """The bounds of the slice that holds only this index."""
    return index, index + 1 or None
