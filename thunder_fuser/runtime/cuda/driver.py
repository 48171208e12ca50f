"""Loads cubins and launches their kernels through the CUDA driver, in the context that torch uses."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...codegen.kernel_plan import Launch
from ...indexing.sizes import is_static
from ...ir.graph import Number
from ..errors import FusionError
from ..parameters import BoundKernel, ParameterBlock

Result = tuple[Any, ...]  # A call through cuda-bindings returns its status, and then any values.

FORKED = (
    "this process was forked after CUDA had started, and CUDA cannot be used in such a child. Start it with the "
    "'spawn' method of multiprocessing, or fork before anything touches the GPU."
)
_SHARED_WITHOUT_OPT_IN = 48 * 1024
_UPDATE_DRIVER = "Update the NVIDIA driver, or install a build of torch for the CUDA version that it supports."
_AFTER_A_FAULT = (
    "This fault may come from earlier work on the GPU, and the process cannot use CUDA again. "
    "Once it has ended, `thunder-fuser last --run` looks for the fusion that caused it. So does print_repros."
)
_NO_CLUSTERS = (
    "A share of a GPU, as under MPS or in a green context, may be too small for such a cluster. "
    "THUNDER_FUSER_DISABLE=clusters makes kernels without them."
)
# Once a kernel has caused one of these, every later call in its context returns it.
_FAULTS = (
    *("CUDA_ERROR_ILLEGAL_ADDRESS", "CUDA_ERROR_MISALIGNED_ADDRESS", "CUDA_ERROR_ASSERT", "CUDA_ERROR_LAUNCH_FAILED"),
    *("CUDA_ERROR_ILLEGAL_INSTRUCTION", "CUDA_ERROR_INVALID_ADDRESS_SPACE", "CUDA_ERROR_INVALID_PC"),
    *("CUDA_ERROR_HARDWARE_STACK_ERROR", "CUDA_ERROR_LAUNCH_TIMEOUT"),
)
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NOT_INITIALIZED": "If this process was forked after CUDA had started, use the 'spawn' method instead.",
    **dict.fromkeys(
        ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        _UPDATE_DRIVER,
    ),
    **dict.fromkeys(_FAULTS, _AFTER_A_FAULT),
}
_started_in: int | None = None  # The ID of the process in which we first started the driver.
_contexts: dict[int, Any] = {}  # The primary context of each device that we have used.


def version() -> str | None:
    """The newest CUDA version that the driver supports, or None if there is no driver. It does not start CUDA."""
    try:
        number = _call("cuDriverGetVersion")
    except FusionError:
        return None
    return f"{number // 1000}.{number % 1000 // 10}"


def start() -> None:
    """Raises an error that says what to do if this process cannot use the driver."""
    global _started_in
    if _started_in not in (None, os.getpid()) or getattr(torch.cuda, "_is_in_bad_fork", bool)():
        raise FusionError(FORKED)
    if _started_in is None:
        _call("cuInit", 0)
        _started_in = os.getpid()


def lasting_fault() -> str | None:
    """The name of the fault that has broken a context in which we have loaded kernels, if any. It does not wait."""
    for context in list(_contexts.values()) if _started_in == os.getpid() else ():
        (status,) = _api().cuCtxPushCurrent(context)
        if not status:
            (status,) = _api().cuStreamQuery(0)
            _api().cuCtxPopCurrent()
        if status.name in _FAULTS:
            return status.name
    return None


class Module:
    """A cubin on one device. It is never unloaded: a queued launch or a captured graph may still need it."""

    def __init__(self, cubin: bytes, device_index: int) -> None:
        start()
        self._context = _primary_context(device_index)
        self._shared_limits: dict[str, int] = {}
        self._lock = threading.Lock()
        self._cubin = cubin  # With lazy loading, the driver may read it later.
        with _preparing(self._context):
            self._handle = _call("cuModuleLoadData", cubin)

    def bind(self, launch: Launch) -> BoundKernel:
        function = self._function(launch)
        context = self._context
        launch_kernel = _launch_overlapping if launch.starts_early and _graphs_can_overlap() else _api().cuLaunchKernel
        grid, block, shared = launch.grid, launch.block, launch.shared_bytes
        parameters = _PerThread(launch, context)

        def run(stream: int, *values: Number) -> None:
            own = parameters.block
            own.fill(*values)
            result = launch_kernel(function, grid, 1, 1, block, 1, 1, shared, stream, own.address, 0)
            if result[0]:
                recover(stream, grid, result)

        # This is `run` for a grid that changes between calls. Sharing their lines would cost each launch a Python call.
        def run_on_grid(stream: int, grid: int, *values: Number) -> None:
            own = parameters.block
            own.fill(*values)
            result = launch_kernel(function, grid, 1, 1, block, 1, 1, shared, stream, own.address, 0)
            if result[0]:
                recover(stream, grid, result)

        def recover(stream: int, grid: int, result: Result) -> None:
            arguments = function, grid, 1, 1, block, 1, 1, shared, stream, parameters.block.address, 0
            _recover(replace(launch, grid=grid), context, result, functools.partial(launch_kernel, *arguments))

        return run if is_static(grid) else run_on_grid

    def largest_cluster(self, launch: Launch) -> int:
        """The most blocks of this launch that can form a cluster. Its kernel must not state a cluster size."""
        function, config = self._function(launch), _api().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        with _preparing(self._context):
            return _call("cuOccupancyMaxPotentialClusterSize", function, config)

    def _function(self, launch: Launch) -> Any:
        with _preparing(self._context), self._lock:
            function = _call("cuModuleGetFunction", self._handle, launch.kernel.encode())
            # Other plans share this function and may need more shared memory, so its limit is never lowered.
            if launch.shared_bytes > self._shared_limits.get(launch.kernel, _SHARED_WITHOUT_OPT_IN):
                attribute = _api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", function, attribute, launch.shared_bytes)
                self._shared_limits[launch.kernel] = launch.shared_bytes
        return function


@functools.cache
def _graphs_can_overlap() -> bool:
    return _call("cuDriverGetVersion") >= 12030


def _launch_overlapping(function: Any, grid: int, y: int, z: int, block: int, *rest: int) -> Result:
    """It stands for `cuLaunchKernel`. Outside a CUDA graph the card waits for the host, and would gain nothing."""
    api = _api()
    if not torch.cuda.is_current_stream_capturing():
        return api.cuLaunchKernel(function, grid, y, z, block, *rest)
    _, _, shared, stream, parameters, _ = rest
    overlap, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    overlap.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared, stream, [overlap], 1
    return api.cuLaunchKernelEx(config, function, parameters, 0)


def _recover(launch: Launch, context: Any, result: Result, launch_again: Callable[[], Result]) -> None:
    """Repeats a failed launch where that can help, and otherwise raises."""
    # Another library may have left its own context current. That is too rare to check before each launch.
    with _current(context) as was_current:
        result = _retry_if_out_of_memory(result if was_current else launch_again(), launch_again)
    shape = f"{launch.grid} blocks of {launch.block} threads"
    if launch.cluster == 1:
        _checked(f"the launch of {launch.kernel} ({shape})", result)
    else:
        _checked(f"the launch of {launch.kernel} ({shape}, in clusters of {launch.cluster})", result, _NO_CLUSTERS)


def _retry_if_out_of_memory(result: Result, call_again: Callable[[], Result]) -> Result:
    """With lazy loading any call that names a kernel may allocate, and the memory may be in torch's cache."""
    if result[0] != _api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return result
    torch.cuda.empty_cache()
    return call_again()


