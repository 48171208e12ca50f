"""How threads cover one row: a sweep of whole vectors, and one of single elements for the edges beside them."""

from __future__ import annotations

from collections.abc import Mapping

from ..indexing import Expr, Var
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis
from ..scheduling.loops.lanes import Lanes
from .emitter import Emitter
from .sweep import Sweep, Walk


class RowCover:
    """Each of `blocks` blocks has `threads` threads on the row. The kernel defines `thread`, and `part` for the block.

    A thread takes `unroll` vectors at a time. With None it takes its whole share, which it can then hold.
    """

    def __init__(
        self,
        em: Emitter,
        analysis: Analysis,
        lanes: Lanes,
        outer: Mapping[Var, Expr],
        threads: int,
        unroll: int | None,
        blocks: int,
        *,
        has_parts: bool,
    ) -> None:
        self.em, self.lanes = em, lanes
        dynamic = not analysis.axes or analysis.axes[0] in lanes.axes
        size = em.resources.size
        count = unroll or ceil_div(lanes.count, threads * blocks)
        batch = count * threads
        em.resources.reach(2 * (lanes.extent + batch * blocks * lanes.vector))

        def first(per_block: int) -> str:
            return f"part * {per_block} + thread" if has_parts else "thread"

        self._length = size("length", lanes.extent, dynamic=dynamic) if lanes.head_variable else ""
        vectors = "vectors" if lanes.head_variable else size("vectors", lanes.count, dynamic=dynamic)
        loops = batch * blocks < lanes.count
        stride = size("stride", batch * blocks, dynamic=dynamic and blocks > 1) if loops else None
        ragged = dynamic or bool(lanes.head_variable) or lanes.count % (batch if loops else batch * blocks) != 0
        walk = Walk(lanes.position, lanes.axes, first(batch), threads, count, vectors, ragged, stride)
        self.main = Sweep(em, analysis, lanes, walk, {**outer, **em.axis_values(lanes.element, lanes.axes)})
        self.sweeps = [self.main]
        if lanes.edge_count:
            single, head = Lanes(analysis, lanes.axes, 1), em.index(lanes.head)
            count = ceil_div(2 * lanes.vector - 2, threads)
            skip = f"{vectors} * {lanes.vector}"
            edges = (
                f"{self._length} - {skip}" if lanes.head_variable else size("edges", lanes.edge_count, dynamic=dynamic)
            )
            walk = Walk(
                single.position, lanes.axes, first(count * threads), threads, count, edges, ragged=True,
                relocate=lambda n: f"{n} + {skip}" if head == "0" else f"{n} < {head} ? {n} : {n} + {skip}",
            )  # fmt: skip
            self.sweeps.append(Sweep(em, analysis, single, walk, {**outer, **single.values}))

    def define_bounds(self) -> None:
        """To be called wherever a row begins."""
        if self.lanes.head_variable:
            head, value = self.lanes.head_variable
            self.em.define(head, self.em.index(value))
            self.em.define("vectors", f"({self._length} - head) / {self.lanes.vector}")
