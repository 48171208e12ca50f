"""Torch functions of hot paths that Thunder lacks or misreads, written with symbols that it gets right.

Torch's own definition would be right too, but takes longer to trace, or gives slower kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import dtypes, prims, utils
from thunder.core.proxies import ProxyTag, TensorProxy

from ..layouts import reshape_new
from ..proxies import are_fusible, cast, dtype_of, shape_of, widened
from .composite_calls import traced_composite
from .result_layouts import with_layouts
from .torch_calls import CallSite, itself

Trace = Callable[..., Any]


def _masked_fill(a: TensorProxy, /, mask: TensorProxy, value: Any) -> TensorProxy:
    """Thunder would promote a tensor of integers to the type of the value."""
    if dtype_of(a).is_floating_point:
        return ltorch.masked_fill(a, mask, value)
    return ltorch.where(mask, clang.maybe_convert_to_dtype(value, dtypes.to_strong_dtype(a.dtype)), a)


def _cast_to(dtype: torch.dtype) -> Trace:
    return lambda a, /: itself(a) if dtype_of(a) == dtype else ltorch.to(a, dtype)


def _detach(a: TensorProxy, /) -> TensorProxy:
    """The tag keeps Thunder from differentiating all that came before, only to multiply it by zero."""
    result = ltorch.detach(a)
    result.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return result


def _with_correction(symbol: Trace) -> Trace:
    """For `var` and its like. A bool in the place of the axes is `unbiased`, which Thunder would take for an axis."""

    def trace(
        a: TensorProxy, /, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return symbol(a, dim, keepdim=keepdim, correction=int(unbiased) if correction is None else correction)

    return trace


def _normalize(input: TensorProxy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> TensorProxy:
    """Thunder's gradient of a row of zeros is NaN."""
    x = widened(input)
    if (norm := traced_composite(torch.linalg.vector_norm, (x, p, dim, True), {})) is None:
        return CallSite(F.normalize, (input, p, dim, eps), {}).as_in_torch()
    return cast(x / ltorch.clamp(norm, eps), input.dtype)


def _one_hot(tensor: TensorProxy, num_classes: int = -1) -> TensorProxy:
    """As a scatter, which reports a class that is out of range. Torch's traced definition gives a row of zeros."""
    if num_classes > 0 and dtype_of(tensor) == torch.int64:
        zeros = ltorch.full((*tensor.shape, num_classes), 0, device=tensor.device, dtype=torch.int64)
        if (result := traced_composite(torch.scatter, (zeros, -1, ltorch.unsqueeze(tensor, -1), 1), {})) is not None:
            return result
    return CallSite(F.one_hot, (tensor, num_classes), {}).as_in_torch()


def _new_empty(a: TensorProxy, /, *size: Any, dtype: Any = None, device: Any = None) -> TensorProxy:
    """Stochastic depth draws into one in each block, and thunderfx would cut the graph there."""
    if 0 in utils.extract_shape_from_varargs(size):  # Torch's definition of that is fused.
        return CallSite(torch.Tensor.new_empty, (a, *size), {"dtype": dtype, "device": device}).as_in_torch()
    return ltorch.empty(*size, dtype=dtype or a.dtype, device=a.device if device is None else device)


def _matmul(a: TensorProxy, b: TensorProxy, /) -> TensorProxy:
    """Torch would merge the batch axes itself, by a copy that no kernel could take in and that the backward repeats."""
    batch = shape_of(a)[:-2]
    if len(batch) < 2 or batch != shape_of(b)[:-2] or not are_fusible((a, b)):
        return ltorch.matmul(a, b)
    left, right = (prims.reshape(x, (math.prod(batch), *shape_of(x)[-2:])) for x in (a, b))
    product = ltorch.matmul(left, right)
    return reshape_new(product, (*batch, *shape_of(product)[1:]))


_CASTS = {"bfloat16": torch.bfloat16, "half": torch.float16, "double": torch.float64, "bool": torch.bool}
_CASTS |= {"int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8}

# Of `torch` and of `torch.Tensor`. A call that does not fit the signature here stays with Thunder.
_FUNCTIONS: dict[str, Trace] = {
    "masked_fill": _masked_fill,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "new_empty": _new_empty,
    "var": _with_correction(ltorch.var),
    "std": _with_correction(ltorch.std),
    "var_mean": _with_correction(ltorch.var_mean),
    "detach": _detach,
    "clip": lambda a, /, min=None, max=None: ltorch.clamp(a, min, max),
    "clamp_min": lambda a, /, min: ltorch.clamp(a, min, None),
    "clamp_max": lambda a, /, max: ltorch.clamp(a, None, max),
    "reshape_as": lambda a, /, other: ltorch.reshape(a, other.shape),
}

_REWRITES: dict[Callable[..., Any], Trace] = {
    **{
        getattr(owner, name): trace
        for name, trace in _FUNCTIONS.items()
        for owner in (torch, torch.Tensor)
        if hasattr(owner, name)
    },
    **{getattr(torch.Tensor, name): _cast_to(dtype) for name, dtype in _CASTS.items()},
    F.normalize: _normalize,
    F.one_hot: _one_hot,
    # Thunder's symbol has the id of `F.unfold`, and so gets that function's gradient.
    torch.Tensor.unfold: lambda a, /, dimension, size, step: prims.unfold(a, dimension, size, step),
}
REWRITES = with_layouts(_REWRITES)
