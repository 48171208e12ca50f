"""A sweep: a thread's share of a run of positions, and the operands that it holds meanwhile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from ..indexing import Expr, Var
from ..scheduling.analysis import Analysis
from ..scheduling.loops.lanes import Lanes, VectorAccess
from ..scheduling.loops.terms import Substitution, Term, topological_order
from .emitter import Emitter, depends_on_results, vector_access_of, vector_access_shape
from .expressions import STORED_TYPES
from .kernel_ir import Block, Declare, Do, If, Let, Repeat, Stride
from .work import Work, emit_work


@dataclass(frozen=True)
class Walk:
    """A thread visits `count` positions `first`, `first + step`, ..., and then again `stride` further on."""

    position: Var
    axes: tuple[Var, ...]  # That `position` runs over.
    first: str
    step: int
    count: int
    limit: str  # Positions from here on do not exist,
    ragged: bool  # and whether a thread can meet any.
    stride: str | None = None
    relocate: Callable[[str], str] | None = None  # From the counter to the position, if they differ.


@dataclass
class Held:
    """An array with a packed vector for each position of the thread, and the terms that are its lanes."""

    name: str
    itemsize: int
    lanes: dict[Term, str]
    shared_threads: int = 0  # If it is in shared memory: the distance between one thread's slots.


@dataclass
class Sweep:
    em: Emitter
    analysis: Analysis
    lanes: Lanes
    walk: Walk
    axis_values: Mapping[Var, Expr]
    unroll_fully: bool = True
    held: list[Held] = field(default_factory=list)

    def __post_init__(self) -> None:
        terms = self.analysis.body.terms
        self.places = [Substitution(terms, {**self.axis_values, **piece}) for piece in self.analysis.piece_values]
        self.slot = "[u]" if self.walk.count > 1 else ""
        self._streamed = {access.node for access in self.analysis.streams}

    @contextmanager
    def each(self, *, predicated: bool = True) -> Iterator[None]:
        """Opens the loop over the thread's positions."""
        em, walk, tuning = self.em, self.walk, self.em.resources.target.tuning.lowering
        unroll = walk.count if self.unroll_fully or walk.count <= 8 else tuning.max_unroll_from_shared
        with ExitStack() as stack:
            stack.enter_context(em.inside(Repeat("u", walk.count, unroll) if self.slot else Block()))
            counter = "n" if walk.relocate else walk.position.name
            em.define(counter, walk.first + (f" + u * {walk.step}" if self.slot else ""))
            if walk.ragged and predicated:
                stack.enter_context(em.inside(If(f"{counter} < {walk.limit}")))
            if walk.relocate:
                em.define(walk.position.name, walk.relocate(counter))
            em.scope.variables.add(walk.position)
            em.spell_out(walk.position, walk.axes)
            yield

    def stream(self, work: Work) -> None:
        """Does `work` at every position, loading each batch of operands before it uses any."""
        walk = self.walk
        with ExitStack() as stack:
            if walk.stride:
                stack.enter_context(self.em.inside(Stride("start", walk.first, walk.limit, walk.stride)))
                self.walk = replace(walk, first="start", ragged=walk.ragged and walk.count > 1)
            if walk.count > 1:
                self.load_into_registers([work])
            self.run(work)
        self.walk, self.held = walk, []

    def run(self, work: Work, *, again: bool = False) -> None:
        """`again` says that an earlier pass has unpacked the held operands."""
        if not work.terms:
            return
        held_lanes = {term for held in self.held for term in held.lanes} - {term for _, term in work.keeps}
        needed = {t for term in topological_order(work.terms, held_lanes.__contains__) for t in term.args} | {
            *work.terms
        }
        with self.each():
            for held in self.held:
                if not needed.isdisjoint(held_lanes & held.lanes.keys()):
                    self._bind(held, again)
            emit_work(self.em, self.lanes, work)

    def _bind(self, held: Held, again: bool) -> None:
        em, vector, tuning = self.em, held.name + self.slot, self.em.resources.target.tuning.lowering
        if held.shared_threads:
            em.add(Let("auto", vector := em.resources.name("v"), self._shared_slot(held)))
        if again and held.itemsize < 4:
            is_large = not held.shared_threads and self.walk.count * self.lanes.vector > tuning.max_unpacked
            em.add(Do(f"forget_origin{'<true>' * is_large}({vector})"))
        em.scope.known.update({term: f"{vector}[{place}]" for term, place in held.lanes.items()})

    # ---- Holding

    def _varies(self, term: Term) -> bool:
        return self.walk.position in term.variables or not term.variables.isdisjoint(self.walk.axes)

    def _is_streamed(self, term: Term) -> bool:
        return term.op == "load" and term.detail.node in self._streamed and self._varies(term)

    def vector_accesses(self, works: Sequence[Work], cached: bool = False) -> dict[VectorAccess, dict[Term, str]]:
        """The streamed loads, and with `cached` the others too, that can be made ahead of all the work."""
        found: dict[VectorAccess, dict[Term, str]] = defaultdict(dict)
        for term in filter(
            self._varies if cached else self._is_streamed,
            topological_order(term for work in works for term in work.terms),
        ):
            if (fit := vector_access_of(self.lanes, term)) and not depends_on_results(term.args):
                found[fit[0]][term] = repr(fit[1])
        return found

    def _declare(self, stem: str, packed: str) -> str:
        name = self.em.resources.name(stem)
        self.em.add(Declare(packed, name + (f"[{self.walk.count}]" if self.slot else "")))
        return name

    def load_into_registers(self, works: Sequence[Work], cached: bool = False) -> None:
        vector_accesses = self.vector_accesses(works, cached)
        names = {vector_access: self._declare("held", _packed_type(vector_access)) for vector_access in vector_accesses}
        if vector_accesses:
            with self.each():
                for vector_access, lanes in vector_accesses.items():
                    self.em.values(next(iter(lanes)).args)
                    self.em.add(Do(f"{names[vector_access]}{self.slot} = {self.em.load_vector_access(vector_access)}"))
        self.held += [
            Held(names[vector_access], vector_access.node.dtype.itemsize, lanes)
            for vector_access, lanes in vector_accesses.items()
        ]

    def keep_between(self, works: Sequence[Work]) -> None:
        """Lets each pass keep for later ones whatever is narrower than the loads that it comes from, or is random."""
        cheapest: dict[Term, tuple[Term, ...]] = {}
        first_use: dict[Term, Work] = {}
        taken = {term for held in self.held for term in held.lanes}
        for work in works:
            order = topological_order(work.terms, lambda term: term in first_use or not self._varies(term))
            reused = [t for t in (*work.terms, *(arg for term in order for arg in term.args)) if t in first_use]
            for term in (kept for shared in reused for kept in cheapest[shared] if kept not in taken):
                taken.add(term)
                name = self._declare("held", f"Packed<{STORED_TYPES[term.dtype]}, {self.lanes.vector}>")
                first_use[term].keeps.append((name + self.slot, term))
                self.held.append(Held(name, term.dtype.itemsize, {term: "e" if self.lanes.lane else "0"}))
            for term in order:
                first_use[term] = work
                sources = tuple(dict.fromkeys(source for arg in term.args for source in cheapest.get(arg, ())))
                size = sum(source.dtype.itemsize for source in sources)
                is_source = self._is_streamed(term) or term.op == "uniform"
                cheapest[term] = (
                    (term,) if is_source or (term.dtype.itemsize < size and term.op != "checked") else sources
                )

    def reserve_shared(self, works: Sequence[Work], threads: int, stages: int) -> dict[VectorAccess, Held]:
        """Each thread has slots of its own, so no barrier is needed between filling and reading them."""
        reserved = {}
        for vector_access, lanes in self.vector_accesses(works).items():
            offset = self.em.resources.shared(max(vector_access.nbytes, 4) * threads * self.walk.count * stages)
            name = self.em.resources.name("staged")
            self.em.add(
                Let("auto* const", name, f"shared_array<{_packed_type(vector_access)}>({offset}) + threadIdx.x")
            )
            reserved[vector_access] = Held(name, vector_access.node.dtype.itemsize, lanes, threads)
        self._staged = stages > 1
        self.held += reserved.values()
        return reserved

    def load_into_shared(self, reserved: Mapping[VectorAccess, Held]) -> None:
        em = self.em
        with self.each():
            for vector_access, held in reserved.items():
                em.values(next(iter(held.lanes)).args)
                source = f"{em.resources.pointer(vector_access.node)}, {em.index(vector_access.base)}"
                copy = Do(f"load_async{vector_access_shape(vector_access)}({self._shared_slot(held)}, {source})")
                em.add(If(em.condition(vector_access.predicate), body=[copy]) if vector_access.predicate else copy)

    def _shared_slot(self, held: Held) -> str:
        steps = [f"stage * {self.walk.count * held.shared_threads}"] * self._staged
        steps += [f"u * {held.shared_threads}"] * bool(self.slot)
        return f"{held.name}[{' + '.join(steps) or 0}]"


def _packed_type(vector_access: VectorAccess) -> str:
    return f"Packed<{STORED_TYPES[vector_access.node.dtype]}, {vector_access.width}>"
