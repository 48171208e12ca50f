"""The reduction scheduler: one pass, with any pointwise work before the reductions and on their results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..indexing import extent_of
from ..ir import Node
from .analysis import Analysis, Level
from .cost import INSTRUCTION_BYTES, Choice, cost
from .lanes import Lanes, best_lanes, widest_vector
from .row_threads import MIN_ROW_THREADS
from .schedules import ColumnSchedule, RowSchedule, ceil_div, clamp, demand, power_of_two
from .target import WARP, Target

# Tuned on an H100.
BYTES_IN_FLIGHT = 64  # For each thread.
THREADS = 256
MIN_THREADS = 128
LONG_ROW_VECTORS = 6144  # From here on, twice the threads with twice the bytes in flight are a little faster.
THREADS_PER_SM = 1024  # A split grid is one wave of this many, or of as many as its registers allow.
BASE_REGISTERS = 20  # For indices and temporaries.
SATURATING_THREADS = 512  # With fewer, an SM has too few loads in flight to draw what the cost model assumes.
MIN_TRIPS = 4  # Each block of a split grid loops at least this often, or the second launch would not pay.


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    demand(analysis.passes == 1, "a reduction's result is needed along the whole row")
    demand(not analysis.reductions(Level.COLUMN), "it reduces both along and across rows")
    return (along_rows if analysis.rows_are_contiguous else across_rows)(analysis, target, splittable=True)


def unroll_for(lanes: Lanes) -> int:
    return clamp(power_of_two(BYTES_IN_FLIGHT // lanes.loaded_bytes() + 1) // 2, 1, 8)


def state_words(reductions: Iterable[Node]) -> int:
    """The registers that these reductions need for one row."""
    fields = {"var": 2, "sum_exp": 2, "argmax": 3, "argmin": 3}
    return sum(fields.get(unit.op, 1) * max(unit.args[0].dtype.itemsize // 4, 1) for unit in reductions)


def _splits(blocks: int, threads: int, trips: int, target: Target, registers: int = 64) -> int:
    """Blocks for each row or column group: as many as fill the card, if the blocks so far leave much of it idle."""
    wave = target.sms * max(
        min(THREADS_PER_SM, target.threads_per_sm, target.registers_per_sm // registers) // threads, 1
    )
    return max(min(wave // blocks, trips // MIN_TRIPS), 1)


def along_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    lanes, peel = best_lanes(analysis, analysis.swept, edges=True)
    rows, unroll = extent_of(analysis.kept), unroll_for(lanes)
    few = rows < target.sms
    most = min(target.max_threads if few and lanes.count < 2**15 else THREADS, target.max_threads)
    if lanes.count >= LONG_ROW_VECTORS and not few:
        most, unroll = min(2 * THREADS, target.max_threads), min(2 * unroll, 8)
    fewest = 1 if lanes.count * lanes.loaded_bytes() <= 32 else min(power_of_two(lanes.count), MIN_ROW_THREADS)
    row_threads = clamp(power_of_two(ceil_div(lanes.count, unroll)), fewest, most)
    per_block = max(min(MIN_THREADS, target.max_threads) // row_threads, 1)
    unroll = min(unroll, ceil_div(lanes.count, row_threads))
    blocks = ceil_div(rows, per_block)
    splits = _splits(blocks, row_threads, lanes.count // (row_threads * unroll), target) if per_block == 1 else 1
    if not splittable:
        splits = min(power_of_two(splits + 1) // 2, target.max_cluster)
    chosen = RowSchedule(0, lanes.vector, peel, row_threads, per_block, unroll, splits)
    others = [replace(chosen, row_threads=n, rows=1, unroll=u) for n in (128, 256, 512, 1024) for u in (2, 4, 8)]
    others += [replace(chosen, blocks=splits * 2)] * (splits > 1)
    launches = 1 + (splittable and splits > 1)
    return Choice(chosen, cost(target, _traffic(analysis), blocks * splits, launches), tuple(others))


def across_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    lanes, _ = best_lanes(analysis, analysis.kept, edges=False)
    length, unroll = extent_of(analysis.swept), unroll_for(lanes)
    threads = min(THREADS, target.max_threads)
    # Few columns go to narrow blocks, a cache line wide, which leaves fewer partials or none. Short sums need no depth.
    plenty = lanes.count >= (8 * WARP if splittable else WARP * target.sms)
    width = WARP if plenty else min(8 * widest_vector(analysis) // lanes.vector, WARP)
    width = min(power_of_two(lanes.count), max(width, threads // power_of_two(ceil_div(length, unroll))))
    depth = threads // width
    unroll = min(unroll, power_of_two(ceil_div(length, depth)))
    blocks = ceil_div(lanes.count, width)
    cached = sum(load.node.dtype.itemsize for load in analysis.loads if load not in analysis.streams)
    held = unroll * lanes.loaded_bytes() + (cached + 4 * state_words(analysis.reductions())) * lanes.vector
    registers = BASE_REGISTERS + held // 4
    splits = _splits(blocks, threads, length // (depth * unroll), target, registers) if splittable else 1
    chosen = ColumnSchedule(lanes.vector, width, depth, unroll, splits)
    others = [replace(chosen, unroll=u, splits=max(splits * k // 2, 1)) for u in (2, 4, 8) for k in (1, 2, 4)]
    # An odd count of columns leaves narrow vectors, and then the instructions cost more than the bytes.
    issued = int(INSTRUCTION_BYTES * lanes.instructions_along(analysis.swept) * extent_of(analysis.axes))
    traffic = max(_traffic(analysis), issued)
    saturated = blocks * splits * threads / min(SATURATING_THREADS, target.threads_per_sm)
    return Choice(chosen, cost(target, traffic, saturated, 1 + (splits > 1)), tuple(others))


def _traffic(analysis: Analysis) -> int:
    return analysis.bytes_moved + (analysis.passes - 1) * analysis.bytes_of(analysis.loads)
