"""Eager's type promotion and broadcasting, for the traces that we may fuse.

Thunder's own differ: `mask * 300` is int8, and a float tensor that came from integers stays as weak as a number.
Torch's executor hides that, since it runs each op whole. A kernel would compute what the trace says.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, utils
from thunder.core.proxies import TensorProxy, pytype

from .. import debug_options
from ..ir.graph import DTYPES
from .executor_list import is_listed
from .proxies import device_of, is_static, shape_of, tensors

_KINDS = utils.ELEMENTWISE_TYPE_PROMOTION_KIND


def install() -> None:
    utils.elementwise_type_promotion = _as_in_eager(utils.elementwise_type_promotion)
    clang.maybe_broadcast = _as_on_cuda(clang.maybe_broadcast)
    ltorch._copy_ = _with_expanded_source(ltorch._copy_)
    clang.floor_divide = _rounded_once(clang.floor_divide, _KINDS.DEFAULT)
    clang.copysign = _rounded_once(_with_signed_zero(clang.copysign), _KINDS.INT_TO_FLOAT)


def _with_expanded_source(copy: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder's `copy_` broadcasts only a source of rank 0, and gives that a gradient of the target's shape."""

    @wraps(copy)
    def expanding(target: TensorProxy, source: Any) -> Any:
        is_beside = isinstance(source, TensorProxy) and source.device == target.device and is_listed()
        if is_beside and source.ndim <= target.ndim and is_static(source) and is_static(target):
            source = source if shape_of(source) == shape_of(target) else clang.expand(source, shape_of(target))
        return copy(target, source)

    return expanding


def _rounded_once(function: Callable[..., Any], kind: Any) -> Callable[..., Any]:
    """For a binary composite whose result has the dtype of its first operand, or of a step on the way."""

    @wraps(function)
    def promoted(a: Any, b: Any) -> Any:
        if not (is_listed() and tensors((a, b))):
            return function(a, b)
        computed, result = utils.elementwise_type_promotion(a, b, type_promotion_kind=kind)
        if not dtypes.is_float_dtype(result):
            return function(a, b)
        a, b = (clang.maybe_convert_to_dtype(x, computed) for x in (a, b))
        return clang.maybe_convert_to_dtype(function(a, b), result)

    return promoted


def _with_signed_zero(copysign: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder's sign bit of a Python number is `number < 0`."""

    @wraps(copysign)
    def signed(a: Any, b: Any) -> Any:
        return copysign(a, math.copysign(1.0, b) if type(b) is float and is_listed() else b)

    return signed


def _as_on_cuda(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder never broadcasts a CPU tensor of rank 0, and so gives its gradient a shape that it does not have."""

    @wraps(broadcast)
    def maybe_broadcast(*args: Any, **options: Any) -> Any:
        is_emulated = is_listed() and "emulator" in debug_options.current().enable
        if is_emulated and all(device_of(arg).type == "cpu" for arg in args if isinstance(arg, TensorProxy)):
            options["treat_cpu_scalar_tensors_as_numbers"] = False
        return broadcast(*args, **options)

    return maybe_broadcast


def _as_in_eager(promote: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(promote)
    def elementwise_type_promotion(*args: Any, type_promotion_kind: Any) -> Any:
        thunders = promote(*args, type_promotion_kind=type_promotion_kind)
        given = tensors(args)
        if not given or not is_listed():
            return thunders
        are_alike = len({tensor.dtype for tensor in given}) == 1 and dtypes.is_float_dtype(given[0].dtype)
        if are_alike or any(dtypes.to_torch_dtype(tensor.dtype) not in DTYPES for tensor in given):
            return thunders
        dtype = _result_type(args)
        if type_promotion_kind is _KINDS.INT_TO_FLOAT and not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.get_default_dtype()
        fitting = next((tensor for tensor in given if dtypes.to_torch_dtype(tensor.dtype) == dtype), None)
        stand_in = TensorProxy(like=given[0], dtype=dtypes.to_dtype(dtype)) if fitting is None else fitting
        return promote(stand_in, type_promotion_kind=type_promotion_kind)

    return elementwise_type_promotion


def _result_type(args: tuple[Any, ...]) -> torch.dtype:
    """Tensors with axes outrank those of rank 0, and those outrank numbers, unless they are of a lower category."""

    def stand_in(dtype: torch.dtype, rank: int) -> torch.Tensor:
        return torch.empty((1,) * rank, dtype=dtype, device="meta")

    given = tensors(args)
    operands: list[Any] = []
    for rank in (1, 0):
        if found := [dtypes.to_torch_dtype(t.dtype) for t in given if min(t.ndim, 1) == rank]:
            operands.append(stand_in(reduce(torch.promote_types, found), rank))
    operands += [pytype(arg)(0) for arg in args if not isinstance(arg, TensorProxy)]
    result = operands[0]
    for operand in operands[1:]:
        result = stand_in(torch.result_type(result, operand), result.ndim)
    return result.dtype
