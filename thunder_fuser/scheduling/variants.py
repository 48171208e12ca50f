"""Other ways to pose a problem. Only the segmenter can tell whether one pays, so the compiler plans it and compares.

A reduction has no tile, so an operand that lies across its vectors costs a sector for each element. It may be cheaper
to transpose that operand first:

    before:  kernel 0: layer_norm(x), where the rows of x are its outer axis
    after:   kernel 0: t = x, with the rows innermost      kernel 1: layer_norm(t)

The other choice is whether sums start in chunks; see `expansions/two_steps.py`.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..indexing import Var
from ..indexing.sizes import typical
from .analysis import Analysis
from .loops.lanes import accesses_across
from .loops.terms import Access


def better_orders(analyses: Iterable[Analysis]) -> dict[int, tuple[int, ...]]:
    """By position, the arguments that lie across a reduction's vectors, each with a better order of its axes."""
    orders = {}
    for analysis in analyses:
        problem = analysis.problem
        arguments, updated = list(problem.arguments), {*problem.updates.values(), *problem.written_to.values()}
        axes = _best_loop_order(analysis)
        for access in accesses_across(analysis, axes[-1]) if analysis.has_rows and axes else ():
            if access.node in arguments and access.node not in updated:
                orders[arguments.index(access.node)] = _in_loop_order(analysis, access, axes)
    return orders


def _best_loop_order(analysis: Analysis) -> tuple[Var, ...]:
    """With nothing but broadcast operands, as in pairwise distances, vectors across the rows need no shuffles."""
    return analysis.axes if analysis.streamed_loads else (*analysis.reduction_axes, *analysis.kept_axes)


def _in_loop_order(analysis: Analysis, access: Access, axes: tuple[Var, ...]) -> tuple[int, ...]:
    shape, strides = (tuple(map(typical, each)) for each in (access.node.shape, analysis.problem.strides[access.node]))
    steps = [abs(typical(access.offset.coefficient(axis))) for axis in axes]

    def place(axis: int) -> tuple[int, int]:
        loops = [at for at, step in enumerate(steps) if step < strides[axis] * shape[axis] and strides[axis] <= step]
        return max(loops, default=-1), -strides[axis]

    return tuple(sorted(range(len(shape)), key=place))
