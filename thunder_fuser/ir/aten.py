"""ATen meanings of the ops that are not a single torch function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .graph import PRESERVED, Number, Shape

Axes = tuple[int, ...]
_WORD = 0xFFFFFFFF


def full(value: Tensor, *, shape: Shape) -> Tensor:
    return value.expand(shape).clone(memory_format=torch.contiguous_format)


def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def absolute(x: Tensor) -> Tensor:
    return x.clone() if x.dtype == torch.bool else x.abs()


def div(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def ndtri(x: Tensor) -> Tensor:
    return torch.special.ndtri(x.double()).to(x.dtype)


def zeta(power: Tensor, start: Tensor) -> Tensor:
    return torch.special.zeta(power.double(), start.double()).to(power.dtype)


def erfcinv(x: Tensor) -> Tensor:
    return ((0 - torch.special.ndtri(x.double() / 2)) / math.sqrt(2)).to(x.dtype)


def broadcast(x: Tensor, *, shape: Shape, axes: Axes) -> Tensor:
    for axis in range(len(shape)):
        if axis not in axes:
            x = x.unsqueeze(axis)
    return x.expand(shape)


def permute(x: Tensor, *, order: Axes) -> Tensor:
    return x.permute(order)


def contiguous(x: Tensor, *, order: Axes) -> Tensor:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def clone_like(x: Tensor, *like: Tensor, layout: str) -> Tensor:
    if layout == PRESERVED:
        return torch.empty_like(reduce(torch.logical_and, like), dtype=x.dtype).copy_(x)
    formats = set(map(suggest_memory_format, like))
    return x.clone(memory_format=formats.pop() if len(formats) == 1 else torch.contiguous_format)


def slice_(x: Tensor, *, start: Shape, stop: Shape, step: Shape) -> Tensor:
    return x[tuple(map(slice, start, stop, step))]


def flip(x: Tensor, *, axes: Axes) -> Tensor:
    return x.flip(axes)


def window(x: Tensor, *, axis: int, size: int, step: int, dilation: int) -> Tensor:
    return x.unfold(axis, (size - 1) * dilation + 1, step)[..., ::dilation]


def cat(*pieces: Tensor, axis: int) -> Tensor:
    return torch.cat(pieces, axis)


def pad(x: Tensor, value: Tensor, *, widths: tuple[tuple[int, int, int], ...]) -> Tensor:
    """Pads first and crops after, since a negative width may reach into the other side's padding."""
    grown, placed, kept = [], [], []
    for size, (before, after, between) in zip(x.shape, widths, strict=True):
        start, dilated = max(before, 0), size + max(size - 1, 0) * between
        grown.append(start + dilated + max(after, 0))
        placed.append(slice(start, start + dilated, between + 1))
        kept.append(slice(max(-before, 0), max(-before, 0) + before + dilated + after))
    result = full(value, shape=tuple(grown))
    result[tuple(placed)] = x
    return result[tuple(kept)].contiguous()


def take(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.index_select(axis, index.reshape(-1).long()).reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, index.long())


def scatter_positions(shape: Shape, indices: Sequence[Tensor], axes: Axes) -> Tensor:
    """For each value of a scatter, its row-major position in the base. An index out of range raises."""
    device, given = indices[0].device, dict(zip(axes, indices, strict=True))
    positions = torch.zeros(indices[0].shape, dtype=torch.int64, device=device)
    for axis, size in enumerate(shape):
        if axis in given:
            at = take(torch.arange(size, device=device), given[axis], axis=0)
        else:
            at = broadcast(torch.arange(positions.shape[axis], device=device), shape=positions.shape, axes=(axis,))
        positions = positions * size + at
    return positions


def scatter(base: Tensor, values: Tensor, *indices: Tensor, axes: Axes, combine: str, ordered: bool) -> Tensor:
    """Of several values that are set at one position, the last stays."""
    positions, old, new = scatter_positions(base.shape, indices, axes).flatten(), base.flatten(), values.flatten()
    if not new.numel():
        return base.clone(memory_format=torch.contiguous_format)
    if combine == "set":
        order = torch.arange(len(new), device=new.device)
        last = torch.full(old.shape, -1, device=new.device).scatter_reduce(0, positions, order, "amax")
        return torch.where(last < 0, old, new[last]).view(base.shape)
    if combine == "add":
        return old.index_put((positions,), new, accumulate=True).view(base.shape)
    reducer = {"mul": "prod", "maximum": "amax", "minimum": "amin"}[combine]
    return old.scatter_reduce(0, positions, new, reducer).view(base.shape)


