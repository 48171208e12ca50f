"""The transpose scheduler: pointwise work whose operands are contiguous along another axis than its results."""

from __future__ import annotations

import math
from dataclasses import replace

from ..indexing import extent_of
from .analysis import Analysis, inner_axis
from .cost import Choice, cost
from .lanes import widest_vector
from .schedules import TileSchedule, demand, tile_axes
from .target import Target

MIN_RUN = 16  # With shorter runs most of a tile would be empty, and the caches do as well.
THREADS = 128  # Tuned on an H100.


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(not analysis.reductions(), "it has a reduction")
    demand(not analysis.pieces, "its axes are split into pieces")
    demand(analysis.problem.settings.expr_simplify, "tiles need simplified indices")
    written, read = map(extent_of, tile_axes(analysis))
    demand(min(written, read) >= MIN_RUN, f"a contiguous run is shorter than {MIN_RUN} elements")
    inner = {inner_axis(store, analysis.axes) for store in analysis.stores}
    demand(len(inner) <= 1, "its results disagree on the innermost axis")
    tile = TileSchedule(math.gcd(widest_vector(analysis), 8, written, read), min(THREADS, target.max_threads))
    tile_bytes = tile.edge**2 * sum(load.node.dtype.itemsize for load in analysis.loads if load in analysis.streams)
    demand(tile_bytes <= target.shared_per_block, "its tiles do not fit in shared memory")
    others = tuple(replace(tile, threads=threads) for threads in (64, 128, 256, 512))
    return Choice(tile, cost(target, analysis.bytes_moved, target.sms), others)
