"""Times the segments of a plan one by one, on copies of whatever they would change."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..codegen.kernel_plan import AtenSegment, Buffer, ByAddress, CopyBack, KernelPlan, Segment, tensors_of
from ..indexing.strides import span
from . import torch_calls
from .launcher import build_segment_launcher
from .layouts import Layouts, scalar_value
from .parameters import BoundKernel
from .unwrapping import copy_in_same_layout

_GPU_REPEATS = 15
_FLUSH_BYTES = 256 * 2**20  # Reading this much evicts L2.
_FLUSHES = 8  # This many reads keep an H100 busy until even a slow host has queued the timed launch.


@dataclass(frozen=True)
class SegmentTime:
    scheduler: str
    seconds: float
    bytes_moved: int


class Bench:
    """Steps through a plan's segments, and holds the buffers as they are before the next one."""

    def __init__(
        self,
        kernel_plan: KernelPlan,
        layouts: Layouts,
        args: Sequence[Any],
        updated: Sequence[int],
        device: torch.device,
    ) -> None:
        self._device = device
        self._last_use = kernel_plan.last_uses()
        self._tensors: dict[Buffer, torch.Tensor] = {}
        self._numbers: dict[Buffer, Any] = {}
        for position, (buffer, layout, arg) in enumerate(zip(kernel_plan.arguments, layouts, args, strict=True)):
            if layout is None:
                self._numbers[buffer] = number = scalar_value(arg, buffer.dtype, device)
                if number is not None and buffer in self._last_use:
                    self._tensors[buffer] = torch_calls.scalar_tensor(number, buffer.dtype, device)
            else:
                self._tensors[buffer] = copy_in_same_layout(arg) if position in updated else arg

    def time(self, segment: Segment, kernels: Sequence[BoundKernel]) -> float:
        """Seconds for one run; on a GPU, the median with a cold L2 cache. Every run starts from the same values."""
        if isinstance(segment, AtenSegment) and not segment.steps:
            return 0.0
        launch = build_segment_launcher(segment, kernels, self._device)
        changed = [_memory(self._tensors[buffer]) for buffer in _written(segment) if buffer in self._tensors]
        saved = [memory.clone() for memory in changed]

        def restore() -> None:
            for memory, original in zip(changed, saved, strict=True):
                memory.copy_(original)

        measure = seconds_on_gpu if self._device.type == "cuda" else _on_host
        return measure(lambda: launch((self._tensors, self._numbers)), restore, self._device)

    def advance(self, segment: Segment, kernels: Sequence[BoundKernel]) -> None:
        self._tensors |= build_segment_launcher(segment, kernels, self._device)((self._tensors, self._numbers))
        for buffer in tensors_of(segment):
            if self._last_use[buffer] is segment:
                del self._tensors[buffer]


def format_times(times: Sequence[SegmentTime]) -> str:
    total = SegmentTime("", sum(entry.seconds for entry in times), sum(entry.bytes_moved for entry in times))
    lines = [f"{'segment':<8}{'scheduler':<14}{'microseconds':>13}{'bytes':>16}{'GB/s':>10}"]
    for label, entry in [*enumerate(times), ("total", total)]:
        speed = f"{entry.bytes_moved / entry.seconds / 1e9:.1f}" if entry.seconds else "-"
        lines.append(f"{label:<8}{entry.scheduler:<14}{entry.seconds * 1e6:>13.1f}{entry.bytes_moved:>16,}{speed:>10}")
    return "\n".join(lines)


def _written(segment: Segment) -> set[Buffer]:
    if isinstance(segment, AtenSegment):
        return {step.target for step in segment.steps if isinstance(step, CopyBack)}
    return {
        p.buffer for launch in segment.launches for p in launch.parameters if isinstance(p, ByAddress) and p.written
    }


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def _on_host(run: Callable[[], object], restore: Callable[[], None], device: torch.device) -> float:
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    restore()
    return seconds


def seconds_on_gpu(run: Callable[[], object], restore: Callable[[], None], device: torch.device) -> float:
    """The median time of `run` with a cold L2 cache. `restore` follows each run, and is not timed."""
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + _GPU_REPEATS)]
        for start, end in events:
            for _ in range(_FLUSHES):
                flush.sum()  # A write would leave dirty lines, whose eviction would count against `run`.
            start.record()
            run()
            end.record()
            restore()
        events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[1:]) / 1e3
