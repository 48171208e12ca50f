"""Torch functions that Thunder leaves to torch whole or decomposes wrongly, written with ones that it gets right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import dtypes, prims, utils
from thunder.core.proxies import ProxyTag, TensorProxy, pytype

from ..internals import TRACED_AS
from ..proxies import cast, dtype_of, tensors, widened
from .interpolation import interpolate
from .result_layouts import with_layouts

Trace = Callable[..., Any]


def _diff(
    a: TensorProxy, /, n: int = 1, dim: int = -1, prepend: TensorProxy | None = None, append: TensorProxy | None = None
) -> TensorProxy:
    if n < 0:
        raise ValueError(f"the order of diff must not be negative, but is {n}")
    if a.ndim == 0:
        raise ValueError("diff takes a tensor of at least one dimension")
    if n == 0:
        return ltorch.clone(a)
    pieces = tensors((prepend, a, append))
    a = ltorch.cat(pieces, dim) if len(pieces) > 1 else a
    for _ in range(min(n, a.shape[dim])):
        size, axis = a.shape[dim], dim % a.ndim
        later, earlier = clang.slice_in_dim(a, 1, size, dim=axis), clang.slice_in_dim(a, 0, size - 1, dim=axis)
        a = later != earlier if dtype_of(a) == torch.bool else later - earlier
    return a


def _converted(value: Any, dtype: dtypes.dtype) -> Any:
    """A number or a tensor, as eager converts the value that it fills with."""
    return clang.maybe_convert_to_dtype(value, dtypes.to_strong_dtype(dtype))


def _masked_fill(a: TensorProxy, /, mask: TensorProxy, value: Any) -> TensorProxy:
    if dtype_of(a).is_floating_point:
        return ltorch.masked_fill(a, mask, value)
    return ltorch.where(mask, _converted(value, a.dtype), a)


def _where(condition: TensorProxy, input: Any, other: Any) -> TensorProxy:
    """Between numbers, Thunder takes float32 for the default dtype."""
    types = {pytype(value) for value in (input, other) if not isinstance(value, TensorProxy)}
    if tensors((input, other)) or float not in types or complex in types:
        return ltorch.where(condition, input, other)
    if torch.get_default_dtype() == torch.float64:
        input = ltorch.full((), input, device=condition.device, dtype=torch.float64)
    return cast(ltorch.where(condition, input, other), torch.get_default_dtype())


def _threshold(input: TensorProxy, threshold: Any, value: Any, inplace: bool = False) -> TensorProxy:
    if not dtype_of(input).is_floating_point:
        threshold, value = (_converted(number, input.dtype) for number in (threshold, value))
    return ltorch.threshold(input, threshold, value, inplace)


def _bernoulli(input: TensorProxy, p: float | None = None, *, generator: None = None) -> TensorProxy:
    if p is None:
        return ltorch.bernoulli(input, generator=generator)
    if not 0 <= p <= 1:
        raise ValueError(f"bernoulli takes a probability between 0 and 1, not {p}")
    chances = ltorch.full(input.shape, float(p), device=input.device, dtype=torch.float32)
    return cast(ltorch.bernoulli(chances, generator=generator), input.dtype)


def _new_full(a: TensorProxy, /, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> TensorProxy:
    dtype = dtypes.to_dtype(torch.float64 if dtype is float else dtype or a.dtype)
    value = _converted(fill_value, dtype)
    return ltorch.full(tuple(size), value, dtype=dtype, device=a.device if device is None else device)


def _new_filled(fill_value: bool) -> Trace:
    def new(a: TensorProxy, /, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> TensorProxy:
        size = utils.extract_shape_from_varargs(sizes) if size is None else size
        return _new_full(a, size, fill_value, dtype=dtype, device=device)

    return new


def _itself(a: TensorProxy) -> TensorProxy:
    """Eager returns the operand, with its gradient even under `no_grad`. thunderfx needs a name for each result."""
    result = prims.shallow_copy(a)
    result.tags.intersection_update(a.tags)
    return result


def _cast_to(dtype: torch.dtype) -> Trace:
    return lambda a, /: _itself(a) if dtype_of(a) == dtype else ltorch.to(a, dtype)


def _detach(a: TensorProxy, /) -> TensorProxy:
    """The tag keeps Thunder from differentiating all that came before, only to multiply it by zero."""
    result = ltorch.detach(a)
    result.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return result


def _narrow(a: TensorProxy, /, dim: int, start: int, length: int) -> TensorProxy:
    if isinstance(start, TensorProxy):
        raise NotImplementedError("narrow cannot be traced with a tensor as its start")
    axis = range(a.ndim)[dim]
    first = start + a.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= a.shape[axis]:
        raise ValueError(f"narrow: {length} elements from {start} do not fit in an axis of {a.shape[axis]}")
    return clang.slice_in_dim(a, first, first + length, dim=axis)


def _tile(a: TensorProxy, /, *counts: Any, dims: Sequence[int] = ()) -> TensorProxy:
    counts = tuple(utils.extract_shape_from_varargs(counts or (dims,)))
    return ltorch.repeat(a, (1,) * (a.ndim - len(counts)) + counts)


def _min(a: TensorProxy, /, dim: int | TensorProxy | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, TensorProxy):
        return ltorch.minimum(a, dim)
    if dim is None:
        return ltorch.amin(a, tuple(range(a.ndim)))
    return TRACED_AS[torch.min](a, dim, keepdim)


def _spread(symbol: Trace) -> Trace:
    """For `var` and its like. A bool in the place of the axes is `unbiased`, which Thunder would take for an axis."""

    def trace(
        a: TensorProxy, /, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return symbol(a, dim, keepdim=keepdim, correction=int(unbiased) if correction is None else correction)

    return trace


def _normalize(input: TensorProxy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> TensorProxy:
    """Thunder's gradient of a row of zeros is NaN."""
    if p not in (1, 2):
        return ltorch.normalize(input, p, dim, eps)
    x = widened(input)
    norm = TRACED_AS[torch.linalg.vector_norm](x, p, dim, True)
    return cast(x / ltorch.clamp(norm, eps), input.dtype)


