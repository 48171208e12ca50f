"""The passes over a row, which the lowerings by rows and by columns share.

y = x / sum(x)      ->      pass 1: for each position, sum0.add(x)
                            (the lowering joins the threads' sum0)
                            pass 2: for each position, store(y, x / sum0.value())
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.terms import topological_order
from .chunk_sums import ChunkSums
from .emitter import depends_on_reductions, emit_values
from .holding import Held, emit_held, emit_streamed, keep_between_passes, load_into_registers
from .kernel_ir.expressions import Expression, Variable
from .kernel_ir.statements import Comment, Declare
from .phases import pass_phase
from .scans import PassScans, Scans
from .states import State
from .thread_loop import ThreadLoop
from .work import Feed, Work, stores_of


class RowPasses:
    """`loops` cover the row together, and `main` is among them. `accumulators` hold the row's reductions."""

    def __init__(
        self,
        analysis: Analysis,
        main: ThreadLoop,
        loops: Sequence[ThreadLoop],
        accumulators: Mapping[State, Variable],
        scans: Scans,
    ) -> None:
        self._analysis, self._main, self._builder = analysis, main, main.builder
        self.accumulators, self.scans = accumulators, scans
        self._chunk_sums = [ChunkSums(analysis, self._main, pass_index) for pass_index in range(analysis.passes)]
        self.works = {loop: [self._work(loop, pass_index) for pass_index in range(analysis.passes)] for loop in loops}
        self.held: dict[ThreadLoop, list[Held]] = {}  # A loop that is not here loads its operands in every pass.

    def _work(self, loop: ThreadLoop, pass_index: int) -> Work:
        feeds = [
            Feed(accumulator, tuple(map(piece, state.operands)))
            for state, accumulator in self.fed_in(pass_index).items()
            for piece in loop.pieces
        ]
        return Work(
            stores_of(self._analysis, Level.FULL, loop.pieces, pass_index), feeds + self._chunk_sums[pass_index].feeds
        )

    def fed_in(self, pass_index: int) -> dict[State, Variable]:
        return {
            state: accumulator for state, accumulator in self.accumulators.items() if state.pass_index == pass_index
        }

    def hold_in_registers(self, loop: ThreadLoop, *, cached: bool = False) -> None:
        """With `cached`, the operands that the caches would serve are held too."""
        loaded = load_into_registers(loop, self.works[loop], cached=cached)
        self.held[loop] = [*loaded, *keep_between_passes(loop, self.works[loop], loaded)]

    def load_row_operands(self) -> None:
        """Loads the operands that are constant along the row now, so that no later pass waits for memory."""
        main = self._main
        varying = {main.positions.variable, main.lanes.lane, *main.positions.axes}
        loads = [
            term
            for term in topological_order(root for work in self.works[main] for root in work.terms)
            if term.op == "load" and term.variables.isdisjoint(varying) and not depends_on_reductions(term.args)
        ]
        emit_values(self._builder, loads)

    def declare_accumulators(self) -> None:
        of_chunks = (variable for sums in self._chunk_sums for variable in sums.variables.values())
        for accumulator in (*self.accumulators.values(), *of_chunks):
            self._builder.add(Declare(accumulator))

    def emit(self, pass_index: int, active: Expression | None) -> dict[State, Variable]:
        """Emits one pass. Returns the accumulators that it fed, which the caller has to join across threads."""
        fed = self.fed_in(pass_index)
        if self._analysis.passes > 1:
            subject = ", ".join(accumulator.name for accumulator in fed.values()) or "the results"
            self._builder.add(Comment(f"Pass {pass_index + 1}: {subject}"))
        with self._builder.phase(pass_phase(pass_index)):
            scans = PassScans(self.scans, self._main)
            for loop, works in self.works.items():
                self._emit_work(loop, works[pass_index:], scans, active)
            self._builder.end_phase_with(*fed.values())
        self._chunk_sums[pass_index].store(active)
        return fed

    def _emit_work(self, loop: ThreadLoop, works: Sequence[Work], scans: PassScans, active: Expression | None) -> None:
        """`works` are those of this pass and of the later ones."""
        work = works[0]
        if loop not in self.held:
            emit_streamed(loop, work, active, scans.prepare_for(work, loop))
            return
        to_come = {keep.registers for later in works for keep in later.keeps}
        filled = [each for each in self.held[loop] if each.vector not in to_come]
        if prepare := scans.prepare_for(work, loop, filled):
            made = prepare(loop, filled)
            self.held[loop] += made
            filled += made
        emit_held(loop, work, filled, active, unpacked_before=work is not self.works[loop][0])
