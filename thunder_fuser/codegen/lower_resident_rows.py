"""Lowers a ResidentRowSchedule: a grid that fits on the card at once strides over all the rows.

    prefetch the first groups of rows
    for (group = block; group < groups; group += blocks) {
      prefetch a later group
      the passes over this group, the last of which adds to the column sums
    }
    store the column sums as partial results, for a second kernel to join

A thread has the same columns in every row, so it keeps their sums in registers. That is the form of a norm's backward.
If each sample has sums of its own, as for a modulated norm, the blocks take turns at the samples and stay with theirs.
"""

from __future__ import annotations

from ..indexing import Var
from ..indexing.integers import ceil_div
from ..indexing.sizes import typical
from ..scheduling.analysis import Analysis, Level
from ..scheduling.schedulers.resident import blocks_per_sample
from ..scheduling.schedules import ResidentRowSchedule
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .cluster import Cluster
from .holding import SharedSlots
from .kernel_ir.expressions import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX, Expression, Variable, call
from .kernel_ir.statements import Comment, Declare, Increment
from .kernel_ir.types import COUNTER, INDEX
from .kernel_plan import Buffer
from .lower_finish import allocate_column_scratch, lower_finish
from .phases import LOADS, STORES
from .row_kernel import RowKernel
from .states import State
from .work import Feed

# For each piece, the accumulators of the current position, by way of a placeholder.
_ColumnSums = list[dict[State, Expression]]


