"""Gradients of plain ops that Thunder lacks, gets wrong at a tie or a zero, or has only in a slower form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.transforms import put_grads

from .layouts import changes_format, empty_like, lay_out
from .proxies import dtype_of, numel
from .rules.table import cast, one_hot, reshape, spread, sum_to, total, where, wide

Gradient = Callable[..., Any]  # A grad transform, in Thunder's sense.

# Each with a test of the symbol's arguments.
DERIVATIVES: dict[Symbol, tuple[Gradient, Callable[..., bool]]] = {}


def derivative(
    *symbols: Symbol, applies: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Gradient], Gradient]:
    """Registers a function of the symbol and its arguments."""

    def register(gradient: Gradient) -> Gradient:
        DERIVATIVES.update((symbol, (partial(gradient, symbol), applies)) for symbol in symbols)
        return gradient

    return register


@derivative(prims.flip)
def _flip(flip: Symbol, a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    result = flip(a, dims)
    prims.put_grad(a, flip(prims.get_grad(result), dims))
    return result


@derivative(lay_out)
def _lay_out(symbol: Symbol, a: TensorProxy, layout: str, like: Sequence[TensorProxy]) -> TensorProxy:
    result = symbol(a, layout, like)
    prims.put_grad(a, prims.get_grad(result))
    return result


@derivative(ltorch.to, applies=changes_format)
def _to(to: Symbol, a: TensorProxy, *args: Any, **options: Any) -> TensorProxy:
    """The op stays whole, since its decomposition ignores the format."""
    result = to(a, *args, **options)
    prims.put_grad(a, to(prims.get_grad(result), device=a.device, dtype=a.dtype))
    return result


@derivative(prims.isfinite, empty_like)
def _constant(symbol: Symbol, *args: Any) -> TensorProxy:
    return symbol(*args)


@derivative(prims.minimum)
def _minimum(minimum: Symbol, a: TensorProxy, b: TensorProxy) -> TensorProxy:
    result = minimum(a, b)
    g = prims.get_grad(result)
    shared = ltorch.where(a == b, g / 2, g)
    put_grads((a, b), (ltorch.where(a > b, 0.0, shared), ltorch.where(b > a, 0.0, shared)))
    return result


@derivative(prims.ceil, prims.floor, prims.round, prims.trunc)
def _rounding(rounding: Symbol, a: TensorProxy) -> TensorProxy:
    result = rounding(a)
    prims.put_grad(a, ltorch.zeros_like(prims.get_grad(result)))
    return result


@derivative(prims.remainder)
def _remainder(remainder: Symbol, a: TensorProxy, b: TensorProxy) -> TensorProxy:
    result = remainder(a, b)
    g = prims.get_grad(result)
    put_grads((a, b), (g, -g * ltorch.floor_divide(a, b)))
    return result


@derivative(prims.lerp)
def _lerp(lerp: Symbol, start: TensorProxy, end: TensorProxy, weight: TensorProxy | float) -> TensorProxy:
    result = lerp(start, end, weight)
    g = prims.get_grad(result)
    put_grads((start, end, weight), (g * (1.0 - weight), g * weight, g * (end - start)))
    return result


def _may_be_zero(base: object, exponent: object) -> bool:
    return isinstance(base, TensorProxy) and (isinstance(exponent, TensorProxy) or exponent == 0)


@derivative(prims.pow, applies=_may_be_zero)
def _pow(power: Symbol, base: TensorProxy, exponent: Any) -> TensorProxy:
    """Thunder's formulas multiply zero by infinity where the base is zero."""
    result = power(base, exponent)
    g = prims.get_grad(result)
    if isinstance(exponent, TensorProxy):
        prims.put_grad(base, where(exponent == 0, 0.0, g * exponent * base ** (exponent - 1)))
        prims.put_grad(exponent, g * where((base == 0) & (exponent >= 0), 0.0, result * prims.log(base)))
    else:
        prims.put_grad(base, ltorch.zeros_like(g))
    return result


@derivative(prims.atan2)
def _atan2(atan2: Symbol, y: TensorProxy, x: TensorProxy) -> TensorProxy:
    result, squares = atan2(y, x), y * y + x * x
    scale = where(squares == 0, 0.0, prims.get_grad(result) / squares)
    put_grads((y, x), (scale * x, scale * -y))
    return result


def _reduced_axes(a: TensorProxy, dims: Sequence[int]) -> list[int]:
    return sorted(dim % a.ndim for dim in dims) if a.ndim else []


