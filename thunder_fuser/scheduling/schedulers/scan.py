"""The scan scheduler: kernels with a scan, and any reductions of the same rows.

    cumsum(x, -1), x of [8192, 50000]          ->  a block walks along each row, and carries its total
    cumsum(softmax(x), -1), x of [256, 128256] ->  a cluster holds each row in registers
    cumsum(x, 1), x of [8, 4096, 1024]         ->  a block walks down a few neighbouring rows

The threads take one batch of a row at a time. They join their totals once, and then each finishes its own elements.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...indexing import typical_extent
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ..analysis import Analysis, Level, demand
from ..cost import Choice, cost
from ..loops.lanes import Lanes, best_lanes
from ..schedules import ColumnSchedule, RowSchedule
from ..target import WARP, Target
from .reduction import column_lanes, streamed_traffic
from .row_threads import row_threads_for, rows_per_block


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.scans, "it has no scan")
    demand(not analysis.reductions(Level.CHUNK), "it also sums neighbours")
    return _along_rows(analysis, target) if analysis.rows_are_contiguous else _across_rows(analysis, target)


def _vector_bytes(lanes: Lanes) -> int:
    """The registers that one vector takes: its loads, and the operand of each scan."""
    return lanes.loaded_bytes() + lanes.vector * sum(scan.dtype.itemsize for scan in lanes.analysis.scans)


def _along_rows(analysis: Analysis, target: Target) -> Choice:
    tuning, rows = target.tuning.scan, typical_extent(analysis.kept_axes)
    lanes, peel = best_lanes(analysis, analysis.reduction_axes, target, edges=True)
    most = clamp(tuning.max_held_bytes // _vector_bytes(lanes), 1, target.tuning.normalization.max_held_vectors)
    wanted = clamp(tuning.row_elements // lanes.vector, 1, most)
    has_few_rows = rows < tuning.few_rows_per_sm * target.sms
    must_hold = has_few_rows or analysis.passes > 1
    most_threads = min(target.tuning.rows.max_threads if must_hold else tuning.threads, target.max_threads)

    blocks = (
        min(next_power_of_two(ceil_div(lanes.typical_count, most * most_threads)), target.max_cluster)
        if must_hold
        else 1
    )
    if blocks > 1 and analysis.passes > 1:  # Its states need registers too, which a large block has too few of.
        most, most_threads = 2 * most, most_threads // 2
    row_threads = row_threads_for(ceil_div(lanes.typical_count, blocks), wanted, most, target, most_threads)
    by_rows = partial(RowSchedule, inner_axes=0, vector=lanes.vector, peel=peel)
    if row_threads:
        block_rows = (
            rows_per_block(row_threads, target.tuning.normalization.block_threads, target) if blocks == 1 else 1
        )
        chosen = by_rows(row_threads=row_threads, rows=block_rows, hold="registers", blocks=blocks)
        traffic = analysis.bytes_moved + lanes.wasted_bytes(target)
        why = f"a row fits in the registers of {blocks * row_threads} threads"
    else:
        chosen = by_rows(row_threads=most_threads, rows=1, unroll=most if has_few_rows else wanted)
        traffic = streamed_traffic(lanes, target)
        why = "a block walks along each row, and carries the scan from batch to batch"
    walking = replace(chosen, rows=1, blocks=1, hold="none")
    others = tuple(replace(walking, row_threads=n, unroll=u) for n in (128, 256, 512, 1024) for u in (1, 2, 4))
    return Choice(chosen, cost(target, traffic, ceil_div(rows, chosen.rows) * chosen.blocks), others, (why,))


def _across_rows(analysis: Analysis, target: Target) -> Choice:
    tuning, lanes, length = target.tuning.scan, column_lanes(analysis, target), typical_extent(analysis.reduction_axes)
    threads = min(tuning.threads, target.max_threads)
    most = clamp(tuning.max_held_bytes // _vector_bytes(lanes), 1, target.tuning.reduction.max_unroll)
    unroll = clamp(tuning.column_elements // lanes.vector, 1, min(most, next_power_of_two(length)))
    element_bytes = max((access.node.dtype.itemsize for access in analysis.streams), default=4)
    narrowest = clamp(tuning.min_width_bytes // (lanes.vector * element_bytes), 1, WARP)
    width = clamp(next_power_of_two(lanes.typical_count // (tuning.blocks_per_sm * target.sms)), narrowest, threads)
    width = min(
        max(width, threads // next_power_of_two(ceil_div(length, unroll))), next_power_of_two(lanes.typical_count)
    )
    chosen = ColumnSchedule(vector=lanes.vector, width=width, depth=threads // width, unroll=unroll)
    others = tuple(replace(chosen, width=w, depth=n // w) for w in (4, 8, 32) for n in (128, 256, 512))
    why = f"rows are not contiguous, so a block walks down {width * lanes.vector} of them side by side"
    return Choice(
        chosen, cost(target, streamed_traffic(lanes, target), ceil_div(lanes.typical_count, width)), others, (why,)
    )
