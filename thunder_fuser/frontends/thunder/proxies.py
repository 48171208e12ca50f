"""Thunder's proxies in torch's terms."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from thunder.core import dtypes
from thunder.core.devices import DeviceType, to_torch_device
from thunder.core.proxies import Proxy, TensorProxy

from ...ir.graph import Shape


def tensors(values: Iterable[object]) -> list[TensorProxy]:
    return [value for value in values if isinstance(value, TensorProxy)]


def shape_of(tensor: TensorProxy) -> Shape:
    # Under symbolic values, the `shape` property would add a symbol to the trace.
    return tuple(tensor._shape)


def dtype_of(tensor: TensorProxy) -> torch.dtype:
    return dtypes.to_torch_dtype(tensor.dtype)


def device_of(tensor: TensorProxy) -> torch.device:
    return to_torch_device(tensor.device)


def is_static(tensor: TensorProxy) -> bool:
    return all(isinstance(size, int) for size in shape_of(tensor))


def numel(value: Proxy) -> int:
    if not isinstance(value, TensorProxy):
        return 0
    return math.prod(size for size in shape_of(value) if isinstance(size, int))


def nbytes(value: Proxy) -> int:
    return numel(value) * value.dtype.bytes if isinstance(value, TensorProxy) else 0


def is_cpu_scalar(tensor: TensorProxy) -> bool:
    return tensor.ndim == 0 and tensor.device.devicetype is DeviceType.CPU
