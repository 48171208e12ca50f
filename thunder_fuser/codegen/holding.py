"""Holds a thread's operands in registers or in shared memory, so that all loads start early and none is repeated.

for u: use(load(x, i))             for u: held0[u] = load(x, i)
for u: use_again(load(x, i))   ->  for u: use(held0[u])
                                   for u: use_again(held0[u])
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..indexing import Expr, Var
from ..ir import OPS
from ..scheduling.loops.lanes import REGISTER_BYTES, VectorAccess
from ..scheduling.loops.terms import Term, topological_order
from . import intrinsics
from .emitter import depends_on_reductions, emit_values, load_vector, packed_type_of, shape_of, vector_access_of
from .indices import index_expression
from .kernel_ir.expressions import THREAD_INDEX, Expression, as_expression
from .kernel_ir.types import Packed, stored_type
from .phases import LOADS
from .thread_loop import ThreadLoop
from .work import Keep, Work, emit_work


@dataclass(frozen=True)
class Held:
    """A packed vector for each of a thread's positions."""

    vector: Expression  # The current position's vector. It holds placeholders, so it must be resolved.
    places: dict[Term, Expr]  # The terms that it holds, each with a lane's place in the vector.
    is_fetched: bool = False  # It lies in shared memory or is computed, so each use starts by putting it in registers.


# It takes one batch of a loop and what is held of it, and returns what else it has put into registers.
Prepare = Callable[[ThreadLoop, Sequence[Held]], list[Held]]


def emit_streamed(
    loop: ThreadLoop, work: Work, active: Expression | None = None, prepare: Prepare | None = None
) -> None:
    """Does `work` at every position. The thread loads a whole batch of operands before it uses any.

    `prepare` runs between the two. It may hold barriers, so with it all threads make the same number of trips.
    """
    builder, positions = loop.builder, loop.positions
    loads_early = positions.count > 1 or builder.is_timed

    def emit_batch(batch: ThreadLoop) -> None:
        held = load_into_registers(batch, [work]) if loads_early else []
        if loads_early and work.feeds and not held:  # Nothing else would overlap the waits for a reduction's operands.
            held = load_into_registers(batch, [work], cached=True)
        emit_held(batch, work, [*held, *prepare(batch, held)] if prepare else held, active)

    if positions.stride is None:
        emit_batch(loop)
        return
    first = as_expression(0) if prepare else builder.resolve(positions.first)
    with builder.strided_loop("start", first, builder.resolve(positions.limit), positions.stride) as start:
        if prepare:
            in_batch = replace(positions, first=start + positions.first)
        else:  # The loop itself tests the first position of a batch.
            in_batch = replace(positions, first=start, ragged=positions.ragged and positions.count > 1)
        emit_batch(replace(loop, positions=in_batch))


def emit_held(
    loop: ThreadLoop, work: Work, held: Sequence[Held], active: Expression | None, *, unpacked_before: bool = False
) -> None:
    """Does `work` at every position, with operands from `held`. `unpacked_before` says that a pass has used them."""
    if not work.terms:
        return
    available = {term for each in held for term in each.places}
    computed = topological_order(work.terms, available.__contains__)
    needed = available & {*work.terms, *(arg for term in computed for arg in term.args)}
    with loop.each_position():
        for each in held:
            if not needed.isdisjoint(each.places):
                _provide(loop, each, unpacked_before=unpacked_before)
        emit_work(loop.builder, loop.lanes, work, active)


def _provide(loop: ThreadLoop, held: Held, *, unpacked_before: bool) -> None:
    """Tells the emitter to read the held terms from their vector, where it would otherwise load or compute them."""
    builder = loop.builder
    vector = builder.resolve(held.vector)
    if held.is_fetched:
        vector = builder.temporary("v", vector, mutable=True)
    assert isinstance(vector.type, Packed)
    if unpacked_before and vector.type.element.nbytes < REGISTER_BYTES:
        # The compiler would otherwise keep the unpacked values from the last pass, in twice the registers.
        is_large = loop.positions.count * loop.lanes.vector > builder.target.tuning.lowering.max_unpacked
        builder.run(intrinsics.forget_origin(vector, from_ptxas=is_large and not held.is_fetched))
    for term, place in held.places.items():
        builder.scope.known[term] = vector[index_expression(place)]


def _early_loads(loop: ThreadLoop, works: Sequence[Work], *, cached: bool) -> dict[VectorAccess, dict[Term, Expr]]:
    """The streamed loads that can be made ahead of all the work, and with `cached` the other varying ones too."""
    loads: dict[VectorAccess, dict[Term, Expr]] = defaultdict(dict)
    for term in topological_order(term for work in works for term in work.terms):
        is_wanted = loop.varies(term) if cached else loop.is_streamed(term)
        if is_wanted and (found := vector_access_of(loop.lanes, term)) and not depends_on_reductions(term.args):
            access, place = found
            loads[access][term] = place
    return loads


def _emit_checked_indices(loop: ThreadLoop, held: Held) -> None:
    """An indirect load's address needs the checked indices that are its term's operands."""
    emit_values(loop.builder, next(iter(held.places)).args)


def prefetch_streams(loop: ThreadLoop, works: Sequence[Work]) -> None:
    """Asks L2 for the vectors that `works` stream, except those whose address has to be loaded first."""
    builder = loop.builder
    with loop.each_position():
        for access, places in _early_loads(loop, works, cached=False).items():
            if not next(iter(places)).args:
                pointer, offset = builder.parameters.input(access.node), builder.index(access.base)
                with builder.when(builder.predicate(access.predicate)):
                    builder.run(intrinsics.prefetch_to_l2(pointer, offset))


