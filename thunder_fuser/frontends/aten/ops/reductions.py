"""Reductions, scans, and the matmuls that may join a region."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ....composites import COMPOSITES, Traced
from ....composites.parsing import Dims, reduced_axes
from .table import as_composite, aten, translates


def _as_result(reduced: Traced, out: Traced) -> Traced:
    return reduced.to(out.dtype).reshape(out.shape)


def _reduce(op: str, out: Traced, a: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    return _as_result(a.to(out.dtype).widened().apply(op, axes=reduced_axes(a, dim)), out)


def _position(op: str, out: Traced, a: Traced, dim: int | None = None, keepdim: bool = False) -> Traced:
    return _as_result(a.apply(op, axes=reduced_axes(a, dim)), out)


def _with_position(op: str, outs: Sequence[Traced], a: Traced, dim: int, keepdim: bool = False) -> tuple[Traced, ...]:
    return _reduce(f"a{op}", outs[0], a, dim), _position(f"arg{op}", outs[1], a, dim)


def _truth(op: str, out: Traced, a: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    """Unlike the other reductions, these take an empty list for no axes."""
    axes = () if isinstance(dim, Sequence) and not dim else reduced_axes(a, dim)
    return _as_result(a.to(torch.bool).apply(op, axes=axes), out)


translates(aten.sum)(partial(_reduce, "sum"))
translates(aten.prod)(partial(_reduce, "prod"))
translates(aten.amax, aten.max.default)(partial(_reduce, "amax"))
translates(aten.amin, aten.min.default)(partial(_reduce, "amin"))
translates(aten.argmax)(partial(_position, "argmax"))
translates(aten.argmin)(partial(_position, "argmin"))
translates(aten.max.dim)(partial(_with_position, "max"))
translates(aten.min.dim)(partial(_with_position, "min"))
translates(aten.any)(partial(_truth, "amax"))
translates(aten.all)(partial(_truth, "amin"))


@translates(aten.mean)
def _mean(out: Traced, a: Traced, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    axes = reduced_axes(a, dim)
    count = math.prod(a.shape[axis] for axis in axes)
    return _as_result(a.to(out.dtype).widened().sum(axes) / count, out)


def _variance(a: Traced, dim: Dims, correction: float | None) -> Traced:
    return a.widened().apply("var", axes=reduced_axes(a, dim), correction=1 if correction is None else correction)


@translates(aten.var.correction)
def _var(out: Traced, a: Traced, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Traced:
    return _as_result(_variance(a, dim, correction), out)


@translates(aten.std.correction)
def _std(out: Traced, a: Traced, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Traced:
    return _as_result(_variance(a, dim, correction).sqrt(), out)


@translates(aten.var_mean.correction)
def _var_mean(
    outs: Sequence[Traced], a: Traced, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Traced, Traced]:
    x = a.widened()
    return _as_result(_variance(x, dim, correction), outs[0]), _as_result(
        x.apply("mean", axes=reduced_axes(a, dim)), outs[1]
    )


@translates(aten.linalg_vector_norm)
def _vector_norm(
    out: Traced, a: Traced, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    x, axes = a.to(out.dtype).widened().abs(), reduced_axes(a, dim)
    if math.isinf(ord):
        return _as_result(x.apply("amax" if ord > 0 else "amin", axes=axes), out)
    return _as_result(x.pow(ord).sum(axes).pow(1 / ord) if ord else x.ne(0).to(x.dtype).sum(axes), out)


def _softmax(function: Any, out: Traced, a: Traced, dim: int, half_to_float: bool) -> Traced:
    if not a.numel:
        return out.zeros_like()
    return COMPOSITES[function].define(a.with_an_axis(), dim, dtype=out.dtype)[0].reshape(out.shape)


translates(aten._softmax)(partial(_softmax, torch.softmax))
translates(aten._log_softmax)(partial(_softmax, torch.log_softmax))
translates(aten.cumsum.default)(as_composite(torch.cumsum))
translates(aten.cumprod.default)(as_composite(torch.cumprod))
translates(aten.logcumsumexp.default)(as_composite(torch.logcumsumexp))
translates(aten.cummax.default)(as_composite(torch.cummax))
translates(aten.cummin.default)(as_composite(torch.cummin))
translates(aten.topk.default)(as_composite(torch.topk))


@translates(aten.mm.default, aten.bmm.default, is_matmul=True)
def _matmul(out: Traced, a: Traced, b: Traced) -> Traced:
    return a.apply("matmul", b)


@translates(aten.addmm.default, is_matmul=True)
def _addmm(out: Traced, bias: Traced, a: Traced, b: Traced) -> Traced:
    return a.apply("linear", b.apply("permute", order=(1, 0)), bias)
