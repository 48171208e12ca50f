"""The cost model. Its unit is the time that the card takes to move one byte."""

from __future__ import annotations

from dataclasses import dataclass

from .schedules import Schedule
from .target import Target


@dataclass(frozen=True)
class Choice:
    """A scheduler's answer."""

    schedule: Schedule
    cost: float
    alternatives: tuple[Schedule, ...] = ()  # For autotuning; they need not be valid.
    reasons: tuple[str, ...] = ()  # Why the scheduler took each branch, for the dump of the schedule.


def cost(target: Target, nbytes: int, blocks: float, launches: int = 1) -> float:
    tuning = target.tuning.cost
    busy = min(1.0, tuning.sm_overdraw * blocks / target.sms)
    return nbytes / busy + launches * tuning.launch_bytes_per_sm * target.sms
