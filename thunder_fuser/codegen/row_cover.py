"""How threads cover one row: a loop over whole vectors, and one over the single elements at its edges.

    elements:  | head | vector 0 | vector 1 | ... | tail |

The head is there only if the row is peeled, and ends at the row's first aligned address. A scan has to take
the three in order, so there the head and the tail have a loop each.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..indexing import Expr, Var
from ..indexing.integers import ceil_div
from ..indexing.sizes import always_at_least, divides, is_static, upper
from ..scheduling.analysis import Analysis
from ..scheduling.loops.lanes import Lanes
from .builder import KernelBuilder
from .indices import index_expression, placeholder
from .kernel_ir.expressions import Expression, select
from .thread_loop import Positions, ThreadLoop


@dataclass(frozen=True)
class RowThreads:
    """The threads that share one row."""

    count: int  # In each block.
    thread: Expression  # A thread's number among those.
    part: Var | None  # If several blocks may share the row, this numbers them.
    cover_any_row: bool = False  # There are as many blocks as the row needs in each call.

    @property
    def blocks(self) -> int:
        return self.part.extent if self.part else 1

    def first_position(self, per_block: int) -> Expression:
        return placeholder(self.part) * per_block + self.thread if self.part else self.thread


class RowCover:
    """A thread takes `batch` vectors at a time. With None it takes its whole share at once, which it can then hold.

    `outer` has the values of the axes that select the row. `max_unroll` limits how far a long main loop is unrolled.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        analysis: Analysis,
        lanes: Lanes,
        outer: Mapping[Var, Expr],
        threads: RowThreads,
        batch: int | None,
        max_unroll: int | None = None,
    ) -> None:
        self._builder, self._lanes, self._threads = builder, lanes, threads
        # The outermost extent is a parameter, so that other batch sizes share the source.
        self._is_dynamic = not analysis.axes or analysis.axes[0] in lanes.axes
        # If the head differs between rows, so does the number of whole vectors, and each row works it out.
        self._vectors_in_row = Var("vectors", lanes.count + 1)
        if lanes.head_variable:
            self._length = builder.size("length", lanes.extent, dynamic=self._is_dynamic)
            self._vectors = placeholder(self._vectors_in_row)
        else:
            self._vectors = builder.size("vectors", lanes.count, dynamic=self._is_dynamic)

        axis_values = {**outer, **builder.axis_values(lanes.element, lanes.axes)}
        self.main = ThreadLoop.over(builder, analysis, lanes, self._vector_positions(batch, max_unroll), axis_values)
        self.loops = [self.main]
        if not lanes.most_edges:
            return

        def over_edges(*, head: bool, tail: bool) -> ThreadLoop:
            single = Lanes(analysis, lanes.axes, 1)
            positions = self._edge_positions(single, head=head, tail=tail)
            return ThreadLoop.over(builder, analysis, single, positions, {**outer, **single.values})

        has_own_head = bool(analysis.scans) and lanes.head != Expr()
        heads = [over_edges(head=True, tail=False)] if has_own_head else []
        tail = over_edges(head=not has_own_head, tail=True)
        self.loops = [*heads, self.main, tail]

    def define_bounds(self) -> None:
        """Defines the head and the number of whole vectors, if they differ by row. Call it wherever a row begins."""
        builder, lanes = self._builder, self._lanes
        if lanes.head_variable:
            variable, value = lanes.head_variable
            head = builder.define_index(variable, builder.index(value))
            builder.define_index(self._vectors_in_row, (self._length - head) // lanes.vector)

    def _vector_positions(self, batch: int | None, max_unroll: int | None) -> Positions:
        builder, lanes, threads = self._builder, self._lanes, self._threads
        count = batch or ceil_div(upper(lanes.count), threads.count * threads.blocks)
        per_block = count * threads.count
        per_trip = per_block * threads.blocks
        builder.widen_index(2 * (lanes.extent + per_trip * lanes.vector))
        stride = None
        if not (threads.cover_any_row or always_at_least(per_trip, lanes.count)):
            stride = builder.size("stride", per_trip, dynamic=self._is_dynamic and threads.blocks > 1)
        has_fixed_length = not self._is_dynamic and not lanes.head_variable and is_static(lanes.count)
        divides_evenly = divides(per_trip if stride is None else per_block, lanes.count)
        return Positions(
            lanes.position,
            lanes.axes,
            first=threads.first_position(per_block),
            step=threads.count,
            count=count,
            limit=self._vectors,
            ragged=not (has_fixed_length and divides_evenly),
            stride=stride,
            unroll=max_unroll if count > builder.target.tuning.lowering.always_unrolled else None,
        )

    def _edge_positions(self, single: Lanes, *, head: bool, tail: bool) -> Positions:
        """Counts through the head, the tail or both. Each is shorter than a vector."""
        lanes, threads = self._lanes, self._threads
        count = ceil_div((head + tail) * (lanes.vector - 1), threads.count)
        in_vectors = self._vectors * lanes.vector
        if lanes.head_variable:
            limit = self._length - in_vectors
        else:
            limit = self._builder.size("edges", lanes.edge_count, dynamic=self._is_dynamic)

        if not (head and tail):
            limit = index_expression(lanes.head) if head else limit - index_expression(lanes.head)

        def skip_vectors(counted: Expression) -> Expression:
            if not (head and tail):
                return counted if head else counted + index_expression(lanes.head) + in_vectors
            if lanes.head == Expr():
                return counted + in_vectors
            return select(counted < index_expression(lanes.head), counted, counted + in_vectors)

        first = threads.first_position(count * threads.count)
        return Positions(
            single.position, lanes.axes, first, threads.count, count, limit, ragged=True, relocate=skip_vectors
        )
