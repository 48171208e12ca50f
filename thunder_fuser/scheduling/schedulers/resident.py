"""The normalization scheduler's form for a norm's backward: rows that are reduced both along and across."""

from __future__ import annotations

from dataclasses import replace

from ...indexing import extent_of
from ...indexing.integers import ceil_div
from ..analysis import Analysis, Level, Refused, demand
from ..cost import Choice, cost
from ..loops.lanes import Lanes, best_lanes
from ..schedules import RowSchedule
from ..target import RESERVED_SHARED_BYTES, WARP, WARP_SCHEDULERS, Target
from .reduction import state_words
from .row_threads import row_threads_for, rows_per_block


def resident_rows(analysis: Analysis, target: Target) -> Choice:
    """Each thread keeps the same columns for all its rows, and sums them in registers."""
    tuning = target.tuning.resident
    lanes, _ = best_lanes(analysis, analysis.reduction_axes, edges=False)
    words = state_words(analysis.reductions(Level.COLUMN))
    # Narrow loads cannot be asynchronous, and the wait for a table's row would undo the gain.
    widths = [load.node.dtype.itemsize * lanes.vector for load in analysis.loads if load in analysis.streams]
    prefetches = min(widths, default=4) >= 4 and not analysis.has_row_dependent_broadcast
    operand_registers = ceil_div(len(widths), 2 * extent_of(analysis.piece_axes)) * (1 if prefetches else 2)
    registers_per_column = words + operand_registers + max(analysis.passes - 2, 0)
    candidates = _candidates(lanes, words, registers_per_column, target, prefetches=prefetches)
    if not candidates:
        raise Refused("a row's column sums do not fit in one block's registers")
    schedule = max(candidates, key=lambda candidate: _rank(candidate, target))
    if prefetches:
        schedule = _prefetching(schedule, lanes, words, target)
    others = [replace(c, hold="shared", stages=n) for c in candidates for n in (2, 3)] + candidates
    groups = ceil_div(extent_of(analysis.kept_axes), schedule.rows)
    grid = min(groups, schedule.resident * target.sms)
    partials = grid * extent_of(analysis.reduction_axes) * words * 4
    # Partials mostly stay in L2. But so would few rows, and a second read of those beats writing and reading them.
    is_few = schedule.rows == 1 and groups < target.sms // 4
    traffic = analysis.bytes_moved + (tuning.few_rows_partial_weight * partials if is_few else partials // 2)
    return Choice(schedule, cost(target, traffic, grid, 2), tuple(others))


def _candidates(
    lanes: Lanes, words: int, registers_per_column: int, target: Target, *, prefetches: bool
) -> list[RowSchedule]:
    """With the preferred one first."""
    tuning = target.tuning.resident
    columns = lanes.vector * extent_of(lanes.analysis.piece_axes)  # Of one vector.
    most = min(tuning.max_columns, tuning.max_column_registers // words) // columns
    # Rows that would share a block wait for each other at its barrier, so those get fewer threads with more columns.
    is_middling = WARP < lanes.count * columns / tuning.few_columns < tuning.block_threads
    fewest = (
        tuning.more_columns
        if is_middling and lanes.vector > 1
        else tuning.few_columns
        if prefetches
        else tuning.few_loaded_columns
    )
    candidates = []
    for wanted, most_threads in ((fewest, target.max_threads), (tuning.more_columns, target.tuning.rows.max_threads)):
        if row_threads := row_threads_for(lanes.count, max(wanted // columns, 1), most, target, most_threads):
            rows = rows_per_block(row_threads, tuning.block_threads, target)
            held = ceil_div(lanes.count, row_threads) * columns
            blocks = blocks_that_fit(row_threads * rows, tuning.base_registers + held * registers_per_column, target)
            enough = tuning.threads_per_sm if row_threads > WARP else tuning.threads_per_sm_without_barrier
            resident = min(
                blocks, (tuning.max_threads_per_sm if held <= tuning.few_columns else enough) // (row_threads * rows)
            )
            if blocks or row_threads <= target.tuning.rows.max_threads:
                # Starting at the last row finds in L2 what the kernel before left there.
                schedule = RowSchedule(0, lanes.vector, False, row_threads, rows, hold="registers", backwards=True)
                candidates.append(replace(schedule, resident=max(resident, 1)))
    return candidates


def blocks_that_fit(threads: int, registers: int, target: Target) -> int:
    """The blocks that one SM holds at once, if each thread has so many registers."""
    warps = target.registers_per_sm // WARP_SCHEDULERS // (WARP * ceil_div(registers, 8) * 8) * WARP_SCHEDULERS
    return min(warps * WARP, target.threads_per_sm) // threads


def _rank(schedule: RowSchedule, target: Target) -> tuple[int, bool]:
    """The threads of an SM, as far as more of them help, and whether a second block works during a barrier."""
    threads = schedule.row_threads * schedule.rows * schedule.resident
    return min(threads, target.tuning.resident.threads_per_sm), schedule.resident > 1


def _prefetching(schedule: RowSchedule, lanes: Lanes, words: int, target: Target) -> RowSchedule:
    tuning = target.tuning.resident
    threads = schedule.row_threads * schedule.rows
    stage = ceil_div(lanes.count, schedule.row_threads) * threads * lanes.loaded_bytes()
    scratch = target.tuning.rows.scratch_bytes + (schedule.rows > 1) * threads * words * lanes.vector * 4

    def stages_that_fit(resident: int) -> int:
        room = min(target.shared_per_sm // resident - RESERVED_SHARED_BYTES, target.shared_per_block)
        return (room - scratch) // stage

    resident = schedule.resident
    while resident > 1 and stages_that_fit(resident) < 2:
        resident -= 1
    demand(stages_that_fit(resident) >= 1, "a row does not fit in shared memory")
    stages = min(1 + ceil_div(tuning.prefetch_bytes, resident * stage), stages_that_fit(resident), tuning.max_stages)
    return replace(schedule, hold="shared", resident=resident, stages=stages)