def _segments(reducer: str, identity: int, x: Tensor, starts: Tensor, stops: Tensor, *, axis: int) -> Tensor:
    starts, stops = (bounds.long().clamp(0, x.shape[axis]) for bounds in (starts, stops))
    counts = (stops - starts).clamp(min=0)
    segments = torch.repeat_interleave(counts)
    positions = torch.arange(len(segments), device=x.device) + (starts - counts.cumsum(0) + counts)[segments]
    values = x.index_select(axis, positions)
    results = x.new_full((*x.shape[:axis], len(counts), *x.shape[axis + 1 :]), identity)
    return results.scatter_reduce(axis, broadcast(segments, shape=values.shape, axes=(axis,)), values, reducer)


segment_sum, segment_prod = partial(_segments, "sum", 0), partial(_segments, "prod", 1)


def argsort(keys: Tensor) -> Tensor:
    return keys.argsort(stable=True)


def _scan(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axis: function(x, axis).to(x.dtype).contiguous()


cumsum, cumprod, logcumsumexp = _scan(torch.cumsum), _scan(torch.cumprod), _scan(torch.logcumsumexp)
cummax = _scan(lambda x, axis: x.cummax(axis).values)
cummin = _scan(lambda x, axis: x.cummin(axis).values)


def argtopk(x: Tensor, *, axis: int, k: int, largest: bool) -> Tensor:
    keys = x
    if x.is_floating_point():  # As integers that are ordered like the floats.
        bits = torch.where(x.isnan(), math.nan, x.double()).view(torch.int64)
        keys = torch.where(bits < 0, bits ^ (2**63 - 1), bits)
    return keys.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, k).contiguous()


def topk(x: Tensor, *, axis: int, k: int, largest: bool) -> Tensor:
    return x.gather(axis, argtopk(x, axis=axis, k=k, largest=largest))


def _one_rank(top: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes, rank, **attrs: top(x, axis=axes[0], **attrs).select(axes[0], rank).contiguous()


ranked, argranked = _one_rank(topk), _one_rank(argtopk)


def _rows(x: Tensor, axes: Axes) -> Tensor:
    """`x` with the reduced axes as one last axis; torch would take no axes to mean all of them."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes))
    return x.permute((*kept, *axes)).reshape(shape)


def _over_rows(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes: function(_rows(x, axes))


sum_ = _over_rows(lambda rows: rows.sum(-1).to(rows.dtype))
prod = _over_rows(lambda rows: rows.prod(-1).to(rows.dtype))
amax = _over_rows(lambda rows: rows.amax(-1))
amin = _over_rows(lambda rows: rows.amin(-1))
argmax = _over_rows(lambda rows: rows.argmax(-1))
argmin = _over_rows(lambda rows: rows.argmin(-1))
mean = _over_rows(lambda rows: rows.mean(-1))
sum_exp = _over_rows(lambda rows: (rows - rows.amax(-1, keepdim=True)).exp().sum(-1))


def var(x: Tensor, *, axes: Axes, correction: Number) -> Tensor:
    rows = _rows(x, axes).to(torch.promote_types(x.dtype, torch.float32))
    squares = (rows - rows.mean(-1, keepdim=True)).square().sum(-1)
    return (squares / max(rows.shape[-1] - correction, 0)).to(x.dtype)


def uniform(seed: Tensor, offset: Tensor, *, shape: Shape) -> Tensor:
    """Element i is the top 24 bits of word i % 4 of Philox4x32-10, keyed by `seed`, at counter (offset, i // 4)."""
    block = torch.arange(-(-math.prod(shape) // 4), device=seed.device)
    key = _halves(seed)
    c0, c1, c2, c3 = torch.broadcast_tensors(*_halves(offset), *_halves(block))
    for _ in range(10):
        low0, high0 = _halves(c0 * 0xD2511F53)
        low1, high1 = _halves(c2 * 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ key[0], low1, high0 ^ c3 ^ key[1], low0
        key = (key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD
    words = torch.stack((c0, c1, c2, c3), -1).flatten()[: math.prod(shape)]
    return ((words >> 8).float() * 2.0**-24).reshape(shape)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD
