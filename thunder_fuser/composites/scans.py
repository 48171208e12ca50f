"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir.graph import DTYPES, FLOATS, NUMBERS
from .scatters import gradient_of_gather
from .table import Differentiable, DifferentiableTuple, Gradients, composite
from .values import Traced, where


def _scan(op: str, x: Traced, axis: int) -> Traced:
    return x.apply(op, axis=axis)


def _from_the_end(op: str, x: Traced, axis: int) -> Traced:
    return _scan(op, x.apply("flip", axes=(axis,)), axis).apply("flip", axes=(axis,))


def _cumsum_gradient(g: Traced, x: Traced, y: Traced, axis: int) -> Traced:
    return _from_the_end("cumsum", g, axis)


def _cumprod_gradient(g: Traced, x: Traced, y: Traced, axis: int) -> Traced:
    """Elements before a row's first zero may be divided out. That zero gets the products without it, and the rest 0."""
    position = x.positions(axis)
    first = where(x.eq(0), position, x.shape[axis]).apply("amin", axes=(axis,)).broadcast_along((axis,), x.shape)
    is_before, is_first = position < first, position.eq(first)
    terms = g * _scan("cumprod", where(is_first, 1.0, x), axis)
    of_first = where(is_before, 0.0, terms).sum((axis,)).broadcast_along((axis,), x.shape)
    of_earlier = _from_the_end("cumsum", where(is_before, terms, 0.0), axis) / x
    return where(is_before, of_earlier, where(is_first, of_first, 0.0))


def _logcumsumexp_gradient(g: Traced, x: Traced, y: Traced, axis: int) -> Traced:
    """`exp(x)` times the later terms of `g * exp(-y)`. Either factor may overflow, so each sign is summed in logs."""

    def of_positive(part: Traced) -> Traced:
        return (x + _from_the_end("logcumsumexp", where(part <= 0, -math.inf, part.log() - y), axis)).exp()

    return of_positive(g) - of_positive(-g)


def _large_offset(x: Traced, axis: int) -> Traced:
    """A row's first element if that is large, which no result is below. Near 10,000 a logarithm keeps only 3 digits."""
    first = x.narrow(axis, 0, 1)
    return where((first > 16.0) & (first < math.inf), first, 0.0)


def _result_dtype(input: Traced, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)


def _has_axis(input: Traced, dim: Any, *, dtype: Any = None) -> bool:
    return type(dim) is int and input.dtype in DTYPES and _result_dtype(input, dtype) in NUMBERS


def _accumulate(
    op: str, gradient: Callable[..., Traced], input: Traced, dim: int, *, dtype: torch.dtype | None = None
) -> Differentiable:
    dtype = _result_dtype(input, dtype)
    if input.is_empty:
        return input.full(0, input.shape, dtype), lambda g: [(input, g)]
    x = input.to(dtype).accumulable().with_an_axis()
    axis = dim % x.ndim
    offset = _large_offset(x, axis) if op == "logcumsumexp" else None
    x = x if offset is None else x - offset
    y = _scan(op, x, axis)

    def backward(g: Traced) -> Gradients:
        return [(input, gradient(g.widened().with_an_axis(), x, y, axis).reshape(input.shape))]

    return (y if offset is None else y + offset).reshape(input.shape).to(dtype), backward


composite(torch.cumsum, applies=_has_axis)(partial(_accumulate, "cumsum", _cumsum_gradient))
composite(torch.cumprod, applies=_has_axis)(partial(_accumulate, "cumprod", _cumprod_gradient))
composite(torch.logcumsumexp, applies=lambda input, dim: input.dtype in FLOATS and _has_axis(input, dim))(
    partial(_accumulate, "logcumsumexp", _logcumsumexp_gradient)
)


def _running_extreme(op: str, input: Traced, dim: int) -> DifferentiableTuple:
    """Of equal elements the position names the latest."""
    if input.is_empty:
        return (input.zeros_like(), input.full(0, input.shape, torch.int64)), lambda g: [(input, g[0])]
    x = input.accumulable().with_an_axis()
    axis = dim % x.ndim
    values = _scan(op, x, axis)
    positions = _scan("cummax", where(x.eq(values) | x.ne(x), x.positions(axis), 0), axis)

    def backward(g: tuple[Traced, ...]) -> Gradients:
        return [(input, gradient_of_gather(g[0].with_an_axis(), x.shape, axis, positions).reshape(input.shape))]

    return (values.reshape(input.shape).to(input.dtype), positions.reshape(input.shape).to(torch.int64)), backward


composite(torch.cummax, applies=_has_axis)(partial(_running_extreme, "cummax"))
composite(torch.cummin, applies=_has_axis)(partial(_running_extreme, "cummin"))
