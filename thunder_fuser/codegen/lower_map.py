"""Lowers flat pointwise work. Several independent parts can share the launch, each with its own range of blocks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import MapSchedule
from .emitter import Emitter
from .kernel_ir import If, Kernel
from .resources import Resources
from .row_cover import RowCover
from .work import Work, stores_of


def lower_map(parts: Sequence[tuple[Analysis, MapSchedule]], resources: Resources) -> list[Kernel]:
    first_analysis, first_schedule = parts[0]
    em, threads = Emitter(resources, first_analysis.problem.settings.expr_simplify), first_schedule.threads
    em.define("thread", "threadIdx.x")
    block = "part" if len(parts) == 1 else "block"
    em.define(block, "gridDim.x - 1 - blockIdx.x" if first_schedule.backwards else "blockIdx.x")
    grid, start = 0, ""
    for number, (analysis, schedule) in enumerate(parts, 1):
        lanes = Lanes(analysis, analysis.axes, schedule.vector, schedule.peel)
        blocks = ceil_div(lanes.count, threads * schedule.unroll)
        grid += blocks
        stop = resources.size("end", grid) if number < len(parts) else ""
        tests = [f"block >= {start}"] * bool(start) + [f"block < {stop}"] * bool(stop)
        with em.inside(If(" && ".join(tests)), sealed=True) if tests else nullcontext():
            if tests:
                em.define("part", f"block - {start}" if start else "block")
            for sweep in RowCover(em, analysis, lanes, {}, threads, schedule.unroll, blocks, has_parts=True).sweeps:
                sweep.stream(Work(stores_of(analysis, Level.FULL, sweep.places)))
        start = stop
    return [resources.finish(em.scope.body, grid, threads)]
