"""The pointwise scheduler: any work without a reduction."""

from __future__ import annotations

from dataclasses import replace

from ...indexing import extent_of
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ..analysis import Analysis, demand, inner_axis
from ..cost import Choice, cost
from ..loops.axes import across_axes
from ..loops.lanes import Lanes, best_lanes, widest_vector
from ..schedules import ColumnSchedule, MapSchedule, RowSchedule
from ..target import WARP, Target


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(not analysis.reductions(), "it has a reduction")
    inner = {inner_axis(store, analysis.axes) for store in analysis.stores}
    demand(len(inner) <= 1, "its results disagree on the innermost axis")
    lanes, peel = best_lanes(analysis, analysis.axes, edges=True)
    threads = min(target.tuning.pointwise.threads, target.max_threads)
    # Unrolling pays only once every SM is full.
    plenty = lanes.count >= 2 * target.sms * target.threads_per_sm
    flat = MapSchedule(lanes.vector, peel, threads, _unroll(lanes, target) if plenty else 1)
    chosen = _by_rows(analysis, lanes, threads, target) or (plenty and _by_columns(analysis, target)) or flat
    others = [replace(chosen, unroll=unroll) for unroll in (1, 2, 4, 8)]
    if chosen is flat:
        others += [replace(flat, threads=n, unroll=unroll) for n in (256, 512) for unroll in (1, 2, 4)]
    return Choice(chosen, cost(target, analysis.bytes_moved, target.sms), tuple(others))


def _unroll(lanes: Lanes, target: Target) -> int:
    return clamp(target.tuning.pointwise.bytes_in_flight // lanes.loaded_bytes(), 1, 8)


def _by_rows(analysis: Analysis, flat: Lanes, threads: int, target: Target) -> RowSchedule | None:
    """Where flat vectors would straddle rows of odd length, each row gets vectors of its own."""
    best, fewest = None, 0.7 * flat.instructions_per_element()
    for count in range(1, len(analysis.axes)):
        axes = analysis.axes[-count:]
        if extent_of(axes) % widest_vector(analysis) == 0 or extent_of(axes) < 8 * WARP:
            continue
        lanes, peel = best_lanes(analysis, axes, edges=True)
        if lanes.instructions_per_element() < fewest:
            fewest, unroll = lanes.instructions_per_element(), 2 * _unroll(lanes, target)
            row_threads = clamp(next_power_of_two(ceil_div(lanes.count, unroll)), WARP, threads)
            blocks = ceil_div(lanes.count, row_threads * unroll)
            rows = threads // row_threads if blocks == 1 else 1
            best = RowSchedule(count, lanes.vector, peel, row_threads, rows, unroll, blocks)
    return best


def _by_columns(analysis: Analysis, target: Target) -> ColumnSchedule | None:
    """Where broadcast operands outweigh the streams, a thread keeps its columns and reads those operands once."""
    across = across_axes(analysis)
    along = extent_of(analysis.axes) // extent_of(across)
    cached = [a for a in analysis.loads if a not in analysis.streams and a.offset.variables & {*analysis.axes[-1:]}]
    heavy = sum(a.node.dtype.itemsize for a in cached) > sum(a.node.dtype.itemsize for a in analysis.streams)
    if not heavy or analysis.piece_axes or along < WARP:
        return None
    lanes, _ = best_lanes(analysis, across, edges=False)
    width = min(next_power_of_two(lanes.count), WARP)
    depth = min(target.tuning.pointwise.column_threads, target.max_threads) // width
    unroll = target.tuning.pointwise.column_unroll
    return ColumnSchedule(lanes.vector, width, depth, unroll, ceil_div(along, depth * unroll))
