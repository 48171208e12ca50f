"""Gradients that Thunder lacks, or has only in a form that takes more kernels or slower ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.transforms import put_grads

from . import attention, interpolation
from .claims import are_ours
from .operators import operator
from .proxies import numel, shape_of, tensors
from .rules.table import cast, one_hot, reshape, spread, sum_to, total, where, wide

addmm = ltorch._torch_to_thunder_function_map[torch.addmm]


def _convolution_gradient(
    gradient: torch.Tensor, a: torch.Tensor, weight: torch.Tensor, options: Sequence[Any], which: int
) -> torch.Tensor:
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward.default(gradient, a, weight, None, *options, wanted)[which]


convolution_gradient = operator(
    "convolution_gradient",
    lambda gradient, a, weight, options, which: TensorProxy(like=(a, weight)[which]),
    _convolution_gradient,
)


def _convolution(
    a: TensorProxy,
    weight: TensorProxy,
    bias: TensorProxy | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: int,
    output_padding: Sequence[int],
    groups: int,
) -> TensorProxy:
    rank = a.ndim - 2
    stride, padding, dilation, output_padding = (
        tuple(sizes) * (rank if len(sizes) == 1 else 1) for sizes in (stride, padding, dilation, output_padding)
    )
    options = stride, padding, dilation, bool(transposed), output_padding, groups
    result = prims.convolution(a, weight, None, *options)
    if bias is not None:  # cuDNN leaves it to a second kernel, which may as well be the next region.
        result = result + prims.broadcast_in_dim(bias, result.shape, (1,))
    g = prims.get_grad(result)
    for which, operand in enumerate((a, weight)):
        prims.put_grad(operand, convolution_gradient(g, a, weight, options, which))
    if bias is not None:
        prims.put_grad(bias, ltorch.sum(g, (0, *range(2, g.ndim))))
    return result


def _addmm(bias: TensorProxy, a: TensorProxy, b: TensorProxy, *, beta: float = 1, alpha: float = 1) -> TensorProxy:
    result = addmm(bias, a, b, beta=beta, alpha=alpha)
    g = prims.get_grad(result)
    scaled = g if alpha == 1 else g * alpha
    prims.put_grad(a, prims.matmul(scaled, b.mT))
    prims.put_grad(b, prims.matmul(a.mT, scaled))
    summed = sum_to(g, bias.shape)
    prims.put_grad(bias, summed if beta == 1 else summed * beta)
    return result


def _flip(a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    result = prims.flip(a, dims)
    prims.put_grad(a, prims.flip(prims.get_grad(result), dims))
    return result


def _minimum(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    result = prims.minimum(a, b)
    g = prims.get_grad(result)
    shared = ltorch.where(a == b, g / 2, g)
    put_grads((a, b), (ltorch.where(a > b, 0.0, shared), ltorch.where(b > a, 0.0, shared)))
    return result


def _extreme(symbol: Symbol) -> Callable[..., TensorProxy]:
    """Ties share the gradient. Thunder counts them with a sum of bools, which by its own types is an `or`."""

    def gradient(a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
        result = symbol(a, dims)
        axes = sorted(dim % a.ndim for dim in dims) if a.ndim else []
        is_chosen = wide(cast(prims.eq(a, spread(result, a.shape, axes)), a.dtype))
        share = wide(prims.get_grad(result)) / total(is_chosen, axes)
        prims.put_grad(a, cast(spread(share, a.shape, axes) * is_chosen, a.dtype))
        return result

    return gradient


def _max_along(a: TensorProxy, dim: int, keepdim: bool = False) -> tuple[TensorProxy, TensorProxy]:
    """Only the element that the index names gets the gradient. Thunder would share it among ties."""
    values, indices = ltorch.torch_max(a, dim, keepdim)
    axis = dim % a.ndim
    rows = [size for at, size in enumerate(a.shape) if at != axis]
    picked, g = (spread(reshape(x, rows), a.shape, (axis,)) for x in (indices, prims.get_grad(values)))
    prims.put_grad(a, one_hot(picked, g, axis))
    return values, indices


def _steps(symbol: Symbol) -> Callable[..., TensorProxy]:
    def gradient(a: TensorProxy) -> TensorProxy:
        prims.put_grad(a, ltorch.zeros_like(a))
        return symbol(a)

    return gradient


def _remainder(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    result = prims.remainder(a, b)
    g = prims.get_grad(result)
    put_grads((a, b), (g, -g * ltorch.floor_divide(a, b)))
    return result


def _lerp(start: TensorProxy, end: TensorProxy, weight: TensorProxy | float) -> TensorProxy:
    result = prims.lerp(start, end, weight)
    g = prims.get_grad(result)
    put_grads((start, end, weight), (g * (1.0 - weight), g * weight, g * (end - start)))
    return result


def _single_pick(symbol: Symbol) -> Callable[..., TensorProxy]:
    """For a gather of one element from each row, as of a token's log-probability. No scatter is needed to undo it."""

    def gradient(a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
        result = symbol(a, index, dim)
        axis, every_axis = dim % a.ndim, tuple(range(a.ndim))
        if symbol is prims.take_along_axis:  # It counts negative positions from the end.
            index = where(index < 0, index + a.shape[axis], index)
        picked, g = (prims.broadcast_in_dim(x, a.shape, every_axis) for x in (index, prims.get_grad(result)))
        prims.put_grad(a, one_hot(picked, g, axis))
        return result

    return gradient


def _picks_once(a: TensorProxy, index: TensorProxy, dim: int) -> bool:
    return a.ndim > 0 and shape_of(index) == tuple(1 if at == dim % a.ndim else n for at, n in enumerate(a.shape))


def _view(symbol: Symbol) -> Callable[..., TensorProxy]:
    """For a view that keeps each element once, in order. Thunder would sum or pad the gradient, and so copy it."""

    def gradient(a: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
        result = symbol(a, *args, **kwargs)
        prims.put_grad(a, prims.reshape(prims.get_grad(result), tuple(a.shape)))
        return result

    return gradient


_VIEWS = (prims.broadcast_in_dim, prims.slice_prim)
_GATHERS = (prims.gather, prims.take_along_axis)
GRADIENTS: dict[object, Callable[..., TensorProxy]] = {
    symbol.id: langctx(Languages.TORCH)(gradient)
    for symbol, gradient in (
        (prims.convolution, _convolution),
        (addmm, _addmm),
        (prims.flip, _flip),
        *((extreme, _extreme(extreme)) for extreme in (prims.amax, prims.amin)),
        (prims.minimum, _minimum),
        (ltorch.torch_max, _max_along),
        *((rounding, _steps(rounding)) for rounding in (prims.ceil, prims.floor, prims.round, prims.trunc)),
        (prims.remainder, _remainder),
        (prims.lerp, _lerp),
        *((gather, _single_pick(gather)) for gather in _GATHERS),
        *((view, _view(view)) for view in _VIEWS),
        (ltorch.scaled_dot_product_attention, attention.differentiate_sdpa),
        (attention.attention, attention.differentiate),
        (interpolation.whole, interpolation.differentiate),
    )
}


def has_gradient(bsym: BoundSymbol) -> bool:
    if bsym.sym.id in (attention.attention.id, interpolation.whole.id) or is_attention(bsym):
        return True
    operands = tensors(bsym.flat_args)
    if bsym.sym.id not in GRADIENTS or not are_ours(operands) or not all(map(numel, operands)):
        return False
    if bsym.sym is ltorch.torch_max:
        return operands[0].ndim > 0 and len(bsym.flat_outs) == 2
    if bsym.sym in _GATHERS:
        return _picks_once(*bsym.args, **bsym.kwargs)
    return bsym.sym not in _VIEWS or numel(bsym.output) == numel(operands[0])


def is_attention(bsym: BoundSymbol) -> bool:
    return bsym.sym.id == ltorch.scaled_dot_product_attention.id and are_ours(tensors(bsym.flat_args), symbolic=True)
