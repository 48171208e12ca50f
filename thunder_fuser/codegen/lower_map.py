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
from .phases import pass_phase
from .row_cover import RowCover, RowThreads
from .shared_launch import each_part
from .work import Work, stores_of


def lower_map(maps: Sequence[tuple[Analysis, MapSchedule]], builder: KernelBuilder) -> list[Kernel]:
    """The first map's schedule gives the block size and the direction for all."""
    _, first = maps[0]
    thread = builder.define("thread", THREAD_INDEX)
    lanes = [lanes_of(*each) for each in maps]
    grids = [batches_of(own, first.threads, schedule) for own, (_, schedule) in zip(lanes, maps, strict=True)]
    for at, block in enumerate(each_part(builder, block_number(first), grids)):
        builder.define_index(part := Var("part", grids[at]), block)
        emit_map(builder, *maps[at], lanes[at], RowThreads(first.threads, thread, part, cover_any_row=True))
    return [builder.finish(sum(grids), first.threads)]


def block_number(schedule: MapSchedule) -> Expression:
    return GRID_SIZE - 1 - BLOCK_INDEX if schedule.backwards else BLOCK_INDEX


def lanes_of(analysis: Analysis, schedule: MapSchedule) -> Lanes:
    return Lanes(analysis, analysis.axes, schedule.vector, schedule.peel)


def batches_of(lanes: Lanes, threads: int, schedule: MapSchedule) -> int:
    return ceil_div(lanes.count, threads * schedule.unroll)


def emit_map(
    builder: KernelBuilder, analysis: Analysis, schedule: MapSchedule, lanes: Lanes, threads: RowThreads
) -> None:
    """The work on the batch that `threads.part` numbers."""
    builder.streams_stores = analysis.has_op("take")  # A row of a table may be taken again.
    loops = RowCover(builder, analysis, lanes, {}, threads, schedule.unroll).loops
    with builder.phase(pass_phase(0)):
        for loop in loops:
            emit_streamed(loop, Work(stores_of(analysis, Level.FULL, loop.pieces)))
