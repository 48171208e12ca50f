"""The passes over a row, which both reduction lowerings share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..scheduling.analysis import Level
from ..scheduling.loops.terms import topological_order
from .emitter import Emitter, depends_on_results
from .kernel_ir import Comment
from .states import State
from .sweep import Sweep
from .work import Feed, Work, stores_of


def works_of(sweep: Sweep, states: Sequence[State], *, across: bool, active: str | None) -> list[Work]:
    """What each pass stores, and feeds to the reductions of the row."""
    analysis, works = sweep.analysis, []
    for phase in range(analysis.passes):
        feeds = [
            Feed(state.name, tuple(map(place, state.operands)), across)
            for state in states
            if state.level is Level.ROW and state.phase == phase
            for place in sweep.places
        ]
        works.append(Work(stores_of(analysis, Level.FULL, sweep.places, phase), feeds, stores_if=active))
    return works


def load_row_operands(sweep: Sweep, works: Sequence[Work]) -> None:
    """Loads the operands that are constant along the row now, so that no later pass waits for memory."""
    varying = {sweep.walk.position, sweep.lanes.lane, *sweep.walk.axes}
    loads = [term for term in topological_order(term for work in works for term in work.terms) if term.op == "load"]
    sweep.em.values([t for t in loads if t.variables.isdisjoint(varying) and not depends_on_results(t.args)])


def run_passes(
    em: Emitter,
    plans: Sequence[tuple[Sweep, Sequence[Work]]],
    states: Sequence[State],
    holds: bool,
    combine: Callable[[list[State]], None],
) -> None:
    """After each pass, `combine` joins the threads' states of the reductions that it fed."""
    passes = len(plans[0][1])
    for phase in range(passes):
        fed = [state for state in states if state.level is Level.ROW and state.phase == phase]
        if passes > 1:
            em.add(Comment(f"Pass {phase + 1}: {', '.join(state.name for state in fed) or 'the results'}"))
        for sweep, works in plans:
            if holds:
                sweep.run(works[phase], again=phase > 0)
            else:
                sweep.stream(works[phase])
        if fed:
            combine(fed)
