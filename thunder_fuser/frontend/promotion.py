"""Eager's type promotion and broadcasting, for the traces that we may fuse.

Thunder's own differ: `mask * 300` is int8, and a float tensor that came from integers stays as weak as a number.
Torch's executor hides that, since it runs each op whole. A kernel would compute what the trace says.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import torch
from thunder import clang
from thunder.core import dtypes, utils
from thunder.core.proxies import TensorProxy, pytype

from .. import debug_options
from ..ir.graph import DTYPES
from .executor_list import is_listed
from .proxies import device_of

_KINDS = utils.ELEMENTWISE_TYPE_PROMOTION_KIND


def install() -> None:
    utils.elementwise_type_promotion = _as_in_eager(utils.elementwise_type_promotion)
    clang.maybe_broadcast = _as_on_cuda(clang.maybe_broadcast)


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
        tensors = [arg for arg in args if isinstance(arg, TensorProxy)]
        if not tensors or not is_listed():
            return thunders
        are_alike = len({tensor.dtype for tensor in tensors}) == 1 and dtypes.is_float_dtype(tensors[0].dtype)
        if are_alike or any(dtypes.to_torch_dtype(tensor.dtype) not in DTYPES for tensor in tensors):
            return thunders
        dtype = _result_type(args)
        if type_promotion_kind is _KINDS.INT_TO_FLOAT and not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.get_default_dtype()
        fitting = next((tensor for tensor in tensors if dtypes.to_torch_dtype(tensor.dtype) == dtype), None)
        stand_in = TensorProxy(like=tensors[0], dtype=dtypes.to_dtype(dtype)) if fitting is None else fitting
        return promote(stand_in, type_promotion_kind=type_promotion_kind)

    return elementwise_type_promotion


def _result_type(args: tuple[Any, ...]) -> torch.dtype:
    """Tensors with axes outrank those of rank 0, and those outrank numbers, unless they are of a lower category."""

    def stand_in(dtype: torch.dtype, rank: int) -> torch.Tensor:
        return torch.empty((1,) * rank, dtype=dtype, device="meta")

    tensors = [arg for arg in args if isinstance(arg, TensorProxy)]
    operands: list[Any] = []
    for rank in (1, 0):
        if found := [dtypes.to_torch_dtype(t.dtype) for t in tensors if min(t.ndim, 1) == rank]:
            operands.append(stand_in(reduce(torch.promote_types, found), rank))
    operands += [pytype(arg)(0) for arg in args if not isinstance(arg, TensorProxy)]
    result = operands[0]
    for operand in operands[1:]:
        result = stand_in(torch.result_type(result, operand), result.ndim)
    return result.dtype
