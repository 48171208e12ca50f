"""Which gradient Thunder's autodiff takes from us, and our corrections of those that it has for library calls.

No op is defined here. Each correction stands in for a gradient of Thunder's that is missing, wrong or slow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol

from ...composites.scatters import gradient_of_gather, gradient_of_take, wrapped
from ...composites.sliding import gradient_of_unfold
from . import torch_symbols
from .bindings import BOUND_COMPOSITES, PRIM_GRADIENTS, InTrace, composite_for, differentiate_composite
from .execution import attention
from .execution.convolution import convolution_gradients
from .internals import TRACED_AS, as_grad_transform
from .layouts import changes_format, empty_like, lay_out, reshape_new
from .proxies import are_fusible, device_of, numel, shape_of, tensors, widened

GradTransform = Callable[..., Any]  # It takes a symbol's arguments, and calls `get_grad` and `put_grad`.

addmm = TRACED_AS[torch.addmm]

_CORRECTIONS: dict[object, tuple[GradTransform, Callable[..., bool]]] = {}  # By id, with a test of the arguments.


def has_gradient(bsym: BoundSymbol) -> bool:
    if _of_own_symbol(bsym.sym) or attention.is_replaceable_sdpa(bsym) or composite_for(bsym):
        return True
    operands = tensors(bsym.flat_args)
    if bsym.sym in PRIM_GRADIENTS:
        is_on_one_device = len(set(map(device_of, operands))) == 1
        return are_fusible(operands) and is_on_one_device and not _is_ordinary_power(bsym)
    _, applies = _CORRECTIONS.get(bsym.sym.id, (None, None))
    return applies is not None and are_fusible(operands) and applies(*bsym.args, **bsym.kwargs)


def grad_transform(symbol: Symbol) -> GradTransform | None:
    """For the calls of `symbol` for which `has_gradient` holds."""
    if symbol.id in BOUND_COMPOSITES:
        return as_grad_transform(partial(differentiate_composite, BOUND_COMPOSITES[symbol.id]))
    if symbol.id == ltorch.scaled_dot_product_attention.id:
        return as_grad_transform(attention.differentiate_sdpa)
    correction, _ = _CORRECTIONS.get(symbol.id, (None, None))
    transform = PRIM_GRADIENTS.get(symbol) or _of_own_symbol(symbol) or correction
    return transform and as_grad_transform(langctx(Languages.TORCH)(transform))


def _of_own_symbol(symbol: Symbol) -> GradTransform | None:
    """These take any tensor that torch does, also one of a symbolic shape."""
    if torch_symbols.role_of(symbol) is torch_symbols.Role.PLAIN:
        return torch_symbols.differentiate
    return attention.differentiate if symbol.id == attention.attention.id else None


def _is_ordinary_power(bsym: BoundSymbol) -> bool:
    """Thunder's own gradient errs only where both the base and the exponent may be zero."""
    if bsym.sym is not prims.pow:
        return False
    base, exponent = bsym.args
    return not (isinstance(base, TensorProxy) and (isinstance(exponent, TensorProxy) or exponent == 0))


def _corrects(*symbols: Symbol, applies: Callable[..., bool] = lambda *_, **__: True) -> Callable[[GradTransform], Any]:
    """Registers a function of the symbol and its arguments."""

    def register(correction: GradTransform) -> GradTransform:
        _CORRECTIONS.update((symbol.id, (partial(correction, symbol), applies)) for symbol in symbols)
        return correction

    return register


def _put_summed(operand: TensorProxy, gradient: TensorProxy, shape: Sequence[int] | None = None) -> None:
    """For an operand that was broadcast, as a tensor of `shape`."""
    trace = InTrace()
    summed = trace.traced(gradient).sum_to(shape_of(operand) if shape is None else shape).reshape(shape_of(operand))
    trace.put_gradients([(trace.traced(operand), summed)])


# Layouts and views.


@_corrects(lay_out)
def _lay_out(symbol: Symbol, a: TensorProxy, layout: str, like: Sequence[TensorProxy]) -> TensorProxy:
    result = symbol(a, layout, like)
    prims.put_grad(a, prims.get_grad(result))
    return result


@_corrects(ltorch.to, applies=changes_format)
def _to(to: Symbol, a: TensorProxy, *args: Any, **options: Any) -> TensorProxy:
    """The op stays whole, since its decomposition ignores the format."""
    result = to(a, *args, **options)
    prims.put_grad(a, to(prims.get_grad(result), device=a.device, dtype=a.dtype))
    return result


@_corrects(prims.isfinite, empty_like)
def _constant(symbol: Symbol, *args: Any) -> TensorProxy:
    return symbol(*args)


def _only_adds_axes(a: TensorProxy, shape: Sequence[Any], *_: Any, **__: Any) -> bool:
    return all(isinstance(size, int) for size in shape) and torch.Size(shape).numel() == numel(a)


def _takes_all(a: TensorProxy, start_indices: Any, end_indices: Any, strides: Any = None) -> bool:
    bounds = zip(start_indices, end_indices, strides or (1,) * a.ndim, strict=True)
    return tuple(len(range(*map(int, bound))) for bound in bounds) == shape_of(a)


