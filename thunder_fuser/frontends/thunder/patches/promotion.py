"""Eager's type promotion and broadcasting.

Thunder's own differ: `mask * 300` is int8, and a float tensor that came from integers stays as weak as a number.
Torch's executor hides that, since it runs each op whole. A kernel would compute what the trace says.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder import clang
from thunder.core import dtypes, utils
from thunder.core.proxies import TensorProxy, pytype

from .... import debug_options
from ....composites.values import promoted
from ....ir.graph import DTYPES
from ..proxies import device_of, dtype_of, has_float8, is_static, shape_of, tensors
from .registry import Hook, Patch

_KINDS = utils.ELEMENTWISE_TYPE_PROMOTION_KIND


def _copy_expanded(copy: Callable[..., Any], target: TensorProxy, source: Any) -> Any:
    is_beside = isinstance(source, TensorProxy) and source.device == target.device
    if is_beside and source.ndim <= target.ndim and is_static(source) and is_static(target):
        source = source if shape_of(source) == shape_of(target) else clang.expand(source, shape_of(target))
    return copy(target, source)


def _round_once(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if not tensors((a, b)):
        return function(a, b)
    computed, result = utils.elementwise_type_promotion(a, b, type_promotion_kind=_KINDS.DEFAULT)
    if not dtypes.is_float_dtype(result):
        return function(a, b)
    a, b = (clang.maybe_convert_to_dtype(x, computed) for x in (a, b))
    return clang.maybe_convert_to_dtype(function(a, b), result)


def _broadcast_as_on_cuda(broadcast: Callable[..., Any], *args: Any, **options: Any) -> Any:
    is_emulated = "emulator" in debug_options.current().enable
    if is_emulated and all(device_of(arg).type == "cpu" for arg in tensors(args)):
        options["treat_cpu_scalar_tensors_as_numbers"] = False
    return broadcast(*args, **options)


def _promote_as_in_eager(promote: Callable[..., Any], *args: Any, type_promotion_kind: Any) -> Any:
    given = tensors(args)
    if type_promotion_kind is _KINDS.PRESERVE and has_float8(given) and len(set(map(dtype_of, given))) == 1:
        return given[0].dtype, given[0].dtype  # Thunder's table lacks float8, even for `cat`.
    thunders = promote(*args, type_promotion_kind=type_promotion_kind)
    if not given:
        return thunders
    are_alike = len({tensor.dtype for tensor in given}) == 1 and dtypes.is_float_dtype(given[0].dtype)
    if are_alike or any(dtypes.to_torch_dtype(tensor.dtype) not in DTYPES for tensor in given):
        return thunders
    numbers = (pytype(arg)(0) for arg in args if not isinstance(arg, TensorProxy))
    dtype = promoted([(dtype_of(tensor), tensor.ndim) for tensor in given], numbers)
    if type_promotion_kind is _KINDS.INT_TO_FLOAT and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    fitting = next((tensor for tensor in given if dtypes.to_torch_dtype(tensor.dtype) == dtype), None)
    stand_in = TensorProxy(like=given[0], dtype=dtypes.to_dtype(dtype)) if fitting is None else fitting
    return promote(stand_in, type_promotion_kind=type_promotion_kind)


PATCHES = (
    Patch(
        "type_promotion",
        fault="Type promotion differs from eager's, as in `mask * 300`.",
        remedy="uses eager's rules",
        hooks=(Hook("thunder.core.utils:elementwise_type_promotion", _promote_as_in_eager),),
        relies_on=(
            "core/utils.py:elementwise_type_promotion",
            "clang/__init__.py:_elementwise_binary_wrapper",
            "clang/__init__.py:where",
        ),
    ),
    Patch(
        "rounding_once",
        fault="`//` rounds to 16 bits on the way, or keeps its first operand's dtype.",
        remedy="promotes first, and rounds once",
        hooks=(Hook("thunder.clang:floor_divide", _round_once),),
        relies_on=("clang/__init__.py:floor_divide", "torch/__init__.py:floor_divide"),
    ),
    Patch(
        "copy_broadcast",
        fault="`copy_` broadcasts only a source of rank 0, and gives that a gradient of the target's shape.",
        remedy="broadcasts as eager does",
        hooks=(Hook("thunder.torch:_copy_", _copy_expanded),),
        relies_on=("torch/__init__.py:_copy_", "torch/__init__.py:copy_"),
    ),
    Patch(
        "scalar_broadcast",
        fault="A CPU tensor of rank 0 is never broadcast, so its gradient has the wrong shape.",
        remedy="broadcasts it in the emulator, as on a GPU",
        hooks=(Hook("thunder.clang:maybe_broadcast", _broadcast_as_on_cuda),),
        relies_on=("clang/utils.py:maybe_broadcast_impl",),
    ),
)
