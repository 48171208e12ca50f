"""Lowers the small second kernel that joins the partial results of many blocks, and computes what follows from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div, next_power_of_two
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.terms import Substitution
from ..scheduling.target import WARP
from .emitter import Emitter
from .kernel_ir import Declare, Do, If, Kernel
from .kernel_plan import Buffer
from .resources import Resources
from .states import State
from .work import Work, emit_work, stores_of


def column_scratch(resources: Resources, width: int, depth: int, nbytes: int) -> str:
    """Shared memory for `reduce_column`, whose states take `nbytes` in each thread."""
    return f"shared_array<unsigned>({resources.shared(width * depth // max(width, WARP) * width * nbytes)})"


def lower_finish(
    analysis: Analysis,
    level: Level,
    axes: Sequence[Var],
    partials: Mapping[State, Buffer],
    count: int,
    first: Resources,
) -> Kernel:
    """Each buffer holds `count` rows of states, with a column for each combination of `axes`."""
    target, tuning = first.target, first.target.tuning.finish
    resources = Resources(f"{first.kernel_name}_finish", first.memory, target)
    em, columns = Emitter(resources, analysis.problem.settings.expr_simplify), extent_of(axes)
    width = min(next_power_of_two(columns), tuning.narrow_width if columns < 2 * WARP * target.sms else WARP)
    grid = ceil_div(columns, width)
    is_deep = grid < target.sms and count * width > tuning.threads * tuning.loads_per_thread
    threads = target.max_threads if is_deep else min(tuning.threads, target.max_threads)
    depth = threads // width

    column = Var("column", columns)
    columns_code, count_code = resources.size("columns", columns), resources.size("parts", count)
    resources.reach(grid * width)
    em.define("block", "blockIdx.x")
    em.define("thread", "threadIdx.x")
    em.define(column, f"block * {width} + thread % {width}")
    for state in partials:
        em.add(Declare(state.type, state.name))
        em.results |= state.results_of(state.name)
    with em.inside(If(f"column < {columns_code}")):
        for state, buffer in partials.items():
            place = f"{resources.pointer(buffer)}, thread / {width}, {count_code}, column, {columns_code}"
            em.add(Do(f"merge_partials<{depth}>({state.name}, {place})"))
    scratch = column_scratch(resources, width, depth, sum(state.nbytes for state in partials))
    em.add(Do(f"reduce_column<{width}, {depth}, false>({scratch}, {', '.join(state.name for state in partials)})"))
    with em.inside(If(f"thread < {width} && column < {columns_code}"), sealed=True):
        em.spell_out(column, axes)
        at_column = Substitution(analysis.body.terms, em.axis_values(column.expr, axes))
        emit_work(em, None, Work(stores_of(analysis, level, [at_column])))
    return resources.finish(em.scope.body, grid, threads)
