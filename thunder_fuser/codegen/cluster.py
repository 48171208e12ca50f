"""Joins the states of the blocks of a cluster that share a row. Each sends its own to a mailbox in every block."""

from __future__ import annotations

from ..indexing import Var
from ..indexing.integers import ceil_div
from ..ir import Node
from ..scheduling.loops.terms import Term
from . import intrinsics
from .kernel_ir.expressions import Expression
from .phases import barrier_phase
from .row_kernel import RowKernel
from .scans import RowScans

_HEADER_BYTES = 8


class Cluster:
    """Making one opens a mailbox for each scan, and for each pass that reduces.

    A cluster that `makes_trips` over many rows has two of each, and alternates. A block can send for the trip after
    the next only once its peers have sent for the next, and so have finished reading this one.
    """

    def __init__(self, rows: RowKernel, part: Var, *, makes_trips: bool = False) -> None:
        builder, self._rows, self._blocks = rows.builder, rows, part.extent
        self.is_first_block = builder.value_of(part).equals(0)
        self._are_open = False
        self._mailboxes: dict[int | Node, tuple[int, int]] = {}  # The offset and the size of each.
        rows.passes.scans = RowScans(rows.schedule.row_threads, rows.schedule.threads, self._join_scan)
        sent: dict[int | Node, int] = {scan: scan.dtype.itemsize for scan in rows.analysis.scans}
        sent |= {at: sum(state.nbytes for state in rows.passes.fed_in(at)) for at in range(rows.analysis.passes)}
        copies = 2 if makes_trips else 1
        with builder.when(rows.thread.equals(0)):
            for key in filter(sent.__getitem__, sent):
                size = _HEADER_BYTES * (1 + ceil_div(self._blocks * sent[key], _HEADER_BYTES))
                self._mailboxes[key] = offset, _ = builder.allocate_shared(copies * size), size
                for copy in range(copies):
                    builder.run(intrinsics.open_mailbox(intrinsics.scratch(offset + copy * size)))
        builder.run(intrinsics.cluster_arrive())
        if makes_trips:
            self._wait_until_open()

    def _wait_until_open(self) -> None:
        """No block may send before every mailbox is open. Waiting late hides that behind the first pass."""
        if not self._are_open:
            self._rows.builder.run(intrinsics.cluster_wait())
            self._are_open = True

    def _mailbox(self, key: int | Node, trip: Expression | None = None) -> Expression:
        self._wait_until_open()
        offset, size = self._mailboxes.pop(key)
        return intrinsics.scratch(offset if trip is None else offset + trip % 2 * size)

    def _join_scan(self, scan: Term, total: Expression, before: Expression) -> None:
        self._rows.builder.run(intrinsics.scan_cluster(self._blocks, self._mailbox(scan.detail[0]), total, before))

    def join_blocks(self, pass_index: int, trip: Expression | None = None) -> None:
        if pass_index not in self._mailboxes:
            return
        builder, accumulators = self._rows.builder, list(self._rows.passes.fed_in(pass_index).values())
        with builder.phase(barrier_phase(pass_index, "cluster barrier")):
            mailbox, use = self._mailbox(pass_index, trip), 0 if trip is None else trip // 2
            builder.run(intrinsics.reduce_in_cluster(self._blocks, mailbox, use, accumulators))
            builder.end_phase_with(*accumulators)