@derivative(prims.amax, prims.amin)
def _extreme(extreme: Symbol, a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    """Ties share the gradient. Thunder counts them with a sum of bools, which by its own types is an `or`."""
    result, axes = extreme(a, dims), _reduced_axes(a, dims)
    is_chosen = wide(cast(prims.eq(a, spread(result, a.shape, axes)), a.dtype))
    share = wide(prims.get_grad(result)) / total(is_chosen, axes)
    prims.put_grad(a, cast(spread(share, a.shape, axes) * is_chosen, a.dtype))
    return result


@derivative(prims.prod)
def _prod(prod: Symbol, a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    """Thunder divides the product by each element, a zero too."""
    result, axes, is_zero = prod(a, dims), _reduced_axes(a, dims), a == 0
    factors, zeros = where(is_zero, 1.0, wide(a)), wide(cast(is_zero, a.dtype))
    others = spread(prod(factors, dims) * wide(prims.get_grad(result)), a.shape, axes) / factors
    prims.put_grad(a, cast(where(spread(total(zeros, axes), a.shape, axes) > zeros, 0.0, others), a.dtype))
    return result


def _is_along_an_axis(a: TensorProxy, dim: object = None, keepdim: bool = False) -> bool:
    return a.ndim > 0 and isinstance(dim, int)


@derivative(ltorch.torch_max, applies=_is_along_an_axis)
def _max_along(maximum: Symbol, a: TensorProxy, dim: int, keepdim: bool = False) -> tuple[TensorProxy, TensorProxy]:
    """Only the element that the index names gets the gradient. Thunder would share it among ties."""
    values, indices = maximum(a, dim, keepdim)
    axis = dim % a.ndim
    rows = [size for at, size in enumerate(a.shape) if at != axis]
    picked, g = (spread(reshape(x, rows), a.shape, (axis,)) for x in (indices, prims.get_grad(values)))
    prims.put_grad(a, one_hot(picked, g, axis))
    return values, indices


@derivative(prims.frexp)
def _frexp(frexp: Symbol, a: TensorProxy) -> tuple[TensorProxy, TensorProxy]:
    """Thunder's gradient is float32 whatever the operand is."""
    mantissa, exponent = frexp(a)
    g = wide(prims.get_grad(mantissa))
    prims.put_grad(a, cast(g / prims.exp2(cast(exponent, g.dtype)), a.dtype))
    return mantissa, exponent


def _has_positions(a: TensorProxy, indices: Sequence[TensorProxy], *rest: Any, **options: Any) -> bool:
    return all(dtype_of(index) in (torch.int32, torch.int64) for index in indices)


@derivative(ltorch.index_put, applies=_has_positions)
def _index_put(
    put: Symbol, a: TensorProxy, indices: Sequence[TensorProxy], values: TensorProxy, accumulate: bool = False
) -> TensorProxy:
    """Thunder hands the gradient of the values to the indices."""
    result = put(a, indices, values, accumulate)
    g = prims.get_grad(result)
    prims.put_grad(a, g if accumulate else put(g, indices, ltorch.zeros_like(values), False))
    prims.put_grad(values, sum_to(ltorch.getitem(g, tuple(indices)), values.shape))
    return result


def _pads_from_the_end(index: TensorProxy, weight: TensorProxy, padding_idx: Any = None, *rest: Any, **_: Any) -> bool:
    return padding_idx is not None and padding_idx < 0


@derivative(ltorch.embedding, applies=_pads_from_the_end)
def _embedding(
    embedding: Symbol,
    index: TensorProxy,
    weight: TensorProxy,
    padding_idx: int,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TensorProxy:
    """Thunder takes a negative `padding_idx` for none."""
    rows = weight.shape[0]
    result = embedding(index, weight, padding_idx + rows, max_norm, norm_type, scale_grad_by_freq, sparse)
    g = prims.get_grad(result)
    prims.put_grad(weight, ltorch.embedding_backward(g, index, rows, padding_idx + rows, scale_grad_by_freq, sparse))
    return result


_VIEWS = (prims.broadcast_in_dim, prims.slice_prim)


@derivative(*_VIEWS)
def _view(view: Symbol, a: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    """For a view that keeps each element once, in order. Thunder would sum or pad the gradient, and so copy it."""
    result = view(a, *args, **kwargs)
    prims.put_grad(a, prims.reshape(prims.get_grad(result), tuple(a.shape)))
    return result


def has_derivative(bsym: BoundSymbol) -> bool:
    if bsym.sym not in DERIVATIVES or (bsym.sym in _VIEWS and numel(bsym.output) != numel(bsym.args[0])):
        return False
    return DERIVATIVES[bsym.sym][1](*bsym.args, **bsym.kwargs)
