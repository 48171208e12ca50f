"""Stores the sums of a few neighbouring elements, which a later kernel adds up. So a norm's backward reads its operands
once, although its weight's gradient is summed along other axes than its rows.

    for u: chunk0[u].add(dy * x)
    for u: reduce_row<8>(chunk0[u]);  if (thread % 8 == 0) store(partial, chunk0[u].value())
"""

from __future__ import annotations

from ..scheduling.analysis import Analysis, Level
from ..scheduling.schedules import threads_on_chunk
from . import intrinsics
from .kernel_ir.expressions import THREAD_INDEX, Expression, as_expression
from .phases import STORES
from .states import states_of
from .thread_loop import ThreadLoop
from .work import Feed


class ChunkSums:
    """The sums of neighbours that one pass feeds. `loop` has to cover its row in one batch."""

    def __init__(self, analysis: Analysis, loop: ThreadLoop, pass_index: int) -> None:
        self._analysis, self._loop = analysis, loop
        states = (s for s in states_of(analysis) if s.level is Level.CHUNK and s.pass_index == pass_index)
        self.variables = {state: loop.builder.reserve(state.name, loop.type_for_slots(state.type)) for state in states}

    @property
    def feeds(self) -> list[Feed]:
        (at_position, *_), in_slot = self._loop.pieces, self._loop.in_slot
        return [Feed(in_slot(own), tuple(map(at_position, state.operands))) for state, own in self.variables.items()]

    def store(self, active: Expression | None) -> None:
        loop, builder, lane = self._loop, self._loop.builder, self._loop.lanes.lane
        for state, variable in self.variables.items():
            threads = threads_on_chunk(state.reductions[0], loop.lanes.vector)
            # All threads have to reach the shuffles, so only the stores are predicated.
            with builder.phase(STORES), loop.each_position(predicated=False) as position:
                accumulator = builder.resolve(loop.in_slot(variable))
                builder.run(intrinsics.reduce_in_warp(threads, [accumulator]))
                with builder.when((THREAD_INDEX % threads).equals(0), loop.is_within_limit(position), active):
                    if lane:
                        builder.bind(lane, as_expression(0))
                    for unit, total in state.results(accumulator).items():
                        write = self._analysis.domain.units[unit].write.substitute(loop.pieces[0].values)
                        builder.run(
                            intrinsics.store(builder.parameters.output(unit), builder.index(write.offset), (), total)
                        )
