"""Lowers a RowSchedule: each block takes one group of rows, or one part of a long row.

Where several blocks share a row, they join their reductions in one of two ways. With several passes or a scan they
are a cluster, and exchange their states as they go. Otherwise the row is split: each block stores its states as
partial results, and a second kernel joins those.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level, demand
from ..scheduling.schedulers.occupancy import MAX_BLOCKS_PER_SM
from ..scheduling.schedules import RowSchedule, shares_results
from ..scheduling.target import Target
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .cluster import Cluster
from .kernel_ir.expressions import BLOCK_INDEX, Expression, as_expression
from .kernel_plan import Buffer
from .lower_finish import lower_finish
from .phases import STORES
from .row_kernel import RowKernel
from .shared_launch import each_part
from .states import State


def lower_rows(parts: Sequence[tuple[Analysis, RowSchedule]], builder: KernelBuilder) -> list[Kernel]:
    """Several parts share one launch. They all take the first one's schedule."""
    analysis, schedule = parts[0]
    if len(parts) == 1:
        return _lower_one(analysis, schedule, builder)
    demand(schedule.blocks == 1, "blocks that share a row share their launch with no other work")
    grids = []
    for part, _ in parts:
        schedule.check(part, builder.target)
        grids.append(ceil_div(extent_of(part.kept_axes), schedule.rows))
    builder.widen_index(2 * sum(grids) * schedule.rows)
    for at, block in enumerate(each_part(builder, BLOCK_INDEX, grids)):
        rows = RowKernel(builder, parts[at][0], schedule, None, needs_count=False)
        rows.store_results(_emit_passes(rows, block, None))
    blocks_per_sm = _launch_bound(analysis, schedule, builder.target)
    return [builder.finish(sum(grids), schedule.threads, blocks_per_sm=blocks_per_sm)]


def _launch_bound(analysis: Analysis, schedule: RowSchedule, target: Target) -> int | None:
    """Without a bound, ptxas may delay a held row's loads, or those that `hold_cached` asks for, to save registers."""
    if schedule.hold_cached:
        return 1
    blocks, spare_threads = divmod(target.tuning.normalization.cluster_threads_per_sm, schedule.threads)
    is_bounded = schedule.blocks > 1 and schedule.hold == "registers" and not spare_threads and not analysis.scans
    return min(blocks, MAX_BLOCKS_PER_SM) if is_bounded else None


def _emit_passes(rows: RowKernel, group: Expression, cluster: Cluster | None) -> Expression | None:
    """Returns whether the thread is active."""
    slots = rows.allocate_slots()
    if rows.looks_ahead:
        rows.look_ahead(group + rows.schedule.lookahead, rows.builder.size("groups", rows.groups))
    active = rows.begin_row(group)
    rows.load_row(slots)
    for pass_index in range(rows.analysis.passes):
        rows.emit_pass(pass_index, active)
        if cluster:
            cluster.join_blocks(pass_index)
    return active


def _lower_one(analysis: Analysis, schedule: RowSchedule, builder: KernelBuilder) -> list[Kernel]:
    part = Var("part", schedule.blocks) if schedule.blocks > 1 else None
    is_cluster = part is not None and shares_results(analysis)
    is_split = part is not None and not is_cluster and bool(analysis.reductions())
    rows = RowKernel(builder, analysis, schedule, part, needs_count=is_split)
    grid = rows.groups * schedule.blocks
    builder.widen_index(2 * (grid + schedule.lookahead) * schedule.rows)

    group = _define_group(rows, part, is_split=is_split)
    cluster = Cluster(rows, part) if part and is_cluster else None
    active, blocks_per_sm = _emit_passes(rows, group, cluster), _launch_bound(analysis, schedule, builder.target)
    if part and is_split:
        partials = _store_partials(rows, part)
        first = builder.finish(grid, schedule.threads, blocks_per_sm=blocks_per_sm)
        return [first, lower_finish(analysis, Level.ROW, rows.kept_axes, partials, schedule.blocks, builder)]
    rows.store_results(cluster.is_first_block if cluster else None, active)
    cluster_size = schedule.blocks if cluster else 1
    return [builder.finish(grid, schedule.threads, cluster=cluster_size, blocks_per_sm=blocks_per_sm)]


def _define_group(rows: RowKernel, part: Var | None, *, is_split: bool) -> Expression:
    """Returns the block's group of rows, and defines its `part`. The parts of a row are neighbouring blocks."""
    builder = rows.builder
    block = builder.define("block", BLOCK_INDEX)
    if part is None:
        return block
    if not rows.kept_axes:
        builder.define_index(part, block)
        return as_expression(0)
    # How far a row is split depends on the number of rows, and that must stay out of the source.
    parts = builder.size("parts", part.extent, dynamic=is_split)
    builder.define_index(part, block % parts)
    return block // parts


def _store_partials(rows: RowKernel, part: Var) -> dict[State, Buffer]:
    builder, partials = rows.builder, {}
    at = builder.value_of(part) * rows.row_count + builder.value_of(rows.row)
    with builder.phase(STORES), builder.when(rows.thread.equals(0)):
        for state, accumulator in rows.passes.accumulators.items():
            partials[state] = builder.memory.workspace(part.extent * rows.row.extent * state.nbytes)
            pointer = builder.parameters.workspace(partials[state], written=True)
            builder.run(intrinsics.store_partial(pointer, at, accumulator))
    return partials
