"""The casts of eager's autocast. Thunder has them only for matmul, linear, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_flatten, tree_map

from ....ir.graph import NARROW_FLOATS
from ..proxies import dtype_of, tensors

Function = Callable[..., Any]


def _named(owners: tuple[object, ...], names: str) -> frozenset[Function]:
    return frozenset(getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name))


_TORCH = (torch, torch.Tensor)
# Autocast converts the operands of these to its own dtype, and those of the wide ones to float32.
_NARROW = _named(_TORCH, "addbmm addmm addmv baddbmm bmm conv_transpose1d conv_transpose2d conv_transpose3d prelu")
_WIDE = _named((F,), "binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss mse_loss nll_loss")
_WIDE |= {F.smooth_l1_loss}
_NARROW_ON_CUDA = _named(_TORCH, "einsum mv")
_WIDE_ON_CUDA = (
    _named(_TORCH, "acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh square tan")
    | _named(_TORCH, "cdist cumprod cumsum dist log_softmax logsumexp norm prod softmax sum")
    | _named((F,), "cosine_similarity group_norm interpolate layer_norm log_softmax normalize softmax softmin softplus")
    | _named((torch.linalg,), "norm vector_norm")
)
CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)  # Thunder converts for these only inside its own symbols.
NARROWING = _NARROW | _NARROW_ON_CUDA
# By device type, those whose operands are all float32 if one is.
_PROMOTED = {"cuda": _named(_TORCH, "index_put scatter_add"), "cpu": _named(_TORCH, "index_copy")}
AUTOCAST = NARROWING | _WIDE | _WIDE_ON_CUDA | _PROMOTED["cuda"] | _PROMOTED["cpu"]


def _narrow_dtype(operands: Any) -> torch.dtype | None:
    """The dtype of autocast on the operands' device, or None if it is off there."""
    stack = get_compile_data().autocast_stack
    found = () if stack.is_empty() else tensors(tree_flatten(operands)[0])
    dtype = stack.get_dtype_for_device_if_enabled(_device_type(found)) if found else None
    return None if dtype is None else ltorch.to_torch_dtype(dtype)


def _device_type(operands: Any) -> str:
    return "cuda" if any(x.device.type == "cuda" for x in tensors(tree_flatten(operands)[0])) else "cpu"


def _converted(operands: Any, dtype: torch.dtype) -> Any:
    def convert(x: object) -> object:
        is_eligible = isinstance(x, TensorProxy) and dtype_of(x) in (torch.float32, *NARROW_FLOATS)
        return ltorch.to(x, dtype) if is_eligible and dtype_of(x) != dtype else x

    return tree_map(convert, operands)


def narrowed(*operands: Any) -> tuple[Any, ...]:
    dtype = _narrow_dtype(operands)
    return operands if dtype is None else _converted(operands, dtype)


def autocast(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments that `function` would get in eager."""
    call = args, kwargs
    dtype = _narrow_dtype(call) if function in AUTOCAST and kwargs.get("dtype") is None else None
    if dtype is None:
        return call
    if function in _PROMOTED[device := _device_type(call)]:
        has_wide = any(dtype_of(x) == torch.float32 for x in tensors(tree_flatten(call)[0]))
        return _converted(call, torch.float32) if has_wide else call
    is_average = function is F.interpolate and kwargs.get("mode", args[3] if len(args) > 3 else None) == "area"
    if is_average or function not in _NARROW | _WIDE | (_NARROW_ON_CUDA | _WIDE_ON_CUDA if device == "cuda" else set()):
        return call
    return _converted(call, dtype if function in NARROWING else torch.float32)
