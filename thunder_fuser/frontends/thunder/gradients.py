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
from ...composites.sliding import unfolding_undone
from .bindings import BOUND_COMPOSITES, PRIM_GRADIENTS, InTrace, composite_for, differentiate_composite, takes
from .execution import attention
from .internals import TRACED_AS, as_grad_transform
from .layouts import changes_format, empty_like, lay_out
from .operators import operator
from .proxies import are_fusible, device_of, dtype_of, numel, shape_of, tensors, widened
from .tracing import interpolation
from .tracing.keys import is_view_by_scalar_tensors

GradTransform = Callable[..., Any]  # It takes a symbol's arguments, and calls `get_grad` and `put_grad`.

addmm = TRACED_AS[torch.addmm]

_CORRECTIONS: dict[object, tuple[GradTransform, Callable[..., bool]]] = {}  # By id, with a test of the arguments.
# These take any tensor that torch does, also one of a symbolic shape.
_OF_OWN_SYMBOLS: dict[object, GradTransform] = {
    attention.attention.id: attention.differentiate,
    interpolation.whole.id: interpolation.differentiate,
}


def has_gradient(bsym: BoundSymbol) -> bool:
    if bsym.sym.id in _OF_OWN_SYMBOLS or attention.is_replaceable_sdpa(bsym) or composite_for(bsym):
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
        return as_grad_transform(partial(_differentiate_composite_or_correct, symbol))
    if symbol.id == ltorch.scaled_dot_product_attention.id:
        return as_grad_transform(attention.differentiate_sdpa)
    correction, _ = _CORRECTIONS.get(symbol.id, (None, None))
    transform = PRIM_GRADIENTS.get(symbol) or _OF_OWN_SYMBOLS.get(symbol.id) or correction
    return transform and as_grad_transform(langctx(Languages.TORCH)(transform))


def _differentiate_composite_or_correct(symbol: Symbol, /, *args: Any, **kwargs: Any) -> Any:
    """A symbol may have a composite for some arguments and a correction for others, as `getitem` has."""
    if symbol.id in _CORRECTIONS and not takes(BOUND_COMPOSITES[symbol.id], args, kwargs):
        correction, applies = _CORRECTIONS[symbol.id]
        if applies(*args, **kwargs):
            return correction(*args, **kwargs)
    return differentiate_composite(BOUND_COMPOSITES[symbol.id], *args, **kwargs)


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
def _view(view: Symbol, a: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    """For a view that keeps each element once, in order. Thunder would sum or pad the gradient, and so copy it."""
    result = view(a, *args, **kwargs)
    prims.put_grad(a, prims.reshape(prims.get_grad(result), shape_of(a)))
    return result


@_corrects(prims.unfold, applies=lambda a, dim, size, step: a.ndim > 0 and numel(a) > 0 and size > 0)
def _unfold(unfold: Symbol, a: TensorProxy, dim: int, size: int, step: int) -> TensorProxy:
    result, axis, trace = unfold(a, dim, size, step), dim % a.ndim, InTrace()
    g = trace.traced(prims.get_grad(result))
    trace.put_gradients([(trace.traced(a), unfolding_undone(g, axis, shape_of(a)[axis], step))])
    return result


def _diagonal_gradient(g: torch.Tensor, shape: Sequence[int], offset: int, axes: Sequence[int]) -> tuple[torch.Tensor]:
    return (torch.ops.aten.diagonal_backward.default(g, shape, offset, *axes),)


@_corrects(ltorch.diagonal)
def _diagonal(diagonal: Symbol, a: TensorProxy, /, offset: int = 0, dim1: int = 0, dim2: int = 1) -> TensorProxy:
    """The op stays whole, since its decomposition is a copy, which a write to either tensor would miss."""
    result, shape, trace = diagonal(a, offset, dim1, dim2), shape_of(a), InTrace()
    g = trace.traced(prims.get_grad(result))
    padded = g.call(_diagonal_gradient, result_shape=shape, shape=shape, offset=offset, axes=(dim1, dim2))
    prims.put_grad(a, trace.proxy(padded))
    return result


def _selection_gradient(g: torch.Tensor, shape: Sequence[int], key: Any) -> torch.Tensor:
    gradient = g.new_zeros(shape)
    gradient[key] = g
    return gradient


selection_gradient = operator(
    "selection_gradient", lambda g, shape, key: TensorProxy(like=g, shape=shape), _selection_gradient
)


@_corrects(ltorch.getitem, applies=lambda a, key: is_view_by_scalar_tensors(key))
def _select(getitem: Symbol, a: TensorProxy, key: Any) -> TensorProxy:
    """It stays whole for the same reason as `diagonal`."""
    result = getitem(a, key)
    prims.put_grad(a, selection_gradient(prims.get_grad(result), shape_of(a), key))
    return result


# Products.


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
    for which, operand in enumerate((a, weight)):
        prims.put_grad(operand, convolution_gradient(g, a, weight, options, which))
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


def _has_positions(a: TensorProxy, indices: Sequence[TensorProxy], *rest: Any, **options: Any) -> bool:
    return all(dtype_of(index) in (torch.int32, torch.int64) for index in indices)


@_corrects(ltorch.index_put, applies=_has_positions)
def _index_put(
    put: Symbol, a: TensorProxy, indices: Sequence[TensorProxy], values: TensorProxy, accumulate: bool = False
) -> TensorProxy:
    """For the calls that no composite takes. Thunder hands the gradient of the values to the indices."""
    result = put(a, indices, values, accumulate)
    g = prims.get_grad(result)
    prims.put_grad(a, g if accumulate else put(g, indices, ltorch.zeros_like(values), False))
    _put_summed(values, ltorch.getitem(g, tuple(indices)))
    return result


def _pads_from_the_end(index: TensorProxy, weight: TensorProxy, padding_idx: Any = None, *rest: Any, **_: Any) -> bool:
    return padding_idx is not None and padding_idx < 0


@_corrects(ltorch.embedding, applies=_pads_from_the_end)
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
    """For the calls that no composite takes. Thunder takes a negative `padding_idx` for none."""
    rows = weight.shape[0]
    result = embedding(index, weight, padding_idx + rows, max_norm, norm_type, scale_grad_by_freq, sparse)
    g = prims.get_grad(result)
    prims.put_grad(weight, ltorch.embedding_backward(g, index, rows, padding_idx + rows, scale_grad_by_freq, sparse))
    return result
