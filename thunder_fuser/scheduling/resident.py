"""The normalization scheduler's form for a norm's backward: rows that are reduced both along and across."""

from __future__ import annotations

from dataclasses import replace

from ..indexing import extent_of
from .analysis import Analysis, Level, Refused
from .cost import Choice, cost
from .lanes import Lanes, best_lanes
from .reduction import state_words
from .row_threads import MAX_ROW_THREADS, SCRATCH_BYTES, row_threads_for, rows_per_block
from .schedules import RowSchedule, ceil_div, demand
from .target import WARP, Target

# Tuned on an H100.
BLOCK_THREADS = 256
FEW_COLUMNS = 8  # That a thread takes, if it has the choice,
FEW_LOADED_COLUMNS = 11  # or if only its own loads are in flight,
MORE_COLUMNS = 16  # or if that fills an SM better,
MAX_COLUMNS = 32  # and at the most.
MAX_COLUMN_REGISTERS = 64
BASE_REGISTERS = 32
THREADS_PER_SM = 768  # So many hide the wait at a row's barrier, and leave each 80 registers.
THREADS_PER_SM_WITHOUT_BARRIER = 512
MAX_THREADS_PER_SM = 1024  # More only add partials.
PREFETCH_BYTES = 48 * 1024  # In flight on each SM.
MAX_STAGES = 8
FEW_ROWS_PARTIAL_WEIGHT = 4
RESERVED_SHARED_BYTES = 1024  # The card's own, for each block.
WARP_SCHEDULERS = 4  # Each has its own quarter of an SM's registers.


def resident_rows(analysis: Analysis, target: Target) -> Choice:
    """Each thread keeps the same columns for all its rows, and sums them in registers."""
    lanes, _ = best_lanes(analysis, analysis.swept, edges=False)
    words = state_words(analysis.reductions(Level.COLUMN))
    # Narrow loads cannot be asynchronous, and the wait for a table's row would undo the gain.
    widths = [load.node.dtype.itemsize * lanes.vector for load in analysis.loads if load in analysis.streams]
    prefetches = min(widths, default=4) >= 4 and not analysis.has_tables
    operand_registers = ceil_div(len(widths), 2 * extent_of(analysis.pieces)) * (1 if prefetches else 2)
    registers_per_column = words + operand_registers + max(analysis.passes - 2, 0)
    candidates = _candidates(lanes, words, registers_per_column, target, prefetches=prefetches)
    if not candidates:
        raise Refused("a row's column sums do not fit in one block's registers")
    schedule = max(candidates, key=_rank)
    if prefetches:
        schedule = _prefetching(schedule, lanes, words, target)
    others = [replace(c, hold="shared", stages=n) for c in candidates for n in (2, 3)] + candidates
    groups = ceil_div(extent_of(analysis.kept), schedule.rows)
    grid = min(groups, schedule.resident * target.sms)
    partials = grid * extent_of(analysis.swept) * words * 4
    # Partials mostly stay in L2. But so would few rows, and a second read of those beats writing and reading them.
    is_few = schedule.rows == 1 and groups < target.sms // 4
    traffic = analysis.bytes_moved + (FEW_ROWS_PARTIAL_WEIGHT * partials if is_few else partials // 2)
    return Choice(schedule, cost(target, traffic, grid, 2), tuple(others))


def _candidates(
    lanes: Lanes, words: int, registers_per_column: int, target: Target, *, prefetches: bool
) -> list[RowSchedule]:
    """With the preferred one first."""
    columns = lanes.vector * extent_of(lanes.analysis.pieces)  # Of one vector.
    most = min(MAX_COLUMNS, MAX_COLUMN_REGISTERS // words) // columns
    # Rows that would share a block wait for each other at its barrier, so those get fewer threads with more columns.
    is_middling = WARP < lanes.count * columns / FEW_COLUMNS < BLOCK_THREADS
    fewest = MORE_COLUMNS if is_middling and lanes.vector > 1 else FEW_COLUMNS if prefetches else FEW_LOADED_COLUMNS
    candidates = []
    for wanted, most_threads in ((fewest, target.max_threads), (MORE_COLUMNS, MAX_ROW_THREADS)):
        if row_threads := row_threads_for(lanes.count, max(wanted // columns, 1), most, target, most_threads):
            rows = rows_per_block(row_threads, BLOCK_THREADS, target)
            held = ceil_div(lanes.count, row_threads) * columns
            blocks = blocks_that_fit(row_threads * rows, BASE_REGISTERS + held * registers_per_column, target)
            enough = THREADS_PER_SM if row_threads > WARP else THREADS_PER_SM_WITHOUT_BARRIER
            resident = min(blocks, (MAX_THREADS_PER_SM if held <= FEW_COLUMNS else enough) // (row_threads * rows))
            if blocks or row_threads <= MAX_ROW_THREADS:
                # Starting at the last row finds in L2 what the kernel before left there.
                schedule = RowSchedule(0, lanes.vector, False, row_threads, rows, hold="registers", backwards=True)
                candidates.append(replace(schedule, resident=max(resident, 1)))
    return candidates


def blocks_that_fit(threads: int, registers: int, target: Target) -> int:
    """The blocks that one SM holds at once, if each thread has so many registers."""
    warps = target.registers_per_sm // WARP_SCHEDULERS // (WARP * ceil_div(registers, 8) * 8) * WARP_SCHEDULERS
    return min(warps * WARP, target.threads_per_sm) // threads


def _rank(schedule: RowSchedule) -> tuple[int, bool]:
    """The threads of an SM, as far as more of them help, and whether a second block works during a barrier."""
    return min(schedule.row_threads * schedule.rows * schedule.resident, THREADS_PER_SM), schedule.resident > 1


def _prefetching(schedule: RowSchedule, lanes: Lanes, words: int, target: Target) -> RowSchedule:
    threads = schedule.row_threads * schedule.rows
    stage = ceil_div(lanes.count, schedule.row_threads) * threads * lanes.loaded_bytes()
    scratch = SCRATCH_BYTES + (schedule.rows > 1) * threads * words * lanes.vector * 4

    def stages_that_fit(resident: int) -> int:
        room = min(target.shared_per_sm // resident - RESERVED_SHARED_BYTES, target.shared_per_block)
        return (room - scratch) // stage

    resident = schedule.resident
    while resident > 1 and stages_that_fit(resident) < 2:
        resident -= 1
    demand(stages_that_fit(resident) >= 1, "a row does not fit in shared memory")
    stages = min(1 + ceil_div(PREFETCH_BYTES, resident * stage), stages_that_fit(resident), MAX_STAGES)
    return replace(schedule, hold="shared", resident=resident, stages=stages)
