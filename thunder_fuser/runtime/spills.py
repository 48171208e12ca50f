"""Reschedules the kernels that ptxas reports as spilling. The schedulers only estimate registers, for an H100."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

import torch

from ..codegen.kernel_plan import KernelPlan, KernelSegment
from ..debug_options import Options
from ..scheduling.schedulers.registers import with_more_registers
from ..scheduling.settings import Override
from ..scheduling.target import H100, Target
from . import devices, kernels
from .errors import FusionError

_MAX_STEPS = 3  # Each costs a compilation, and some of the SM's threads.


def remedies(
    program: KernelPlan,
    compile_with: Callable[[Mapping[int, Override]], KernelPlan],
    fixed: Mapping[int, Override],
    device: torch.device,
    target: Target,
    options: Options,
) -> dict[int, Override]:
    """An override for each segment that spills, is not in `fixed`, and stops spilling with more registers."""
    if not _applies(device, target, options):
        return {}
    segments = {
        position: segment
        for position, segment in enumerate(program.segments)
        if isinstance(segment, KernelSegment) and position not in fixed
    }
    try:
        reports = kernels.register_usage(list(segments.values()), device, target, options)
    except FusionError:  # The plan will raise this too, after the dumps that help to understand it.
        return {}
    found: dict[int, Override] = {}
    for (position, segment), used in zip(segments.items(), reports, strict=True):
        with contextlib.suppress(FusionError):  # If a step is refused, the default stays.
            for _ in range(_MAX_STEPS if used.spill_bytes else 0):
                launch = segment.launches[0]
                step = with_more_registers(segment.schedule, launch.block, launch.shared_bytes, used.registers, target)
                if step is None:
                    break
                changed = compile_with({**fixed, position: step}).segments[position]
                assert isinstance(changed, KernelSegment)
                segment, (used,) = changed, kernels.register_usage([changed], device, target, options)
                if not used.spill_bytes:
                    found[position] = step
                    break
    return found


def _applies(device: torch.device, target: Target, options: Options) -> bool:
    """An H100's bounds were chosen by timing, and a repro from another card is to keep that card's kernels."""
    is_optimized = device.type == "cuda" and "kernel_debug" not in options.enable
    return is_optimized and target.arch != H100.arch and target.arch == devices.machine(device, target).arch