def lower_resident_rows(analysis: Analysis, schedule: ResidentRowSchedule, builder: KernelBuilder) -> list[Kernel]:
    part = Var("part", schedule.blocks) if schedule.blocks > 1 else None
    rows = RowKernel(builder, analysis, schedule, part, needs_count=True)
    builder.widen_index(2 * rows.groups * schedule.rows * (schedule.stages + schedule.lookahead))
    builder.streams_stores = schedule.hold == "shared"  # The slots leave little of L1, and broadcast operands need it.
    # Every block gets the same number of groups, give or take one.
    samples = rows.sample.extent
    trips = ceil_div(rows.groups, blocks_per_sample(schedule, typical(samples), builder.target))
    per_sample = ceil_div(rows.groups, trips)
    grid = per_sample * samples

    # From here on, the blocks of a cluster count as one.
    block = builder.define("block", BLOCK_INDEX // part.extent if part else BLOCK_INDEX)
    first_group: Expression = block
    blocks = GRID_SIZE // part.extent if part else GRID_SIZE
    cluster = None
    if part:
        builder.define_index(part, BLOCK_INDEX % part.extent)
        cluster = Cluster(rows, part, makes_trips=True)
    if analysis.batch_axes:
        count = builder.size("samples", samples)
        builder.define_index(rows.sample, block % count)
        builder.define_axes(rows.sample, analysis.batch_axes)
        first_group, blocks = builder.define("first_group", block // count), blocks // count
    sums = _declare_column_sums(rows)
    _stride_over_groups(rows, first_group, blocks, schedule.stages, cluster)
    partials = _store_column_sums(rows, sums, block, grid) if analysis.reductions(Level.COLUMN) else {}
    kernels = [
        builder.finish(
            grid * schedule.blocks, schedule.threads, cluster=schedule.blocks, blocks_per_sm=schedule.resident
        )
    ]
    if partials:
        columns = (*analysis.batch_axes, *analysis.piece_axes, *rows.row_axes)
        kernels.append(lower_finish(analysis, Level.COLUMN, columns, partials, per_sample, builder))
    return kernels


def _stride_over_groups(
    rows: RowKernel, block: Expression, step: Expression, stages: int, cluster: Cluster | None
) -> None:
    """`block` counts within its sample, which has `step` blocks."""
    builder = rows.builder
    stage = Var("stage", stages) if stages > 1 else None
    slots = rows.allocate_slots(stage)
    groups = builder.size("groups", rows.groups)
    blocks = builder.define("blocks", step)
    ahead = stages - 1  # So many groups are on their way while one is computed.

    prefetch = None
    if slots and stage:
        prefetch = _define_prefetch(rows, slots, stage, groups)
        for early in range(ahead):
            builder.run(call(prefetch, block + early * blocks if early else block, early))

    trip = builder.define("trip", 0, COUNTER, mutable=True)
    # A lone row has no index, so values that depend on its reductions would otherwise be hoisted out of the loop.
    with builder.strided_loop("group", block, groups, blocks, sealed=not rows.kept_axes) as group:
        if prefetch is not None and stage:
            builder.bind(stage, builder.define("stage", trip % stages, COUNTER))
            builder.run(call(prefetch, group + ahead * blocks, (trip + ahead) % stages))
        if rows.looks_ahead:
            rows.look_ahead(group + (ahead + rows.schedule.lookahead) * blocks, groups)
        active = rows.begin_row(group)
        rows.load_row(slots)
        for pass_index in range(rows.analysis.passes):
            rows.emit_pass(pass_index, active, trip)
            if cluster:
                cluster.join_blocks(pass_index, trip)
        rows.store_results(cluster.is_first_block if cluster else None, active)
        builder.add(Increment(trip))


def _define_prefetch(rows: RowKernel, slots: SharedSlots, stage: Var, groups: Expression) -> Variable:
    """A procedure that starts copying a group of rows into one stage of `slots`."""
    builder = rows.builder
    with builder.procedure("prefetch", group=INDEX, stage=COUNTER) as procedure:
        group, stage_number = procedure.parameters
        builder.bind(stage, stage_number)
        with builder.phase(LOADS), builder.when(group < groups, sealed=True):
            rows.begin_row(group)
            slots.start_copies()
        # An empty batch is committed too, since `wait_for_copies` counts batches.
        builder.run(intrinsics.commit_copies())
    return procedure.variable


def _declare_column_sums(rows: RowKernel) -> _ColumnSums:
    """Declares the accumulators of this thread's columns, and has the last pass add to them."""
    builder, main = rows.builder, rows.cover.main
    last_pass = rows.passes.works[main][-1]
    sums: _ColumnSums = [{} for _ in main.pieces]
    for state in (state for state in rows.states if state.level is Level.COLUMN):
        for number, piece in enumerate(main.pieces):
            name = f"{state.name}_{number}" if rows.analysis.piece_axes else state.name
            variable = builder.reserve(name, main.type_for_slots(state.type_for(main.lanes.vector)))
            builder.add(Declare(variable))
            sums[number][state] = main.in_slot(variable)
            last_pass.feeds.append(Feed(sums[number][state], tuple(map(piece, state.operands)), needs_active=True))
    return sums


def _store_column_sums(rows: RowKernel, sums: _ColumnSums, block: Expression, grid: int) -> dict[State, Buffer]:
    """Each block stores one row of partial results, in which the pieces follow each other."""
    builder, main = rows.builder, rows.cover.main
    width, depth = rows.schedule.row_threads, rows.schedule.rows
    vector, piece_columns = main.lanes.vector, main.lanes.extent
    columns = piece_columns * len(sums)
    builder.widen_index(grid * columns)
    partials = {state: builder.memory.workspace(grid * columns * state.nbytes) for state in sums[0]}

    builder.add(Comment("This block's share of the column sums."))
    # If the block has several rows, the threads of its first row collect the sums of the others.
    scratch, is_in_first_row = None, None
    if depth > 1:
        scratch = allocate_column_scratch(builder, width, depth, vector * sum(state.nbytes for state in partials))
        is_in_first_row = width > THREAD_INDEX
    # All threads have to reach the barriers, so only the stores are predicated.
    with main.each_position(predicated=False) as position:
        for number, piece_sums in enumerate(sums):
            accumulators = [builder.resolve(accumulator) for accumulator in piece_sums.values()]
            if scratch is not None:
                with builder.phase("barrier for the columns"):
                    builder.run(intrinsics.reduce_column(width, depth, scratch, accumulators, to_everyone=False))
                    builder.run(intrinsics.sync_block())
            at = block * builder.size("columns", columns, dynamic=False) + position * vector
            if number:
                at += builder.size("piece", number * piece_columns, dynamic=False)
            with builder.phase(STORES), builder.when(is_in_first_row, main.is_within_limit(position)):
                for buffer, accumulator in zip(partials.values(), accumulators, strict=True):
                    pointer = builder.parameters.workspace(buffer, written=True)
                    builder.run(intrinsics.store_partial(pointer, at, accumulator))
    return partials
