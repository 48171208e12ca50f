"""The reduction scheduler: one pass, with any pointwise work before the reductions and on their results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...indexing import extent_of
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ...ir import Node
from ..analysis import Analysis, Level, demand
from ..cost import Choice, cost
from ..loops.lanes import Lanes, best_lanes, widest_vector
from ..schedules import ColumnSchedule, RowSchedule
from ..target import WARP, Target


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    demand(analysis.passes == 1, "a reduction's result is needed along the whole row")
    demand(not analysis.reductions(Level.COLUMN), "it reduces both along and across rows")
    return (along_rows if analysis.rows_are_contiguous else across_rows)(analysis, target, splittable=True)


def unroll_for(lanes: Lanes, target: Target) -> int:
    tuning = target.tuning.reduction
    return clamp(next_power_of_two(tuning.bytes_in_flight // lanes.loaded_bytes() + 1) // 2, 1, 8)


def state_words(reductions: Iterable[Node]) -> int:
    """The registers that these reductions need for one row."""
    fields = {"var": 2, "sum_exp": 2, "argmax": 3, "argmin": 3}
    return sum(fields.get(unit.op, 1) * max(unit.args[0].dtype.itemsize // 4, 1) for unit in reductions)


def _splits(blocks: int, threads: int, trips: int, target: Target, registers: int = 64) -> int:
    """Blocks for each row or column group: as many as fill the card, if the blocks so far leave much of it idle."""
    tuning = target.tuning.reduction
    wave = target.sms * max(
        min(tuning.threads_per_sm, target.threads_per_sm, target.registers_per_sm // registers) // threads, 1
    )
    return max(min(wave // blocks, trips // tuning.min_trips), 1)


def along_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    tuning = target.tuning.reduction
    lanes, peel = best_lanes(analysis, analysis.reduction_axes, edges=True)
    rows, unroll = extent_of(analysis.kept_axes), unroll_for(lanes, target)
    few = rows < target.sms
    most = min(target.max_threads if few and lanes.count < 2**15 else tuning.threads, target.max_threads)
    if lanes.count >= tuning.long_row_vectors and not few:
        most, unroll = min(2 * tuning.threads, target.max_threads), min(2 * unroll, 8)
    fewest = (
        1
        if lanes.count * lanes.loaded_bytes() <= 32
        else min(next_power_of_two(lanes.count), target.tuning.rows.min_threads)
    )
    row_threads = clamp(next_power_of_two(ceil_div(lanes.count, unroll)), fewest, most)
    per_block = max(min(tuning.min_threads, target.max_threads) // row_threads, 1)
    unroll = min(unroll, ceil_div(lanes.count, row_threads))
    blocks = ceil_div(rows, per_block)
    splits = _splits(blocks, row_threads, lanes.count // (row_threads * unroll), target) if per_block == 1 else 1
    if not splittable:
        splits = min(next_power_of_two(splits + 1) // 2, target.max_cluster)
    chosen = RowSchedule(0, lanes.vector, peel, row_threads, per_block, unroll, splits)
    others = [replace(chosen, row_threads=n, rows=1, unroll=u) for n in (128, 256, 512, 1024) for u in (2, 4, 8)]
    others += [replace(chosen, blocks=splits * 2)] * (splits > 1)
    launches = 1 + (splittable and splits > 1)
    return Choice(chosen, cost(target, _traffic(analysis), blocks * splits, launches), tuple(others))


def across_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    tuning = target.tuning.reduction
    lanes, _ = best_lanes(analysis, analysis.kept_axes, edges=False)
    length, unroll = extent_of(analysis.reduction_axes), unroll_for(lanes, target)
    threads = min(tuning.threads, target.max_threads)
    # Few columns go to narrow blocks, a cache line wide, which leaves fewer partials or none. Short sums need no depth.
    plenty = lanes.count >= (8 * WARP if splittable else WARP * target.sms)
    width = WARP if plenty else min(8 * widest_vector(analysis) // lanes.vector, WARP)
    width = min(next_power_of_two(lanes.count), max(width, threads // next_power_of_two(ceil_div(length, unroll))))
    depth = threads // width
    unroll = min(unroll, next_power_of_two(ceil_div(length, depth)))
    blocks = ceil_div(lanes.count, width)
    cached = sum(load.node.dtype.itemsize for load in analysis.loads if load not in analysis.streams)
    held = unroll * lanes.loaded_bytes() + (cached + 4 * state_words(analysis.reductions())) * lanes.vector
    registers = tuning.base_registers + held // 4
    splits = _splits(blocks, threads, length // (depth * unroll), target, registers) if splittable else 1
    chosen = ColumnSchedule(lanes.vector, width, depth, unroll, splits)
    others = [replace(chosen, unroll=u, splits=max(splits * k // 2, 1)) for u in (2, 4, 8) for k in (1, 2, 4)]
    # An odd count of columns leaves narrow vectors, and then the instructions cost more than the bytes.
    issued = int(
        target.tuning.cost.instruction_bytes
        * lanes.instructions_along(analysis.reduction_axes)
        * extent_of(analysis.axes)
    )
    traffic = max(_traffic(analysis), issued)
    saturated = blocks * splits * threads / min(tuning.saturating_threads, target.threads_per_sm)
    return Choice(chosen, cost(target, traffic, saturated, 1 + (splits > 1)), tuple(others))


def _traffic(analysis: Analysis) -> int:
    return analysis.bytes_moved + (analysis.passes - 1) * analysis.bytes_of(analysis.loads)
