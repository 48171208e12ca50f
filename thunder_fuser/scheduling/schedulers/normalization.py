"""The normalization scheduler: rows that are gone through several times, or summed both along and across."""

from __future__ import annotations

from dataclasses import replace

from ...indexing import extent_of
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ..analysis import Analysis, Level, demand
from ..cost import Choice, cost
from ..loops.lanes import Lanes, best_lanes, widest_vector
from ..schedules import ColumnSchedule, RowSchedule
from ..target import WARP, Target
from .reduction import across_rows, along_rows, state_words
from .resident import resident_rows
from .row_threads import row_threads_for, rows_per_block


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    if analysis.reductions(Level.COLUMN):
        return resident_rows(analysis, target)
    demand(analysis.passes > 1, "one pass is enough")
    if not analysis.rows_are_contiguous:
        return _across_rows(analysis, target)
    return _held(analysis, target) or along_rows(analysis, target, splittable=False)


def _held(analysis: Analysis, target: Target) -> Choice | None:
    tuning = target.tuning.normalization
    lanes, peel = best_lanes(analysis, analysis.reduction_axes, edges=True)
    rows, size = extent_of(analysis.kept_axes), lanes.loaded_bytes()
    most = clamp(tuning.max_held_bytes // size, 1, tuning.max_held_vectors)
    # With too few rows to fill the card, latency is what counts, and more threads cut it.
    few = rows < 2 * target.sms
    # A very short row is spread over more threads than that, so that a warp's loads stay whole cache lines.
    wanted = 1 if few else clamp(tuning.held_bytes // size // (2 if lanes.count <= 16 else 1), 1, 8)
    fits_a_block = lanes.count <= most * min(target.tuning.rows.max_threads, target.max_threads)
    share = min(tuning.cluster_block_bytes, target.shared_per_block // 2)
    if rows * target.max_cluster <= target.sms and lanes.count * size > tuning.cluster_block_bytes:
        fits_a_block, share = False, tuning.idle_card_block_bytes
    blocks = 1 if fits_a_block else min(next_power_of_two(ceil_div(lanes.count * size, share)), target.max_cluster)
    vectors = ceil_div(lanes.count, blocks)
    # A share that would leave shared memory room for one block only is better off in the registers of the largest.
    is_alone = 2 * (vectors * size + 2 * target.tuning.rows.scratch_bytes) > target.shared_per_sm
    is_light = vectors * lanes.vector <= tuning.largest_block_values * target.max_threads
    most_threads = target.max_threads if is_alone and is_light else target.tuning.rows.max_threads
    if row_threads := row_threads_for(vectors, wanted if blocks == 1 or few else most, most, target, most_threads):
        per_block = rows_per_block(row_threads, tuning.block_threads, target) if blocks == 1 else 1
        chosen = RowSchedule(0, lanes.vector, peel, row_threads, per_block, blocks=blocks, hold="registers")
        would_wait = few or analysis.has_row_dependent_broadcast
        chosen = replace(chosen, hold_cached=would_wait and ceil_div(vectors, row_threads) <= 2)
    else:
        row_threads = min(target.tuning.rows.max_threads, target.max_threads)
        if (
            ceil_div(vectors, row_threads) * row_threads * size
            > target.shared_per_block - target.tuning.rows.scratch_bytes
        ):
            return None
        chosen = RowSchedule(0, lanes.vector, peel, row_threads, 1, blocks=blocks, hold="shared")
    grid = ceil_div(rows, chosen.rows) * blocks
    return Choice(chosen, cost(target, analysis.bytes_moved, grid), _other_holds(chosen, lanes, target))


def _other_holds(chosen: RowSchedule, lanes: Lanes, target: Target) -> tuple[RowSchedule, ...]:
    tuning = target.tuning.normalization
    others = []
    for blocks in sorted({1, max(chosen.blocks // 2, 1), chosen.blocks, 2 if lanes.count > 2048 else 1}):
        for each in (1, 2, 4, 8, 16):
            threads = ceil_div(lanes.count, blocks * each)
            threads = next_power_of_two(threads) if threads < WARP else ceil_div(threads, WARP) * WARP
            rows = rows_per_block(threads, tuning.block_threads, target) if blocks == 1 else 1
            candidate = replace(chosen, row_threads=threads, rows=rows, blocks=blocks)
            others += [replace(candidate, hold="registers")] * (each * lanes.loaded_bytes() <= tuning.max_held_bytes)
            others += [replace(candidate, hold="shared")] * (each >= 4)
    return tuple(others)


def _across_rows(analysis: Analysis, target: Target) -> Choice:
    tuning = target.tuning.normalization
    looped = across_rows(analysis, target, splittable=False)
    schedule = looped.schedule
    assert isinstance(schedule, ColumnSchedule)
    lanes = Lanes(analysis, analysis.kept_axes, schedule.vector)
    most = clamp(tuning.max_held_column_bytes // lanes.loaded_bytes(), 1, tuning.max_held_column_vectors)
    # A narrower block is deeper, so each thread holds less. But then it merges more states, which has to be cheap.
    shapes = [(schedule.width, schedule.depth), (schedule.width // 2, schedule.depth * 2)]
    if all(state_words([unit]) == 1 for unit in analysis.reductions()):
        shapes += [(schedule.width // 4, schedule.depth * 4), (schedule.width // 8, schedule.depth * 16)]
    narrowest = min(schedule.width, target.tuning.rows.min_threads * widest_vector(analysis) // lanes.vector)
    for width, depth in shapes:
        if (
            width >= narrowest
            and width * depth <= target.max_threads
            and extent_of(analysis.reduction_axes) <= most * depth
        ):
            held = replace(schedule, width=width, depth=depth, hold=True)
            return Choice(held, cost(target, analysis.bytes_moved, ceil_div(lanes.count, width)), (schedule,))
    return looped
