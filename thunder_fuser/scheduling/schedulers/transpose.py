"""The transpose scheduler: pointwise work whose operands are contiguous along another axis than its results.

a + b.T  ->  a block reads a square tile of b along b's rows into shared memory,
             then reads a and writes the result along their own rows
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import extent_of
from ...indexing.sizes import common_divisor, typical
from ..analysis import Analysis, demand
from ..cost import Choice, cost
from ..loops.axes import tile_axes
from ..loops.lanes import widest_vector
from ..schedules import TileSchedule
from ..target import Target


def schedule(analysis: Analysis, target: Target) -> Choice:
    tuning = target.tuning.transpose
    demand(not analysis.reductions(), "it has a reduction")
    demand(not analysis.piece_axes, "its axes are split into pieces")
    demand(analysis.problem.settings.expr_simplify, "tiles need simplified indices")
    runs = list(map(extent_of, tile_axes(analysis)))
    written_run, read_run = map(typical, runs)
    demand(min(written_run, read_run) >= tuning.min_run, f"a contiguous run is shorter than {tuning.min_run} elements")
    demand(analysis.stores_agree, "its results disagree on the innermost axis")

    # Whole vectors have to fit both runs.
    vector = common_divisor(widest_vector(analysis), tuning.max_vector, *runs)
    threads = tuning.threads_with_broadcasts if analysis.cached_loads else tuning.threads
    tile = TileSchedule(vector=vector, threads=min(threads, target.max_threads))
    tile_bytes = tile.edge**2 * sum(load.node.dtype.itemsize for load in analysis.streamed_loads)
    demand(tile_bytes <= target.shared_per_block, "its tiles do not fit in shared memory")
    others = tuple(replace(tile, threads=threads) for threads in (64, 128, 256, 512))
    reason = f"an operand has runs of {read_run:,} elements across the results' runs of {written_run:,}"
    return Choice(tile, cost(target, analysis.bytes_moved, target.sms), others, (reason,))
