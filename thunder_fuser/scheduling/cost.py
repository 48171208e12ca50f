"""The cost model. Its unit is the time that the card takes to move one byte."""

from __future__ import annotations

from dataclasses import dataclass

from .schedules import Schedule
from .target import Target


@dataclass(frozen=True)
class Choice:
    """A scheduler's answer."""

    schedule: Schedule
    cost: float  # From `cost`. The segmenter merges two kernels only if that does not raise their sum.
    alternatives: tuple[Schedule, ...] = ()  # Others for autotuning to time. They need not be valid.
    reasons: tuple[str, ...] = ()  # Why the scheduler took each branch, for the dump of the schedule.


def cost(target: Target, nbytes: int, blocks: float, launches: int = 1) -> float:
    """The time to move `nbytes` on the share of the card that `blocks` blocks keep busy, plus the launches."""
    tuning = target.tuning.cost
    busy_share = min(1.0, tuning.sm_overdraw * blocks / target.sms)
    return nbytes / busy_share + launches * tuning.launch_bytes_per_sm * target.sms
