"""The cost model. Its unit is the time that the card takes to move one byte."""

from __future__ import annotations

from dataclasses import dataclass

from .schedules import Schedule
from .target import Target

# An H100 moves about this many bytes for each of its SMs in the 3 microseconds that a launch costs.
LAUNCH_BYTES_PER_SM = 64 * 1024
# One SM of an H100 can draw about twice its even share of the bandwidth.
SM_OVERDRAW = 2
# On an H100, a thread's load or store takes at least as long as moving this many bytes.
INSTRUCTION_BYTES = 3


@dataclass(frozen=True)
class Choice:
    """A scheduler's answer."""

    schedule: Schedule
    cost: float
    alternatives: tuple[Schedule, ...] = ()  # For autotuning; they need not be valid.


def cost(target: Target, nbytes: int, blocks: float, launches: int = 1) -> float:
    busy = min(1.0, SM_OVERDRAW * blocks / target.sms)
    return nbytes / busy + launches * LAUNCH_BYTES_PER_SM * target.sms
