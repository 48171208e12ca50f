"""Which axes a column schedule and a tile schedule run along."""

from __future__ import annotations

from ...indexing import Var, extent_of
from ...indexing.sizes import known_equal
from ..analysis import Analysis, demand


def across_axes(analysis: Analysis) -> tuple[Var, ...]:
    """The axes along which a thread stays put under a ColumnSchedule, while it loops over the others.

    With reductions or scans these are the kept axes. Without, they are the axes of those broadcast operands that vary
    along the innermost axis, such as the channel of a channels-last batch norm.
    """
    if analysis.has_rows:
        return analysis.kept_axes
    innermost = {*analysis.axes[-1:]}
    per_column = [load.offset.variables for load in analysis.cached_loads if load.offset.variables & innermost]
    return tuple(axis for axis in analysis.axes if any(axis in used for used in per_column))


def tile_axes(analysis: Analysis) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """A tile's two sides: the axes that are contiguous in the stores, and those contiguous in a transposed load.

    Of several transposed loads, the one with the widest dtype decides. Raises Refused if there is none.
    """
    axes = analysis.axes
    transposed = [
        (load, axis)
        for load in analysis.streamed_loads
        for axis in axes[:-1]
        if load.offset.coefficient(axis) == 1 and load.offset.coefficient(axes[-1])
    ]
    demand(transposed, "no large operand is contiguous along another axis than the results")
    load, innermost = max(transposed, key=lambda pair: pair[0].node.dtype.itemsize)
    written = axes[axes.index(innermost) + 1 :]
    read = [innermost]
    # An axis continues the load's contiguous run if its stride is the length of the run so far.
    while following := [
        a for a in axes if a not in written and known_equal(load.offset.coefficient(a), extent_of(read))
    ]:
        read.insert(0, following[0])
    return written, tuple(read)