def _max_pool1d(
    input: TensorProxy,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> TensorProxy:
    """Thunder differentiates it as a convolution, which turns padding and infinities into NaN."""
    if ceil_mode or return_indices:
        raise NotImplementedError("Thunder has no max_pool1d with ceil_mode or return_indices")
    given = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    sizes = [(across, *utils.sequencify(along)) for across, along in given]
    return ltorch.squeeze(ltorch.max_pool2d(ltorch.unsqueeze(input, -2), *sizes), -2)


def _channel_dropout(rank: int) -> Trace:
    """Thunder would run torch's op again in the backward, and so draw another mask."""

    def trace(input: TensorProxy, p: float = 0.5, training: bool = True, inplace: bool = False) -> TensorProxy:
        if not training or p == 0:
            return _itself(input)
        kept = 1 if input.ndim != rank + 2 and rank != 2 else 2  # Without a batch; `dropout2d` has no such form.
        shape = (*input.shape[:kept], *(1,) * (input.ndim - kept))
        factors = ltorch.dropout(ltorch.ones(shape, device=input.device, dtype=input.dtype), p)
        return ltorch.mul_(input, factors) if inplace else input * factors

    return trace


def _gumbel_softmax(
    logits: TensorProxy, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> TensorProxy:
    """As for `_channel_dropout`, the backward must see the same noise."""
    x = widened(logits)
    uniform = ltorch.clamp(ltorch.rand(x.shape, device=x.device, dtype=x.dtype), 2.0**-25, 1 - 2.0**-24)
    soft = ltorch.softmax((x - ltorch.log(-ltorch.log(uniform))) / tau, dim)
    if hard:
        axis = dim % soft.ndim
        positions = prims.broadcast_in_dim(ltorch.arange(soft.shape[axis], device=soft.device), soft.shape, (axis,))
        soft = cast(positions == ltorch.argmax(soft, axis, True), soft.dtype) + (soft - _detach(soft))
    return cast(soft, logits.dtype)


def _softmax(function: Callable[..., Any]) -> Trace:
    """The decomposition takes a maximum, which an empty tensor lacks."""

    def trace(a: TensorProxy, /, dim: int, *, dtype: Any = None) -> TensorProxy:
        if 0 in a.shape:
            return ltorch.clone(cast(a, dtypes.to_dtype(dtype or a.dtype)))
        return TRACED_AS[function](a, dim, dtype=dtype)

    return trace


def _logsumexp(a: TensorProxy, /, dim: int | Sequence[int], keepdim: bool = False) -> TensorProxy:
    return ltorch.log(ltorch.sum(a, dim, keepdim)) if 0 in a.shape else ltorch.logsumexp(a, dim, keepdim)


_CASTS = {"bfloat16": torch.bfloat16, "half": torch.float16, "double": torch.float64, "bool": torch.bool}
_CASTS |= {"int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8}
_UNARY_SYNONYMS = {"absolute": "abs", "negative": "neg", "fix": "trunc"}
_UNARY_SYNONYMS |= {f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_BINARY_SYNONYMS = {"multiply": "mul", "divide": "true_divide", "subtract": "sub", "arctan2": "atan2"}
_BINARY_SYNONYMS |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"}


def _unary(name: str) -> Trace:
    return lambda a, /: getattr(ltorch, name)(a)


def _binary(name: str) -> Trace:
    return lambda a, /, other: getattr(ltorch, name)(a, other)


# Of `torch` and of `torch.Tensor`. A call that does not fit the signature here stays with Thunder.
_FUNCTIONS: dict[str, Trace] = {
    "diff": _diff,
    "new_full": _new_full,
    "new_ones": _new_filled(True),
    "new_zeros": _new_filled(False),
    "masked_fill": _masked_fill,
    "threshold": _threshold,
    "bernoulli": _bernoulli,
    "exponential_": lambda a, /, lambd=1, *, generator=None: ltorch.exponential_(a, lambd, generator=generator),
    "var": _spread(ltorch.var),
    "std": _spread(ltorch.std),
    "var_mean": _spread(ltorch.var_mean),
    "softmax": _softmax(torch.softmax),
    "log_softmax": _softmax(torch.log_softmax),
    "logsumexp": _logsumexp,
    "detach": _detach,
    "narrow": _narrow,
    "tile": _tile,
    "min": _min,
    "clip": lambda a, /, min=None, max=None: ltorch.clamp(a, min, max),
    "clamp_min": lambda a, /, min: ltorch.clamp(a, min, None),
    "clamp_max": lambda a, /, max: ltorch.clamp(a, None, max),
    "swapaxes": lambda a, /, axis0, axis1: ltorch.transpose(a, axis0, axis1),
    "swapdims": lambda a, /, dim0, dim1: ltorch.transpose(a, dim0, dim1),
    "moveaxis": lambda a, /, source, destination: ltorch.movedim(a, source, destination),
    "reshape_as": lambda a, /, other: ltorch.reshape(a, other.shape),
    **{synonym: _unary(name) for synonym, name in _UNARY_SYNONYMS.items()},
    **{synonym: _binary(name) for synonym, name in _BINARY_SYNONYMS.items()},
}

_REWRITES: dict[Callable[..., Any], Trace] = {
    **{
        getattr(owner, name): trace
        for name, trace in _FUNCTIONS.items()
        for owner in (torch, torch.Tensor)
        if hasattr(owner, name)
    },
    **{getattr(torch.Tensor, name): _cast_to(dtype) for name, dtype in _CASTS.items()},
    **{getattr(torch.special, name): _unary(name) for name in ("erf", "erfc", "erfinv", "exp2", "expm1", "log1p")},
    torch.where: _where,
    F.threshold: _threshold,
    F.softmax: _softmax(F.softmax),
    F.log_softmax: _softmax(F.log_softmax),
    F.dropout1d: _channel_dropout(1),
    F.dropout2d: _channel_dropout(2),
    F.dropout3d: _channel_dropout(3),
    F.max_pool1d: _max_pool1d,
    F.normalize: _normalize,
    F.gumbel_softmax: _gumbel_softmax,
    F.interpolate: interpolate,
    # Thunder's symbol has the id of `F.unfold`, and so gets that function's gradient.
    torch.Tensor.unfold: lambda a, /, dimension, size, step: prims.unfold(a, dimension, size, step),
}
REWRITES = with_layouts(_REWRITES)
