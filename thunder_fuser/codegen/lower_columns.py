"""Lowers a ColumnSchedule: vectors run across the rows, so each lane belongs to a reduction of its own."""

from __future__ import annotations

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.axes import across_axes
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import ColumnSchedule
from .emitter import Emitter
from .kernel_ir import Declare, Do, If, Kernel, Let
from .lower_finish import column_scratch, lower_finish
from .resources import Resources
from .row_passes import run_passes, works_of
from .states import State, states_of
from .sweep import Sweep, Walk
from .work import Work, emit_work, stores_of


def lower_columns(analysis: Analysis, schedule: ColumnSchedule, resources: Resources) -> list[Kernel]:
    em = Emitter(resources, analysis.problem.settings.expr_simplify)
    across = across_axes(analysis)
    along = tuple(axis for axis in analysis.axes if axis not in across)
    width, depth, vector, splits = schedule.width, schedule.depth, schedule.vector, schedule.splits
    lanes, step = Lanes(analysis, across, vector), Var("step", extent_of(along))
    groups = ceil_div(lanes.count, width)
    count = ceil_div(step.extent, depth * splits) if schedule.hold else schedule.unroll
    resources.reach(2 * max(groups * width * vector * splits, step.extent + depth * count * splits))

    vectors, steps = resources.size("vectors", lanes.count), resources.size("steps", step.extent)
    em.define("block", "blockIdx.x")
    em.define("thread", "threadIdx.x")
    group, first = "block", f"thread / {width}"
    if splits > 1:
        groups_code = resources.size("groups", groups)
        em.define("part", f"block / {groups_code}")
        group, first = f"block % {groups_code}", f"part * {depth * count} + {first}"
    em.define("turn", f"{group} * {width} + thread % {width}")
    em.add(Let("const bool", "active", f"turn < {vectors}"))
    # Spare threads repeat the last columns, since shuffles and barriers need them.
    em.define(lanes.position, f"active ? turn : {vectors} - 1")
    em.spell_out(lanes.position, across)

    batch = depth * count * splits
    stride = resources.size("stride", batch, dynamic=splits > 1) if batch < step.extent else None
    relocate = (lambda n: f"{steps} - 1 - {n}") if schedule.backwards else None
    values = em.axis_values(lanes.element, across) | em.axis_values(step.expr, along)
    sweep = Sweep(em, analysis, lanes, Walk(step, along, first, depth, count, steps, True, stride, relocate), values)
    states = states_of(analysis, resources)
    works = works_of(sweep, states, across=True, active="active")
    if schedule.hold:
        sweep.load_into_registers(works)
        sweep.keep_between(works)
    for state in states:
        em.add(Declare(state.type_for(vector), state.name))

    def combine(fed: list[State]) -> None:
        everyone = "true" if analysis.passes > 1 else "false"
        # One state at a time if all at once would need more shared memory than a block should take.
        nbytes = vector * sum(state.nbytes for state in fed)
        batches = [fed] if nbytes * width * depth <= resources.target.shared_per_block // 4 else [[s] for s in fed]
        size = max(vector * sum(state.nbytes for state in together) for together in batches)
        scratch = scratches.setdefault(size, "") or column_scratch(resources, width, depth, size)
        for together in batches if depth > 1 else ():
            if scratches[size]:
                em.add(Do("sync_block()"))
            scratches[size] = scratch
            em.add(Do(f"reduce_column<{width}, {depth}, {everyone}>({scratch}, {', '.join(s.name for s in together)})"))
        for state in fed:
            em.results |= state.results_of(state.name + "[e]" * (vector > 1))

    scratches: dict[int, str] = {}
    run_passes(em, [(sweep, works)], states, schedule.hold, combine)
    partials = {s: resources.memory.workspace(splits * lanes.extent * s.nbytes) for s in states if splits > 1}
    stores = [] if partials else stores_of(analysis, Level.ROW, sweep.places[:1])
    if partials or stores:
        with em.inside(If(f"thread < {width} && active"), sealed=True):
            for state, buffer in partials.items():
                place = f"{resources.pointer(buffer, written=True)}, (part * {vectors} + i) * {vector}"
                em.add(Do(f"store_partial<{vector}>({place}, {state.name})"))
            if stores:
                emit_work(em, lanes, Work(stores))
    kernels = [resources.finish(em.scope.body, groups * splits, width * depth)]
    return [*kernels, lower_finish(analysis, Level.ROW, across, partials, splits, resources)] if partials else kernels
