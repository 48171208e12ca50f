"""The normalization scheduler: rows that are gone through several times, or summed both along and across."""

from __future__ import annotations

import math
from dataclasses import replace

from ..indexing import extent_of
from .analysis import Analysis, Level
from .cost import Choice, cost
from .lanes import Lanes, best_lanes
from .reduction import across_rows, along_rows
from .schedules import ColumnSchedule, RowSchedule, ceil_div, clamp, demand, power_of_two
from .target import WARP, Target

# Tuned on an H100.
HELD_BYTES = 64  # What a thread holds in registers, if it has the choice,
MAX_HELD_BYTES = 128  # and at the most.
MAX_HELD_VECTORS = 16
MAX_ROW_THREADS = 512
BLOCK_THREADS = 128  # Short rows share a block of this size.
CLUSTER_BLOCK_BYTES = 32 * 1024  # A long row goes to as many blocks as bring each one's share down to this.
SHARED_THREADS = 256
RESIDENT_THREADS = 512  # On each SM; it leaves a thread 128 registers.
RESIDENT_BLOCK_THREADS = 256
RESIDENT_VECTORS = 2  # For each thread.
MAX_COLUMN_REGISTERS = 64
PREFETCH_BYTES = 64 * 1024  # In flight on each SM.
SCRATCH_BYTES = 1024  # Shared memory left for the reductions along a row.


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    if analysis.reductions(Level.COLUMN):
        return _resident(analysis, target)
    demand(analysis.passes > 1, "one pass is enough")
    if not analysis.rows_are_contiguous:
        return _across_rows(analysis, target)
    return _held(analysis, target) or along_rows(analysis, target, splittable=False)


def _row_threads(vectors: int, wanted: float, most_vectors: int, target: Target) -> int | None:
    """The threads that waste the fewest lanes while each takes about `wanted` vectors."""

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        # Under eight threads do not fill a cache line; several warps need a barrier.
        awkward = (
            0.3 * (threads < min(8, vectors)) + 0.02 * (threads > WARP) + 0.01 * (threads != power_of_two(threads))
        )
        return threads * each / vectors + 0.1 * abs(math.log2(each / wanted)) + awkward

    counts = [1, 2, 4, 8, 16, *range(WARP, min(MAX_ROW_THREADS, target.max_threads) + 1, WARP)]
    return min((n for n in counts if ceil_div(vectors, n) <= most_vectors), key=badness, default=None)


