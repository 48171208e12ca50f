"""The normalization scheduler's form for a norm's backward: rows that are reduced both along and across."""

from __future__ import annotations

from dataclasses import replace

from ..indexing import extent_of
from .analysis import Analysis, Level, Refused
from .cost import Choice, cost
from .lanes import Lanes, best_lanes
from .reduction import state_words
from .row_threads import SCRATCH_BYTES, row_threads_for, rows_per_block
from .schedules import RowSchedule, ceil_div, demand
from .target import Target

# Chosen for an H100.
THREADS_PER_SM = 512  # It leaves a thread 128 registers.
BLOCK_THREADS = 256
COLUMNS = 16  # That a thread takes, if it has the choice,
MAX_COLUMNS = 32  # and at the most.
MAX_COLUMN_REGISTERS = 64
PREFETCH_BYTES = 64 * 1024  # In flight on each SM.
MAX_STAGES = 8
RESERVED_SHARED_BYTES = 1024  # The card's own, for each block.


def resident_rows(analysis: Analysis, target: Target) -> Choice:
    """Each thread keeps the same columns for all its rows, and sums them in registers."""
    lanes, _ = best_lanes(analysis, analysis.swept, edges=False)
    words = state_words(analysis.reductions(Level.COLUMN))
    columns = lanes.vector * extent_of(analysis.pieces)  # Of one vector.
    most = min(MAX_COLUMNS, MAX_COLUMN_REGISTERS // words) // columns
    row_threads = row_threads_for(lanes.count, max(min(COLUMNS // columns, 8), 1), most, target)
    if row_threads is None:
        raise Refused("a row's column sums do not fit in one block's registers")
    rows = rows_per_block(row_threads, BLOCK_THREADS, target)
    # Starting at the last row finds in L2 what the kernel before left there.
    schedule = RowSchedule(0, lanes.vector, False, row_threads, rows, hold="registers", backwards=True)
    each = ceil_div(lanes.count, row_threads)
    if all(load.node.dtype.itemsize * lanes.vector >= 4 for load in analysis.loads if load in analysis.streams):
        schedule = _prefetching(schedule, lanes, words, target)
    else:
        # Such narrow loads cannot be asynchronous, so only more threads put more of them in flight.
        per_sm = min(THREADS_PER_SM * (2 if each * (words + 3) <= 40 else 1), target.threads_per_sm)
        schedule = replace(schedule, resident=max(per_sm // (row_threads * rows), 1))
    blocks = (schedule.resident, schedule.resident + 1)
    others = [replace(schedule, hold="shared", resident=n, stages=stages) for n in blocks for stages in (2, 3, 4)]
    grid = min(ceil_div(extent_of(analysis.kept), rows), schedule.resident * target.sms)
    partials = grid * extent_of(analysis.swept) * words * 4  # They mostly stay in L2.
    return Choice(schedule, cost(target, analysis.bytes_moved + partials // 2, grid, 2), tuple(others))


def _prefetching(schedule: RowSchedule, lanes: Lanes, words: int, target: Target) -> RowSchedule:
    threads = schedule.row_threads * schedule.rows
    stage = ceil_div(lanes.count, schedule.row_threads) * threads * lanes.loaded_bytes()
    scratch = SCRATCH_BYTES + (schedule.rows > 1) * threads * words * lanes.vector * 4

    def stages_that_fit(resident: int) -> int:
        return (
            min(target.shared_per_sm // resident - RESERVED_SHARED_BYTES, target.shared_per_block) - scratch
        ) // stage

    resident = max(round(min(THREADS_PER_SM, target.threads_per_sm) / threads), 1)
    while resident > 1 and stages_that_fit(resident) < 2:
        resident -= 1
    demand(stages_that_fit(resident) >= 1, "a row does not fit in shared memory")
    stages = min(1 + ceil_div(PREFETCH_BYTES, resident * stage), stages_that_fit(resident), MAX_STAGES)
    return replace(schedule, hold="shared", resident=resident, stages=stages)
