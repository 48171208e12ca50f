"""The pointwise scheduler: any work without a reduction.

tanh(x + bias)                              ->  flat: the domain is one run of vectors
exp(x - total[:, None]), rows of 50,257     ->  by rows: each row has its own aligned vectors
(x - mean) * scale + bias, channels last    ->  by columns: a thread loads its channels' operands once
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import extent_of, typical_extent
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ...indexing.sizes import divides
from ..analysis import Analysis, demand
from ..cost import Choice, cost
from ..loops.axes import across_axes
from ..loops.lanes import Lanes, best_lanes, widest_vector
from ..schedules import ColumnSchedule, MapSchedule, RowSchedule
from ..target import WARP, Target


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(not analysis.reductions(), "it has a reduction")
    demand(analysis.stores_agree, "its results disagree on the innermost axis")
    tuning = target.tuning.pointwise
    lanes, peel = best_lanes(analysis, analysis.axes, target, edges=True)
    threads = min(tuning.threads, target.max_threads)
    fills_the_card = lanes.typical_count >= tuning.full_waves * target.sms * target.threads_per_sm

    chosen: MapSchedule | RowSchedule | ColumnSchedule
    if by_rows := _by_rows(analysis, lanes, threads, target):
        chosen, reason = by_rows, "flat vectors would straddle rows of odd length, so each row has its own"
    elif fills_the_card and (by_columns := _by_columns(analysis, target)):
        chosen, reason = by_columns, "broadcast operands outweigh the streams, so a thread keeps its columns"
    elif fills_the_card:
        chosen = MapSchedule(vector=lanes.vector, peel=peel, threads=threads, unroll=_unroll(lanes, target))
        reason = f"the vectors fill the card, so a thread keeps up to {tuning.bytes_in_flight} bytes in flight"
    else:
        chosen = MapSchedule(vector=lanes.vector, peel=peel, threads=threads, unroll=1)
        reason = "there are too few vectors for unrolling to pay, so each thread takes one"

    others = [replace(chosen, unroll=unroll) for unroll in (1, 2, 4, 8)]
    if isinstance(chosen, MapSchedule):
        others += [replace(chosen, threads=n, unroll=unroll) for n in (256, 512) for unroll in (1, 2, 4)]
    return Choice(chosen, cost(target, analysis.bytes_moved, target.sms), tuple(others), (reason,))


def _unroll(lanes: Lanes, target: Target) -> int:
    """The vectors that a thread loads before it uses any."""
    tuning = target.tuning.pointwise
    return clamp(tuning.bytes_in_flight // lanes.loaded_bytes(), 1, tuning.max_unroll)


def _by_rows(analysis: Analysis, flat: Lanes, threads: int, target: Target) -> RowSchedule | None:
    """Tries the innermost one, two or more axes as a row, and takes the row that saves the most memory instructions."""
    tuning = target.tuning.pointwise
    best, fewest_instructions = None, tuning.row_instruction_share * flat.instructions_per_element(target)
    for inner_axes in range(1, len(analysis.axes)):
        axes = analysis.axes[-inner_axes:]
        if divides(widest_vector(analysis), extent_of(axes)) or typical_extent(axes) < tuning.min_row_elements:
            continue
        lanes, peel = best_lanes(analysis, axes, target, edges=True)
        if lanes.instructions_per_element(target) >= fewest_instructions:
            continue
        fewest_instructions = lanes.instructions_per_element(target)
        unroll = tuning.row_unroll_factor * _unroll(lanes, target)
        row_threads = clamp(next_power_of_two(ceil_div(lanes.typical_count, unroll)), WARP, threads)
        blocks = ceil_div(lanes.typical_count, row_threads * unroll)
        best = RowSchedule(
            inner_axes=inner_axes,
            vector=lanes.vector,
            peel=peel,
            row_threads=row_threads,
            rows=threads // row_threads if blocks == 1 else 1,
            unroll=unroll,
            blocks=blocks,
        )
    return best


def _by_columns(analysis: Analysis, target: Target) -> ColumnSchedule | None:
    """Where broadcast operands outweigh the streams, a thread keeps its columns and reads those operands once."""
    tuning = target.tuning.pointwise
    column_axes = across_axes(analysis)
    rows = typical_extent(analysis.axes) // typical_extent(column_axes)
    per_column = [load for load in analysis.cached_loads if load.offset.variables & {*analysis.axes[-1:]}]
    broadcast_bytes = sum(load.node.dtype.itemsize for load in per_column)
    streamed_bytes = sum(access.node.dtype.itemsize for access in analysis.streams)
    if broadcast_bytes <= streamed_bytes or analysis.piece_axes or rows < tuning.min_column_rows:
        return None
    lanes, _ = best_lanes(analysis, column_axes, target, edges=False)
    width = min(next_power_of_two(lanes.typical_count), WARP)
    depth = min(tuning.column_threads, target.max_threads) // width
    splits = ceil_div(rows, depth * tuning.column_unroll)
    return ColumnSchedule(vector=lanes.vector, width=width, depth=depth, unroll=tuning.column_unroll, splits=splits)
