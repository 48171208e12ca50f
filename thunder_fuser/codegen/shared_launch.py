"""Lets independent parts share one launch. Each has its own range of blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .builder import KernelBuilder
from .kernel_ir.expressions import Expression


def each_part(builder: KernelBuilder, block: Expression, grids: Sequence[int]) -> Iterator[Expression]:
    """Opens each part's scope in turn, and gives the block's number within that part."""
    if len(grids) > 1:
        block = builder.define("block", block)
    total = 0
    start: Expression | None = None  # The first part's blocks have no lower bound, and the last one's no upper bound.
    for number, grid in enumerate(grids, 1):
        total += grid
        end = builder.size("end", total) if number < len(grids) else None
        with builder.when(None if start is None else block >= start, None if end is None else block < end, sealed=True):
            yield block if start is None else block - start
        start = end
