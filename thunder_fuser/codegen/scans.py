"""Computes the scans that a pass needs, for one batch of positions, before the pass does its work on that batch.

    for u: operands[u] = x * 2
    scan_row(carry, operands, before)        // The threads exchange their totals.
    for u: store(y, scan_vector(before[u], operands[u]) + 1)

If the row takes several batches, `carry` brings the total of the earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..indexing import Expr
from ..ir import Node
from ..scheduling.loops.terms import Term, topological_order
from ..scheduling.target import WARP
from . import intrinsics
from .emitter import state_of_one_value
from .holding import Held, Prepare, emit_held, held_as
from .indices import index_expression
from .kernel_ir.expressions import Expression, Variable
from .kernel_ir.types import Accumulator, Array, Each, Packed, computed_type
from .lower_finish import allocate_column_scratch
from .thread_loop import ThreadLoop
from .work import Keep, Work


@dataclass(frozen=True)
class RowScans:
    """Vectors run along the rows, and neighbouring threads have neighbouring vectors."""

    row_threads: int
    threads: int
    join_blocks: Callable[[Term, Expression, Expression], None] | None = None  # For a cluster.

    def carry_type(self, state: Accumulator, vector: int) -> Accumulator | Each:
        return state

    def emit(self, loop: ThreadLoop, scan: Term, carry: Variable, operands: Variable, *, is_main: bool) -> list[Held]:
        builder, count = loop.builder, loop.positions.count
        before = builder.declare("before", Array(carry.type, count))
        nbytes = self.threads // WARP * count * scan.dtype.itemsize if self.row_threads > WARP else 0
        scratch = intrinsics.scratch(builder.allocate_shared(nbytes))
        _wait_for_scratch(loop, nbytes)
        builder.run(intrinsics.scan_row(self.row_threads, scratch, carry, operands, before))
        if self.join_blocks and is_main:  # The first block has both edges.
            self.join_blocks(scan, carry, before)
        results = intrinsics.scan_vector(_in_slot(loop, before), _in_slot(loop, operands))
        held = [held_as(loop, scan, results, is_fetched=True)]
        return [*held, held_as(loop, scan.args[0], _in_slot(loop, operands))] if loop.varies(scan.args[0]) else held


@dataclass(frozen=True)
class ColumnScans:
    """Each lane is a row of its own, and a thread has neighbouring steps of it. The results replace the operands."""

    width: int
    depth: int

    def carry_type(self, state: Accumulator, vector: int) -> Accumulator | Each:
        return Each(state, vector)

    def emit(self, loop: ThreadLoop, scan: Term, carry: Variable, operands: Variable, *, is_main: bool) -> list[Held]:
        nbytes = loop.lanes.vector * scan.dtype.itemsize if self.depth > 1 else 0
        scratch = allocate_column_scratch(loop.builder, self.width, self.depth, nbytes)
        _wait_for_scratch(loop, nbytes)
        loop.builder.run(intrinsics.scan_column(self.width, self.depth, scratch, carry, operands))
        return [held_as(loop, scan, _in_slot(loop, operands))]


Scans = RowScans | ColumnScans


class PassScans:
    """The scans of one pass. Its loops follow each other along the row, and hand each scan's carry on."""

    def __init__(self, form: Scans, main: ThreadLoop) -> None:
        self._form, self._main = form, main
        self._carries: dict[Node, Variable] = {}

    def prepare_for(self, work: Work, loop: ThreadLoop, held: Sequence[Held] = ()) -> Prepare | None:
        """What computes, for one batch of `loop`, each scan that `work` needs and `held` lacks."""
        builder, available = loop.builder, {term for each in held for term in each.places}
        scans = [term for term in topological_order(work.terms, available.__contains__) if term.op == "scanned"]
        for node in (scan.detail[0] for scan in scans):
            if node not in self._carries:
                state = state_of_one_value(node.op, node.dtype)
                self._carries[node] = builder.declare("carry", self._form.carry_type(state, loop.lanes.vector))

        def prepare(batch: ThreadLoop, loaded: Sequence[Held]) -> list[Held]:
            made: list[Held] = []
            for scan in scans:
                type = Array(Packed(computed_type(scan.dtype), batch.lanes.vector), batch.positions.count)
                operands = builder.declare("operands", type)
                builder.run(intrinsics.fill_with_identity(state_of_one_value(scan.detail[0].op, scan.dtype), operands))
                emit_held(batch, Work(keeps=[Keep(_in_slot(batch, operands), scan.args[0])]), [*loaded, *made], None)
                made += self._form.emit(
                    batch, scan, self._carries[scan.detail[0]], operands, is_main=loop is self._main
                )
            return made

        return prepare if scans else None


def _in_slot(loop: ThreadLoop, array: Expression) -> Expression:
    """As `loop.in_slot`, but the prelude's scans take an array even where a thread has only one position."""
    return array[index_expression(loop.slot.expr if loop.slot else Expr())]


def _wait_for_scratch(loop: ThreadLoop, nbytes: int) -> None:
    """Each batch uses the same scratch memory, which some threads may still be reading for the last one."""
    if nbytes > 0 and loop.positions.stride is not None:
        loop.builder.run(intrinsics.sync_block())