# ---- Registers


def _declare_registers(loop: ThreadLoop, type: Packed) -> Expression:
    return loop.in_slot(loop.builder.declare("held", loop.type_for_slots(type)))


def load_into_registers(loop: ThreadLoop, works: Sequence[Work], *, cached: bool = False) -> list[Held]:
    builder = loop.builder
    loads = {
        access: Held(_declare_registers(loop, packed_type_of(access)), places)
        for access, places in _early_loads(loop, works, cached=cached).items()
    }
    if loads:
        with builder.phase(LOADS):
            with loop.each_position():
                for access, held in loads.items():
                    _emit_checked_indices(loop, held)
                    builder.assign(builder.resolve(held.vector), load_vector(builder, access))
            if builder.is_timed:
                with loop.each_position():
                    builder.end_phase_with(*(builder.resolve(held.vector) for held in loads.values()))
    return list(loads.values())


def keep_between_passes(loop: ThreadLoop, works: Sequence[Work], loaded: Sequence[Held]) -> list[Held]:
    """Has each pass keep what later ones need in its smallest form, by adding to the `keeps` of `works`.

    That form is a value itself if it is narrower than the loads that it comes from, such as the bfloat16 sum of two
    bfloat16 tensors, or as wide and costly to compute. Otherwise it is those loads. A random number counts as a load,
    so that it is drawn only once.
    """
    most_repeated = loop.builder.target.tuning.lowering.max_repeated_instructions
    instructions: Counter[Term] = Counter()  # Along the longest way from each term's smallest form.
    smallest_form: dict[Term, tuple[Term, ...]] = {}
    computed_by: dict[Term, Work] = {}
    already_held = {term for held in loaded for term in held.places}
    kept = []
    for work in works:
        new_terms = topological_order(work.terms, lambda term: term in computed_by or not loop.varies(term))
        used = (*work.terms, *(arg for term in new_terms for arg in term.args))
        for term in (source for reused in used if reused in computed_by for source in smallest_form[reused]):
            if term not in already_held and term.op != "scanned":  # A scan holds its own results.
                already_held.add(term)
                kept.append(_keep(loop, term, computed_by[term]))
        for term in new_terms:
            computed_by[term] = work
            sources = tuple(dict.fromkeys(source for arg in term.args for source in smallest_form.get(arg, ())))
            is_source = loop.is_streamed(term) or term.op in ("uniform", "scanned")
            cost = _instructions(term) + max((instructions[arg] for arg in term.args), default=0)
            saved_bytes = sum(each.dtype.itemsize for each in sources) - term.dtype.itemsize
            is_better = term.op != "checked" and (saved_bytes > 0 or (saved_bytes == 0 and cost > most_repeated))
            smallest_form[term], instructions[term] = ((term,), 0) if is_source or is_better else (sources, cost)
    return kept


def _instructions(term: Term) -> int:
    op = "exp" if term.op in ("logistic", "coarse_tanh") else term.op
    return OPS[op].cost if op in OPS else 0


def _keep(loop: ThreadLoop, term: Term, work: Work) -> Held:
    registers = _declare_registers(loop, Packed(stored_type(term.dtype), loop.lanes.vector))
    work.keeps.append(Keep(registers, term))
    return held_as(loop, term, registers)


def held_as(loop: ThreadLoop, term: Term, vector: Expression, *, is_fetched: bool = False) -> Held:
    """A term that is the same in all lanes may be used outside the lane loop, so it is read from the first."""
    lane = loop.lanes.lane
    return Held(vector, {term: lane.expr if lane and lane in term.variables else Expr()}, is_fetched)


# ---- Shared memory


@dataclass(frozen=True)
class SharedSlots:
    """Each thread has slots of its own, so it needs no barrier between filling them and reading them."""

    loop: ThreadLoop
    loads: dict[VectorAccess, Held]
    stages: int  # The slots hold so many rows.

    @staticmethod
    def allocate(loop: ThreadLoop, works: Sequence[Work], threads: int, stage: Var | None) -> SharedSlots:
        """If there is a `stage`, it selects one of several sets of slots."""
        builder, count, stages = loop.builder, loop.positions.count, stage.extent if stage else 1
        # Neighbouring threads have neighbouring slots, which avoids bank conflicts.
        slot = Expr([(stage, count * threads)] if stage else []) + Expr([(loop.slot, threads)] if loop.slot else [])
        loads = {}
        for access, places in _early_loads(loop, works, cached=False).items():
            offset = builder.allocate_shared(max(access.nbytes, REGISTER_BYTES) * threads * count * stages)
            first = builder.temporary("staged", intrinsics.shared_array(packed_type_of(access), offset) + THREAD_INDEX)
            loads[access] = Held(first[index_expression(slot)], places, is_fetched=True)
        return SharedSlots(loop, loads, stages)

    def start_copies(self) -> None:
        """Starts the asynchronous copies of one row into the slots. The caller commits them as a batch."""
        builder = self.loop.builder
        with self.loop.each_position():
            for access, held in self.loads.items():
                _emit_checked_indices(self.loop, held)
                pointer, offset = builder.parameters.input(access.node), builder.index(access.base)
                slot, predicate = builder.resolve(held.vector), builder.predicate(access.predicate)
                builder.run(intrinsics.load_async(slot, pointer, offset, shape_of(access), predicate))