@_corrects(prims.broadcast_in_dim, applies=_only_adds_axes)
@_corrects(prims.slice_prim, applies=_takes_all)
@_corrects(reshape_new)
def _view(view: Symbol, a: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    """For a view that keeps each element once, in order. Thunder would sum or pad the gradient, and so copy it."""
    result = view(a, *args, **kwargs)
    prims.put_grad(a, prims.reshape(prims.get_grad(result), shape_of(a)))
    return result


@_corrects(prims.unfold, applies=lambda a, dim, size, step: a.ndim > 0 and numel(a) > 0 and size > 0)
def _unfold(unfold: Symbol, a: TensorProxy, dim: int, size: int, step: int) -> TensorProxy:
    result, axis, trace = unfold(a, dim, size, step), dim % a.ndim, InTrace()
    g = trace.traced(prims.get_grad(result))
    trace.put_gradients([(trace.traced(a), gradient_of_unfold(g, axis, shape_of(a)[axis], step))])
    return result


# Products.


@_corrects(prims.convolution)
def _convolution(
    convolution: Symbol,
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
    result = convolution(a, weight, None, *options)
    if bias is not None:  # cuDNN leaves it to a second kernel, which may as well be the next region.
        result = result + prims.broadcast_in_dim(bias, result.shape, (1,))
    g = prims.get_grad(result)
    for operand, gradient in zip((a, weight), convolution_gradients(g, a, weight, options, (0, 1)), strict=True):
        prims.put_grad(operand, gradient)
    if bias is not None:
        prims.put_grad(bias, ltorch.sum(g, (0, *range(2, g.ndim))))
    return result


@_corrects(addmm, ltorch.baddbmm, applies=lambda *operands, **_: len(operands) == 3)
def _product_with_bias(
    symbol: Symbol, bias: TensorProxy, a: TensorProxy, b: TensorProxy, *, beta: float = 1, alpha: float = 1, **_: None
) -> TensorProxy:
    """The op stays whole, and so never reads a bias whose `beta` is 0."""
    result = symbol(bias, a, b, beta=beta, alpha=alpha)
    g = prims.get_grad(result)
    scaled = g if alpha == 1 else g * alpha
    prims.put_grad(a, prims.matmul(scaled, b.mT))
    prims.put_grad(b, prims.matmul(a.mT, scaled))
    _put_summed(bias, g if beta == 1 else widened(g) * beta)
    return result


def _has_a_vector_and_an_axis_of_one(a: TensorProxy, b: TensorProxy) -> bool:
    return 1 in (a.ndim, b.ndim) and 1 in (*a.shape, *b.shape)


@_corrects(prims.matmul, applies=_has_a_vector_and_an_axis_of_one)
def _product_with_a_vector(matmul: Symbol, a: TensorProxy, b: TensorProxy) -> TensorProxy:
    """Thunder squeezes every axis of size 1 out of the gradients, and not only the one that it added."""
    result = matmul(a, b)
    left, right = a if a.ndim > 1 else a.unsqueeze(0), b if b.ndim > 1 else b.unsqueeze(1)
    g = prims.reshape(prims.get_grad(result), (*left.shape[:-2], *right.shape[:-2], left.shape[-2], right.shape[-1]))
    _put_summed(a, g @ right.mT, shape_of(left))
    _put_summed(b, left.mT @ g, shape_of(right))
    return result


# Indirect loads and stores. Each gradient is as accurate as eager's, and repeats bit for bit wherever eager's does.


def _has_axes(a: TensorProxy, *args: object, **kwargs: object) -> bool:
    return a.ndim > 0


def _put_taken(a: TensorProxy, result: TensorProxy, index: TensorProxy, dim: int, *, ordered: bool) -> TensorProxy:
    trace = InTrace()
    x, g, positions = trace.traced((a, prims.get_grad(result), index))
    trace.put_gradients([(x, gradient_of_take(g, x.shape, dim % x.ndim, positions, ordered=ordered))])
    return result


@_corrects(prims.take, applies=_has_axes)
def _take(take: Symbol, a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    """For indexing that no composite takes, as by lists."""
    return _put_taken(a, take(a, index, dim), index, dim, ordered=True)


@_corrects(ltorch.index_select, applies=_has_axes)
def _index_select(select: Symbol, a: TensorProxy, /, dim: int, index: TensorProxy) -> TensorProxy:
    return _put_taken(a, select(a, dim, index), index, dim, ordered=False)


@_corrects(prims.gather, prims.take_along_axis, applies=_has_axes)
def _gather(gather: Symbol, a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    result, trace = gather(a, index, dim), InTrace()
    x, g, positions = trace.traced((a, prims.get_grad(result), index))
    axis, shape = dim % x.ndim, x.shape
    if gather is prims.take_along_axis:  # It counts negative positions from the end, and broadcasts its operand.
        positions = wrapped(positions, shape[axis])
        shape = (*positions.shape[:axis], shape[axis], *positions.shape[axis + 1 :])
    trace.put_gradients([(x, gradient_of_gather(g, shape, axis, positions))])
    return result
