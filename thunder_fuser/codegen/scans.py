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
from ..scheduling.loops.terms import Term, topological_order
from ..scheduling.target import WARP
from . import intrinsics
from .builder import KernelBuilder
from .emitter import state_of_one_value
from .holding import Held, Prepare, emit_held, held_as
from .indices import index_expression
from .kernel_ir.expressions import Aggregate, Expression, Variable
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

    def emit(self, loop: ThreadLoop, scan: Term, carry: Variable, operands: Variable) -> list[Held]:
        builder, count = loop.builder, loop.positions.count
        before = builder.declare("before", Array(carry.type, count))
        nbytes = self.threads // WARP * count * scan.dtype.itemsize if self.row_threads > WARP else 0
        scratch = _scratch(loop, intrinsics.scratch(builder.allocate_shared(nbytes)), is_used=nbytes > 0)
        builder.run(intrinsics.scan_row(self.row_threads, scratch, carry, operands, before))
        if self.join_blocks:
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

    def emit(self, loop: ThreadLoop, scan: Term, carry: Variable, operands: Variable) -> list[Held]:
        nbytes = loop.lanes.vector * scan.dtype.itemsize if self.depth > 1 else 0
        scratch = _scratch(
            loop, allocate_column_scratch(loop.builder, self.width, self.depth, nbytes), is_used=nbytes > 0
        )
        loop.builder.run(intrinsics.scan_column(self.width, self.depth, scratch, carry, operands))
        return [held_as(loop, scan, _in_slot(loop, operands))]


Scans = RowScans | ColumnScans


def scans_for(work: Work, loop: ThreadLoop, form: Scans, held: Sequence[Held] = ()) -> Prepare | None:
    """Declares a carry for each scan that `work` needs and `held` lacks. Returns what computes them for one batch."""
    available = {term for each in held for term in each.places}
    scans = [term for term in topological_order(work.terms, available.__contains__) if term.op == "scanned"]
    carries = {scan: _declare_carry(loop.builder, scan, form, loop.lanes.vector) for scan in scans}

    def prepare(batch: ThreadLoop, loaded: Sequence[Held]) -> list[Held]:
        builder, made = batch.builder, list[Held]()
        for scan, carry in carries.items():
            # Positions beyond the row stay zero. They come last, so they change no result.
            type = Array(Packed(computed_type(scan.dtype), batch.lanes.vector), batch.positions.count)
            operands = builder.temporary("operands", Aggregate(type, ()), mutable=True)
            emit_held(batch, Work(keeps=[Keep(_in_slot(batch, operands), scan.args[0])]), [*loaded, *made], None)
            made += form.emit(batch, scan, carry, operands)
        return made

    return prepare if scans else None


def _declare_carry(builder: KernelBuilder, scan: Term, form: Scans, vector: int) -> Variable:
    return builder.declare("carry", form.carry_type(state_of_one_value(scan.detail[0].op, scan.dtype), vector))


def _in_slot(loop: ThreadLoop, array: Expression) -> Expression:
    return array[index_expression(loop.slot.expr if loop.slot else Expr())]


def _scratch(loop: ThreadLoop, scratch: Expression, *, is_used: bool) -> Expression:
    if is_used and loop.positions.stride is not None:
        loop.builder.run(intrinsics.sync_block())  # Some threads may still be reading it for the last batch.
    return scratch
