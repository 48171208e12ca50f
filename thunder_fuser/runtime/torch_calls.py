"""The calls into torch that compiled code makes as it runs. Most private ones, used for speed, have a fallback."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..ir.graph import Number, Shape
from ..ir.ops import OPS
from .errors import FusionError, first_line

Allocator = Callable[[Shape, Shape, torch.dtype], Tensor]
_POISON = 0xFF  # Bytes of this value read as NaN in every floating-point type.


class TensorMatcher:
    """A fast guard: `match(*tensors)` says whether they have the metadata of those last given to `learn`.

    It may reject tensors that do match, as when one is given twice or autocast was switched. The launcher then
    compares each property in Python.
    """

    def __init__(self, any_size: Container[int] = ()) -> None:
        """It leaves out the shapes and strides of the tensors at the positions `any_size`."""
        self.match: Callable[..., bool] = lambda *tensors: False
        self._guards, self._any_size = _private("_dynamo.guards.TensorGuards"), any_size
        self._misses = 0

    def learn(self, *tensors: Tensor) -> None:
        self._misses += 1
        # Building the guard is slow, so back off exponentially in case it never matches.
        if self._guards and self._misses.bit_count() == 1:
            sizes, strides = (
                [[None] * t.ndim if at in self._any_size else list(read(t)) for at, t in enumerate(tensors)]
                for read in (Tensor.size, Tensor.stride)
            )
            self.match = self._guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def allocator(device: torch.device) -> Allocator:
    """Returns a function that allocates on `device`, which must be the current one when it is called.

    On the CPU the memory is filled with NaN, so that an element which a kernel fails to write is noticed.
    """

    def public(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if type(tensor) is not Tensor:
            raise FusionError(f"a kernel cannot write to the {type(tensor).__name__} that the active mode allocates")
        return tensor

    allocate = _private(f"_dynamo.guards._empty_strided_{device.type}") or public

    def poisoned(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        tensor = allocate(shape, strides, dtype)
        if tensor.numel():
            ctypes.memset(tensor.data_ptr(), _POISON, tensor.untyped_storage().nbytes())
        return tensor

    return poisoned if device.type == "cpu" else allocate


def stream_getter() -> Callable[[int], int]:
    """Returns a function from a device's index to the handle of its current stream."""
    return _private("_cuda_getCurrentRawStream") or (lambda index: torch.cuda.current_stream(index).cuda_stream)


def device_getter() -> Callable[[], int]:
    return _private("_cuda_getDevice") or torch.cuda.current_device


def reinterpreter() -> Callable[[Tensor, Shape, Shape, int], Tensor]:
    """Returns a function like `view`, whose result may have neither a base nor its base's version counter."""
    return _private("_dynamo.guards._reinterpret_tensor") or view


def version_bumper() -> Callable[[tuple[Tensor, ...]], None]:
    return _private("_increment_version") or torch.autograd.graph.increment_version


def profiler_range(name: str) -> AbstractContextManager[Any]:
    """The private one shows as an op. The public one also adds an event on the GPU, which inflates sums of kernels."""
    return (_private("_profiler._RecordFunctionFast") or torch.profiler.record_function)(name)


def call_as_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls compiled code, which has its casts and its own backward, with autocast and autograd off."""
    had_gradients = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        if not torch._C._is_any_autocast_enabled():
            return function(*args)
        with torch._C._DisableAutocast():
            return function(*args)
    finally:
        torch._C._set_grad_enabled(had_gradients)


def keeps_graph() -> bool:
    """Whether the running backward has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def cotangent_count(node: Any) -> int:
    """The number of cotangents that a node of autograd's graph takes."""
    return len(node._input_metadata)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def without_modes() -> AbstractContextManager[Any]:
    """A dispatch mode, such as that of a checkpoint with a policy, may count the ops that it sees."""
    return (_private("_DisableTorchDispatch") or nullcontext)()


def wait_for(device: torch.device, work: str) -> None:
    """Waits until the device is idle, and blames `work` for a fault that shows meanwhile."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FusionError(f"{work} failed on the device: {first_line(error)}") from error


def scalar_tensor(value: Number, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A 0-dim tensor. A float goes through float64, since `full` refuses a value that overflows its dtype."""
    return torch.full((), value, dtype=torch.float64 if dtype.is_floating_point else dtype, device=device).to(dtype)


def view(base: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def call_library(op: str, shape: Shape, strides: Shape, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """Runs an ATen op, and gives its result the planned strides.

    Autocast is off because the graph already has its casts, and autograd because the caller handles gradients.
    """
    meaning, device_type = OPS[op].aten, operands[0].device.type
    assert meaning is not None
    if torch.is_grad_enabled() or torch.is_autocast_enabled(device_type):
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            value = meaning(*operands)
    else:
        value = meaning(*operands)
    if type(value) is not Tensor or value.shape != shape or value.dtype != dtype:
        raise FusionError(f"{op} did not return an ordinary {dtype} tensor of shape {list(shape)}")
    if value.stride() == strides:
        return value
    if all(size == 1 or a == b for size, a, b in zip(shape, value.stride(), strides, strict=True)):
        return value.as_strided(shape, strides).detach()
    return torch.empty_strided(shape, strides, dtype=dtype, device=value.device).copy_(value)


def _private(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch._C)
    except AttributeError:
        return None
