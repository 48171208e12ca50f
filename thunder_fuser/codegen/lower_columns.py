"""Lowers a ColumnSchedule: vectors run across the rows, so each lane belongs to a reduction of its own.

A block has `width` x `depth` threads. Neighbouring threads take neighbouring vectors, and the `depth` threads with the
same vector take turns at the steps along the other axes. If `splits` blocks share those steps, each stores its states
as partial results, and a second kernel joins them.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div
from ..indexing.sizes import always_at_least, is_static, upper
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.axes import across_axes
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import ColumnSchedule
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .indices import placeholder
from .kernel_ir.expressions import BLOCK_INDEX, THREAD_INDEX, Expression, Variable
from .kernel_plan import Buffer
from .lower_finish import allocate_column_scratch, lower_finish
from .phases import STORES, barrier_phase
from .row_kernel import define_with_spares
from .row_passes import RowPasses
from .scans import ColumnScans
from .states import State, states_of
from .thread_loop import Positions, ThreadLoop
from .work import Work, emit_work, stores_of


def lower_columns(analysis: Analysis, schedule: ColumnSchedule, builder: KernelBuilder) -> list[Kernel]:
    width, depth, splits = schedule.width, schedule.depth, schedule.splits
    across = across_axes(analysis)
    along = tuple(axis for axis in analysis.axes if axis not in across)
    lanes, step = Lanes(analysis, across, schedule.vector), Var("step", extent_of(along))
    groups = ceil_div(lanes.count, width)
    count = ceil_div(upper(step.extent), depth * splits) if schedule.hold else schedule.unroll  # Steps in a batch.
    per_trip, is_split = depth * count * splits, splits > 1
    takes_one_trip = always_at_least(per_trip, step.extent)
    if takes_one_trip and is_split and not is_static(step.extent):
        splits = ceil_div(step.extent, depth * count)  # The schedule's number is that for the largest size.
    builder.widen_index(2 * groups * width * schedule.vector * splits)
    builder.widen_index(2 * (step.extent + per_trip))
    vectors, steps = builder.size("vectors", lanes.count), builder.size("steps", step.extent)

    block = builder.define("block", BLOCK_INDEX)
    thread = builder.define("thread", THREAD_INDEX)
    group: Expression = block
    # A scan needs each thread's steps to be neighbours. Otherwise neighbouring threads take turns.
    first_step, between_steps = (thread // width * count, 1) if analysis.scans else (thread // width, depth)
    part = None
    if is_split:
        group_count = builder.size("groups", groups)
        part = builder.define("part", block // group_count)
        group, first_step = block % group_count, part * (depth * count) + first_step
    chosen, active = define_with_spares(builder, group * width + thread % width, vectors)
    position = builder.define_index(lanes.position, chosen)
    builder.define_axes(lanes.position, across)

    stride = None if takes_one_trip else builder.size("stride", per_trip, dynamic=is_split)
    may_reverse = not analysis.scans and not analysis.reductions(Level.CHUNK)
    reverse = (lambda counted: steps - 1 - counted) if schedule.backwards and may_reverse else None
    positions = Positions(
        step, along, first_step, between_steps, count, steps, ragged=True, stride=stride, relocate=reverse
    )
    axis_values = builder.axis_values(lanes.element, across) | builder.axis_values(step.expr, along)
    loop = ThreadLoop.over(builder, analysis, lanes, positions, axis_values)
    accumulators = _emit_passes(analysis, schedule, loop, active)

    # The first threads of the block's depth now have the results of their columns.
    partials: dict[State, Buffer] = {}
    if part is not None and accumulators:
        at = (part * vectors + position) * schedule.vector
        with builder.phase(STORES), builder.when(thread < width, active):
            for state, accumulator in accumulators.items():
                partials[state] = builder.memory.workspace(splits * lanes.extent * state.nbytes)
                pointer = builder.parameters.workspace(partials[state], written=True)
                builder.run(intrinsics.store_partial(pointer, at, accumulator))
    elif stores := stores_of(analysis, Level.ROW, loop.pieces[:1]):
        with builder.when(thread < width, active, sealed=True):
            emit_work(builder, lanes, Work(stores))
    kernels = [builder.finish(groups * splits, width * depth)]
    if partials:
        kernels.append(lower_finish(analysis, Level.ROW, across, partials, splits, builder))
    return kernels


def _emit_passes(
    analysis: Analysis, schedule: ColumnSchedule, loop: ThreadLoop, active: Expression
) -> dict[State, Variable]:
    builder, lane = loop.builder, loop.lanes.lane
    accumulators = {
        s: builder.reserve(s.name, s.type_for(schedule.vector)) for s in states_of(analysis) if s.level is Level.ROW
    }
    passes = RowPasses(analysis, loop, [loop], accumulators, ColumnScans(schedule.width, schedule.depth))
    if schedule.hold:
        passes.hold_in_registers(loop)
    passes.declare_accumulators()
    depth_join = _DepthJoin(builder, schedule, to_everyone=analysis.passes > 1)
    for pass_index in range(analysis.passes):
        fed = passes.emit(pass_index, active)
        if fed and schedule.depth > 1:
            with builder.phase(barrier_phase(pass_index)):
                depth_join.emit(fed)
                builder.end_phase_with(*fed.values())
        for state, accumulator in fed.items():
            builder.results |= state.results(accumulator[placeholder(lane)] if lane else accumulator)
    return accumulators


class _DepthJoin:
    """Joins the states of the threads that share a vector. Joins of the same size share their scratch memory."""

    def __init__(self, builder: KernelBuilder, schedule: ColumnSchedule, *, to_everyone: bool) -> None:
        self._builder, self._schedule, self._to_everyone = builder, schedule, to_everyone
        self._scratches: dict[int, Expression] = {}

    def emit(self, fed: Mapping[State, Variable]) -> None:
        builder, width, depth = self._builder, self._schedule.width, self._schedule.depth
        sizes = [state.nbytes * self._schedule.vector for state in fed]
        # All states share one barrier, unless that would take too much of the block's shared memory.
        most_bytes = builder.target.shared_per_block // builder.target.tuning.lowering.column_scratches_per_block
        if sum(sizes) * width * depth <= most_bytes:
            batches, nbytes = [list(fed.values())], sum(sizes)
        else:
            batches, nbytes = [[accumulator] for accumulator in fed.values()], max(sizes)
        for batch in batches:
            if nbytes in self._scratches:
                builder.run(intrinsics.sync_block())  # Some threads may still be reading it.
            else:
                self._scratches[nbytes] = allocate_column_scratch(builder, width, depth, nbytes)
            scratch = self._scratches[nbytes]
            builder.run(intrinsics.reduce_column(width, depth, scratch, batch, to_everyone=self._to_everyone))
