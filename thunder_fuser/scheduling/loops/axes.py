"""Which axes a column schedule and a tile schedule run along."""

from __future__ import annotations

from ...indexing import Var, extent_of
from ..analysis import Analysis, demand


def across_axes(analysis: Analysis) -> tuple[Var, ...]:
    """The axes that a thread keeps under a ColumnSchedule. Without reductions, those that cached operands move with."""
    if analysis.reductions():
        return analysis.kept_axes
    cached = [load.offset.variables for load in analysis.loads if load not in analysis.streams]
    return tuple(a for a in analysis.axes if any(a in used and analysis.axes[-1] in used for used in cached))


def tile_axes(analysis: Analysis) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """The runs of axes that are contiguous in the stores, and in the largest load that lies another way."""
    axes = analysis.axes
    transposed = [
        (load, axis)
        for load in analysis.loads
        for axis in axes[:-1]
        if load in analysis.streams and load.offset.coefficient(axis) == 1 and load.offset.coefficient(axes[-1])
    ]
    demand(transposed, "no large operand is contiguous along another axis than the results")
    load, innermost = max(transposed, key=lambda pair: pair[0].node.dtype.itemsize)
    written = axes[axes.index(innermost) + 1 :]
    read = [innermost]
    while following := [a for a in axes if a not in written and load.offset.coefficient(a) == extent_of(read)]:
        read.insert(0, following[0])
    return written, tuple(read)
