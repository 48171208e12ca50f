"""Lowers the small second kernel that joins the partial results of many blocks, and computes what follows from them.

The partial results are a matrix, with a row for each block of the first kernel. A block of `width` x `depth` threads
takes `width` columns. Each thread merges every `depth`-th row, and then the block joins its threads in a fixed order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div, next_power_of_two
from ..indexing.sizes import typical
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.terms import Substitution
from ..scheduling.target import WARP, Target
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .kernel_ir.expressions import BLOCK_INDEX, THREAD_INDEX, Expression
from .kernel_ir.statements import Declare
from .kernel_plan import Buffer
from .phases import LOADS
from .states import State
from .work import Work, emit_work, stores_of


def allocate_column_scratch(builder: KernelBuilder, width: int, depth: int, nbytes: int) -> Expression:
    """Shared memory for `reduce_column`, whose states take `nbytes` in each thread."""
    groups = width * depth // max(width, WARP)  # The threads of a warp are joined by shuffles first.
    return intrinsics.scratch(builder.allocate_shared(groups * width * nbytes))


def lower_finish(
    analysis: Analysis,
    level: Level,
    axes: Sequence[Var],
    partials: Mapping[State, Buffer],
    rows: int,
    first: KernelBuilder,
) -> Kernel:
    """Each buffer holds `rows` rows of states, with a column for each combination of `axes`."""
    builder = first.another(f"{first.name}_finish")
    column_index = Var("column", extent_of(axes))
    width, depth = _block_shape(typical(rows), typical(column_index.extent), builder.target)
    grid = ceil_div(column_index.extent, width)
    columns, parts = builder.size("columns", column_index.extent), builder.size("parts", rows)
    builder.widen_index(grid * width)

    block = builder.define("block", BLOCK_INDEX)
    thread = builder.define("thread", THREAD_INDEX)
    column = builder.define_index(column_index, block * width + thread % width)
    accumulators = {state: builder.reserve(state.name, state.type) for state in partials}
    for state, accumulator in accumulators.items():
        builder.add(Declare(accumulator))
        builder.results |= state.results(accumulator)
    with builder.phase(LOADS), builder.when(column < columns):
        for state, buffer in partials.items():
            merge = intrinsics.merge_partials(
                accumulators[state],
                builder.parameters.workspace(buffer, written=False),
                first_row=thread // width,
                row_step=depth,
                rows=parts,
                column=column,
                columns=columns,
            )
            builder.run(merge)
        builder.end_phase_with(*accumulators.values())
    scratch = allocate_column_scratch(builder, width, depth, sum(state.nbytes for state in partials))
    with builder.phase("barrier"):
        builder.run(intrinsics.reduce_column(width, depth, scratch, list(accumulators.values()), to_everyone=False))
        builder.end_phase_with(*accumulators.values())
    with builder.when(thread < width, column < columns, sealed=True):
        builder.define_axes(column_index, axes)
        at_column = Substitution(analysis.body.terms, builder.axis_values(column_index.expr, axes))
        emit_work(builder, None, Work(stores_of(analysis, level, [at_column])))
    return builder.finish(grid, width * depth)


def _block_shape(rows: int, columns: int, target: Target) -> tuple[int, int]:
    """The width and the depth of a block."""
    tuning = target.tuning.finish
    fills_the_card = columns >= tuning.wide_blocks_per_sm * WARP * target.sms
    width = min(next_power_of_two(columns), WARP if fills_the_card else tuning.narrow_width)
    leaves_sms_idle = ceil_div(columns, width) < target.sms
    has_long_columns = rows * width > tuning.threads * tuning.loads_per_thread
    threads = target.max_threads if leaves_sms_idle and has_long_columns else min(tuning.threads, target.max_threads)
    return width, threads // width
