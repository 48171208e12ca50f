"""Lowers a MapSchedule: the whole domain is one long row, of which each block takes one batch of vectors.

Several independent maps can share the launch. Each then has its own range of blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..indexing import Var
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import MapSchedule
from .builder import Kernel, KernelBuilder
from .holding import emit_streamed
from .kernel_ir.expressions import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX, Expression
from .row_cover import RowCover, RowThreads
from .work import Work, stores_of


def lower_map(maps: Sequence[tuple[Analysis, MapSchedule]], builder: KernelBuilder) -> list[Kernel]:
    """The first map's schedule gives the block size and the direction for all."""
    _, first = maps[0]
    thread = builder.define("thread", THREAD_INDEX)
    block = GRID_SIZE - 1 - BLOCK_INDEX if first.backwards else BLOCK_INDEX
    if len(maps) > 1:
        block = builder.define("block", block)
    grid = 0
    start: Expression | None = None  # The first map's blocks have no lower bound, and the last one's no upper bound.
    for number, (analysis, schedule) in enumerate(maps, 1):
        lanes = Lanes(analysis, analysis.axes, schedule.vector, schedule.peel)
        part = Var("part", ceil_div(lanes.count, first.threads * schedule.unroll))
        grid += part.extent
        end = builder.size("end", grid) if number < len(maps) else None
        with builder.when(None if start is None else block >= start, None if end is None else block < end, sealed=True):
            builder.define_index(part, block if start is None else block - start)
            cover = RowCover(builder, analysis, lanes, {}, RowThreads(first.threads, thread, part), schedule.unroll)
            for loop in cover.loops:
                emit_streamed(loop, Work(stores_of(analysis, Level.FULL, loop.pieces)))
        start = end
    return [builder.finish(grid, first.threads)]
