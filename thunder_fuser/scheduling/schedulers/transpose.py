"""The transpose scheduler: pointwise work whose operands are contiguous along another axis than its results."""

from __future__ import annotations

import math
from dataclasses import replace

from ...indexing import extent_of
from ..analysis import Analysis, demand, inner_axis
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
    written, read = map(extent_of, tile_axes(analysis))
    demand(min(written, read) >= tuning.min_run, f"a contiguous run is shorter than {tuning.min_run} elements")
    inner = {inner_axis(store, analysis.axes) for store in analysis.stores}
    demand(len(inner) <= 1, "its results disagree on the innermost axis")
    tile = TileSchedule(math.gcd(widest_vector(analysis), 8, written, read), min(tuning.threads, target.max_threads))
    tile_bytes = tile.edge**2 * sum(load.node.dtype.itemsize for load in analysis.loads if load in analysis.streams)
    demand(tile_bytes <= target.shared_per_block, "its tiles do not fit in shared memory")
    others = tuple(replace(tile, threads=threads) for threads in (64, 128, 256, 512))
    return Choice(tile, cost(target, analysis.bytes_moved, target.sms), others)