class _PerThread(threading.local):
    """One thread's parameters for one kernel. `__init__` runs again at each thread's first launch."""

    def __init__(self, launch: Launch, context: Any) -> None:
        with _current(context):  # A new thread, such as autograd's, may have no context yet.
            self.block = ParameterBlock(launch)  # It cannot be shared: the driver reads it without the GIL.


@contextlib.contextmanager
def _current(context: Any) -> Iterator[bool]:
    """Makes `context` current, and yields whether it already was. A thread that had no context keeps this one."""
    start()
    before = int(_call("cuCtxGetCurrent"))
    if before and before != int(context):
        _call("cuCtxPushCurrent", context)
        try:
            yield False
        finally:
            _call("cuCtxPopCurrent")
        return
    if not before:
        _call("cuCtxSetCurrent", context)
    yield bool(before)


@contextlib.contextmanager
def _preparing(context: Any) -> Iterator[None]:
    """The setting for loading code. Loading may allocate, which graph capture allows only in its relaxed mode."""
    with _current(context):
        before = _call("cuThreadExchangeStreamCaptureMode", _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", before)


def _primary_context(device_index: int) -> Any:
    if device_index not in _contexts:
        _contexts[device_index] = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device_index))
    return _contexts[device_index]


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise FusionError(f"cuda-bindings cannot be imported ({error}); run `pip install cuda-bindings`.") from error
    return driver


def _call(name: str, *args: Any) -> Any:
    function = getattr(_api(), name)
    try:
        result = function(*args)
    except RuntimeError as error:  # This is how cuda-bindings reports a missing library or function.
        raise FusionError(
            f"the NVIDIA driver is missing or too old ({str(error).splitlines()[0]}). Install or update it, or set "
            "THUNDER_FUSER_ENABLE=emulator to run on CPU tensors."
        ) from error
    return _checked(name, _retry_if_out_of_memory(result, functools.partial(function, *args)))


def _checked(action: str, result: Result, default_advice: str = "") -> Any:
    status, *values = result
    if not status:
        return values[0] if values else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(f"CUDA out of memory in {action}")
    meaning = (_api().cuGetErrorString(status)[1] or b"unknown error").decode()
    advice = _ADVICE.get(status.name, default_advice)
    raise FusionError(f"{action} failed with {status.name}: {meaning}. {advice}".rstrip())
