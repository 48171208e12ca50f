"""ATen meanings of the ops that are not a single torch function."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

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
