"""Gives more registers to the kernels that ptxas reports as spilling.

    before:  __launch_bounds__(256)       32 registers and a spill, with 8 blocks on an SM
    after:   __launch_bounds__(256, 6)    40 registers and no spill, by the override {"blocks_per_sm": 6}

The schedulers only estimate registers, and without a launch bound ptxas may spill just to fit more threads on an SM.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..codegen.kernel_plan import KernelPlan, KernelSegment
from ..debug_options import Options
from ..scheduling.schedulers.occupancy import blocks_that_fit
from ..scheduling.schedulers.registers import with_more_registers
from ..scheduling.settings import Override, Overrides
from ..scheduling.target import Target
from ..scheduling.tuning import TUNINGS
from . import devices, kernels
from .cuda.nvrtc import RegisterUsage
from .errors import FusionError

_MAX_STEPS = 3  # Each costs a compilation, and some of the SM's threads.
_SMALL_SPILL_BYTES = 64  # On an H200, such a spill costs less than losing half of an SM's threads does.

CompileWith = Callable[[Overrides], KernelPlan]
# Gives what ptxas reports for the main kernel of each segment.
Report = Callable[[Sequence[KernelSegment]], Sequence[RegisterUsage]]


def remedies(
    plan: KernelPlan,
    compile_with: CompileWith,
    fixed: Overrides,
    device: torch.device,
    target: Target,
    options: Options,
) -> dict[int, Override]:
    """`remedies_by_report` for kernels that are about to run on `device`."""
    if device.type != "cuda" or "kernel_debug" in options.enable:
        return {}
    if target.arch != devices.machine(device, target).arch:
        return {}  # This is a repro from another card, which must run the kernels that it recorded.

    def report(segments: Sequence[KernelSegment]) -> list[RegisterUsage]:
        return kernels.register_usage(segments, device, target, options)

    return remedies_by_report(plan, compile_with, fixed, target, report)


def remedies_by_report(
    plan: KernelPlan, compile_with: CompileWith, fixed: Overrides, target: Target, report: Report
) -> dict[int, Override]:
    """An override for each segment that spills, is not in `fixed`, and stops spilling with more registers."""
    segments = {
        position: segment
        for position, segment in enumerate(plan.segments)
        if isinstance(segment, KernelSegment) and position not in fixed and not _has_timed_bound(segment, target)
    }

    def remedy(position: int, segment: KernelSegment, used: RegisterUsage) -> Override | None:
        if used.spill_bytes <= _SMALL_SPILL_BYTES and _would_halve(segment, used, target):
            return None
        for _ in range(_MAX_STEPS):
            launch = segment.launches[0]
            step = with_more_registers(segment.schedule, launch.block, launch.shared_bytes, used.registers, target)
            if step is None:
                break
            try:
                changed = compile_with({**fixed, position: step}).segments[position]
                assert isinstance(changed, KernelSegment)
                segment, (used,) = changed, report([changed])
            except FusionError:  # The step does not fit the card, so the default stays.
                break
            if not used.spill_bytes:
                return step
        return None

    try:
        reports = report(list(segments.values()))
    except FusionError:  # Loading the plan will raise this too, after the dumps that help to understand it.
        return {}
    found = {}
    for (position, segment), used in zip(segments.items(), reports, strict=True):
        if used.spill_bytes and (override := remedy(position, segment, used)):
            found[position] = override
    return found


def _would_halve(segment: KernelSegment, used: RegisterUsage, target: Target) -> bool:
    block = segment.launches[0].block
    before, after = (blocks_that_fit(block, registers, target) for registers in (used.registers, used.registers + 1))
    return "resident" not in segment.schedule and 2 * after <= before


def _has_timed_bound(segment: KernelSegment, target: Target) -> bool:
    """On a card that was tuned, a resident grid's size was chosen by timing, with any spills that it brings."""
    return "resident" in segment.schedule and target.arch in TUNINGS