def _rows_per_block(row_threads: int, block_threads: int, target: Target) -> int:
    return max(min(block_threads, target.max_threads) // row_threads, 1)


def _held(analysis: Analysis, target: Target) -> Choice | None:
    lanes, peel = best_lanes(analysis, analysis.swept, edges=True)
    rows, size = extent_of(analysis.kept), lanes.loaded_bytes()
    most = clamp(MAX_HELD_BYTES // size, 1, MAX_HELD_VECTORS)
    # With too few rows to fill the card, latency is what counts, and more threads cut it.
    few = rows < 2 * target.sms
    wanted = 1 if few else clamp(HELD_BYTES // size, 1, 8)
    fits_a_block = lanes.count <= most * min(MAX_ROW_THREADS, target.max_threads)
    share = min(CLUSTER_BLOCK_BYTES, target.shared_per_block // 2)
    blocks = 1 if fits_a_block else min(power_of_two(ceil_div(lanes.count * size, share)), target.max_cluster)
    vectors = ceil_div(lanes.count, blocks)
    if row_threads := _row_threads(vectors, wanted if blocks == 1 else most, most, target):
        per_block = _rows_per_block(row_threads, BLOCK_THREADS, target) if blocks == 1 else 1
        chosen = RowSchedule(0, lanes.vector, peel, row_threads, per_block, blocks=blocks, hold="registers")
        chosen = replace(chosen, hold_cached=few and ceil_div(vectors, row_threads) <= 2)
    else:
        row_threads = min(SHARED_THREADS * 2, target.max_threads)
        if ceil_div(vectors, row_threads) * row_threads * size > target.shared_per_block - SCRATCH_BYTES:
            return None
        chosen = RowSchedule(0, lanes.vector, peel, row_threads, 1, blocks=blocks, hold="shared")
    grid = ceil_div(rows, chosen.rows) * blocks
    return Choice(chosen, cost(target, analysis.bytes_moved, grid), _other_holds(chosen, lanes, target))


def _other_holds(chosen: RowSchedule, lanes: Lanes, target: Target) -> tuple[RowSchedule, ...]:
    others = []
    for blocks in sorted({1, max(chosen.blocks // 2, 1), chosen.blocks, 2 if lanes.count > 2048 else 1}):
        for each in (1, 2, 4, 8, 16):
            threads = ceil_div(lanes.count, blocks * each)
            threads = power_of_two(threads) if threads < WARP else ceil_div(threads, WARP) * WARP
            rows = _rows_per_block(threads, BLOCK_THREADS, target) if blocks == 1 else 1
            candidate = replace(chosen, row_threads=threads, rows=rows, blocks=blocks)
            others += [replace(candidate, hold="registers")] * (each * lanes.loaded_bytes() <= MAX_HELD_BYTES)
            others += [replace(candidate, hold="shared")] * (each >= 4)
    return tuple(others)


def _resident(analysis: Analysis, target: Target) -> Choice:
    """Each thread keeps the same columns for all its rows, and sums them in registers."""
    lanes, _ = best_lanes(analysis, analysis.swept, edges=False)
    words = sum(
        3 if unit.op not in ("sum", "prod", "amax", "amin") else 1 for unit in analysis.reductions(Level.COLUMN)
    )
    words *= max(unit.args[0].dtype.itemsize // 4 for unit in analysis.reductions()) or 1
    per_vector = words * lanes.vector * extent_of(analysis.pieces)
    wanted = max(RESIDENT_VECTORS * 8 // (max(lanes.vector, 4) * extent_of(analysis.pieces)), 1)
    row_threads = _row_threads(lanes.count, wanted, MAX_COLUMN_REGISTERS // per_vector, target)
    demand(row_threads, "a row's column sums do not fit in one block's registers")
    assert row_threads is not None
    rows = _rows_per_block(row_threads, RESIDENT_BLOCK_THREADS, target)
    threads = row_threads * rows
    stage = ceil_div(lanes.count, row_threads) * threads * lanes.loaded_bytes()
    scratch = SCRATCH_BYTES + (rows > 1) * threads * words * lanes.vector * 4
    resident = max(round(min(RESIDENT_THREADS, target.threads_per_sm) / threads), 1)
    while resident > 1 and resident * (2 * stage + scratch + 1024) > target.shared_per_sm:
        resident -= 1
    room = (min(target.shared_per_sm // resident - 1024, target.shared_per_block) - scratch) // stage
    demand(room >= 1, "a row does not fit in shared memory")
    stages = min(1 + ceil_div(PREFETCH_BYTES, resident * stage), room, 8)
    chosen = RowSchedule(0, lanes.vector, False, row_threads, rows, hold="shared", resident=resident, stages=stages)
    others = [replace(chosen, resident=n, stages=k) for n in (resident, resident + 1) for k in (2, 3, 4)]
    grid = min(ceil_div(extent_of(analysis.kept), rows), resident * target.sms)
    partials = 2 * grid * extent_of(analysis.swept) * words * 4
    return Choice(chosen, cost(target, analysis.bytes_moved + partials // 4, grid, 2), tuple(others))


def _across_rows(analysis: Analysis, target: Target) -> Choice:
    looped = across_rows(analysis, target, splittable=False)
    schedule = looped.schedule
    assert isinstance(schedule, ColumnSchedule)
    lanes = Lanes(analysis, analysis.kept, schedule.vector)
    each = ceil_div(extent_of(analysis.swept), schedule.depth)
    if each > clamp(MAX_HELD_BYTES // lanes.loaded_bytes(), 1, MAX_HELD_VECTORS):
        return looped
    blocks = ceil_div(lanes.count, schedule.width)
    return Choice(replace(schedule, hold=True), cost(target, analysis.bytes_moved, blocks), (schedule,))
