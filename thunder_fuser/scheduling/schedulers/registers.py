"""Gives up some of an SM's threads, so that each of the others has more registers."""

from __future__ import annotations

from ...indexing.integers import ceil_div
from ..settings import BLOCKS_PER_SM, Override
from ..target import WARP, WARP_SCHEDULERS, Target
from .occupancy import MAX_BLOCKS_PER_SM, blocks_that_fit, shared_bytes_per_block

MAX_REGISTERS = 255  # For one thread, on every card.


def with_more_registers(
    schedule: Override, block: int, shared_bytes: int, registers: int, target: Target
) -> Override | None:
    """The smallest step from `schedule` that leaves a thread more than `registers`, or None if there is none."""
    if registers >= MAX_REGISTERS:
        return None
    if "resident" in schedule:  # Only a ResidentRowSchedule has this field.
        return _fewer_resident_threads(schedule, block, shared_bytes, registers + 1, target)
    blocks = min(blocks_that_fit(block, registers + 1, target), MAX_BLOCKS_PER_SM)
    return {**schedule, BLOCKS_PER_SM: blocks} if blocks else None


def _fewer_resident_threads(
    schedule: Override, block: int, shared_bytes: int, registers: int, target: Target
) -> Override | None:
    """A resident grid is sized by its launch bound, so the two have to change together."""
    threads_before, row_threads = block * int(schedule["resident"]), int(schedule["row_threads"])
    # Smaller blocks allow a smaller step: from two blocks of 256 threads to three of 128, and not to one of 256.
    can_halve = int(schedule["rows"]) % 2 == 0 and block % (2 * WARP * WARP_SCHEDULERS) == 0
    shapes = [
        (threads, min(blocks_that_fit(threads, registers, target), (threads_before - 1) // threads))
        for threads in ((block, block // 2) if can_halve else (block,))
    ]
    threads, resident = max(shapes, key=lambda shape: shape[0] * shape[1])
    if not resident:
        return None
    # More stages keep as many bytes in flight as before, as far as shared memory allows.
    stages = int(schedule["stages"])
    wanted = 1 + ceil_div((stages - 1) * threads_before, threads * resident)
    stage_bytes = max(ceil_div(shared_bytes * threads, stages * block), 1)
    fitting = shared_bytes_per_block(resident, target) // stage_bytes
    stages = min(wanted, fitting, target.tuning.resident.max_stages)
    return {**schedule, "rows": threads // row_threads, "resident": resident, "stages": stages} if stages else None
