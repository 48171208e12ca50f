"""Thunder's proxies in torch's terms, and as the values of a program."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.devices import DeviceType, to_device, to_torch_device
from thunder.core.proxies import IntegerProxy, Proxy, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol

from ... import debug_options
from ...ir.graph import FLOAT8S, NARROW_FLOATS, Shape
from ...program.statements import UNKNOWN_SIZE, Value
from ..tensor_support import device_refusal, dtype_refusal
from .internals import recorded_shape

SYMBOLIC_REFUSAL = 'symbolic shapes (cache="symbolic values") are not supported'


def tensors(values: Iterable[object]) -> list[TensorProxy]:
    return [value for value in values if isinstance(value, TensorProxy)]


def shape_of(tensor: TensorProxy) -> Shape:
    return recorded_shape(tensor)


def dtype_of(tensor: TensorProxy) -> torch.dtype:
    return dtypes.to_torch_dtype(tensor.dtype)


def device_of(tensor: TensorProxy) -> torch.device:
    return to_torch_device(tensor.device)


def is_static(tensor: TensorProxy) -> bool:
    return all(isinstance(size, int) for size in shape_of(tensor))


def is_inexact(tensor: TensorProxy) -> bool:
    """Whether it is floating-point or complex, and so can have a gradient."""
    return dtype_of(tensor).is_floating_point or dtype_of(tensor).is_complex


def note_sparse(tensor: TensorProxy) -> TensorProxy:
    """A proxy has no layout. This mark lasts only while the user's code is traced."""
    vars(tensor)["is_not_strided"] = True
    return tensor


def is_sparse(tensor: TensorProxy) -> bool:
    return "is_not_strided" in vars(tensor)


def numel(tensor: TensorProxy) -> int:
    return math.prod(size for size in shape_of(tensor) if isinstance(size, int))


def has_float8(values: Iterable[object]) -> bool:
    return any(dtype_of(tensor) in FLOAT8S for tensor in tensors(values))


def is_cpu_scalar(tensor: TensorProxy) -> bool:
    return tensor.ndim == 0 and tensor.device.devicetype is DeviceType.CPU


def type_refusal(tensor: TensorProxy, *, symbolic: bool = False) -> str | None:
    if type(tensor) is not TensorProxy:
        return f"{type(tensor).__name__.removesuffix('Proxy')} is not supported"
    if not symbolic and not is_static(tensor):
        return SYMBOLIC_REFUSAL
    return dtype_refusal(dtype_of(tensor))


def tensor_refusal(values: Iterable[TensorProxy], *, symbolic: bool = False) -> str | None:
    """Why our kernels cannot read and write one of these tensors, or None if they can."""
    for tensor in values:
        if reason := type_refusal(tensor, symbolic=symbolic):
            return reason
        if reason := device_refusal(device_of(tensor), has_emulator="emulator" in debug_options.current().enable):
            return reason
    return None


def are_fusible(values: Iterable[TensorProxy], *, symbolic: bool = False) -> bool:
    return tensor_refusal(values, symbolic=symbolic) is None


def new_value(proxy: Proxy) -> Value:
    if not isinstance(proxy, TensorProxy):
        return Value(fusible=False)
    shape = tuple(size if isinstance(size, int) else UNKNOWN_SIZE for size in shape_of(proxy))
    return Value(shape, dtype_of(proxy), device_of(proxy), bool(proxy.requires_grad), are_fusible([proxy]))


def new_proxy(value: Value) -> Proxy:
    """It needs a trace context. The only objects other than tensors that the passes make are integers."""
    if not value.is_tensor:
        return IntegerProxy(value=None)
    return TensorProxy(shape=value.shape, dtype=dtypes.to_dtype(value.dtype), device=to_device(value.device))


def new_results(bsym: BoundSymbol) -> list[Proxy]:
    """Its results that are not also its operands."""
    given = {operand.name for operand in bsym.flat_proxy_args}
    return [result for result in bsym.flat_proxy_outs if result.name not in given]


def renamed(bsym: BoundSymbol, names: Mapping[str, Proxy], *, results_too: bool = False) -> BoundSymbol:
    proxies = (*bsym.flat_proxy_args, *bsym.flat_proxy_outs) if results_too else bsym.flat_proxy_args
    swaps = {variableify(old): names[old.name] for old in proxies if old.name in names}
    swaps = {old: new for old, new in swaps.items() if new.name != old.proxy.name}
    return bsym.from_bsym_swap_proxies(swaps, skip_output=not results_too)


def cast(x: TensorProxy, dtype: Any) -> TensorProxy:
    dtype = dtypes.to_strong_dtype(dtypes.to_dtype(dtype))
    return x if x.dtype == dtype else prims.convert_element_type(x, dtype)


def widened(x: TensorProxy) -> TensorProxy:
    return cast(x, dtypes.float32) if dtype_of(x) in NARROW_FLOATS else x
