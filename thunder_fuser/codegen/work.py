"""The work of one thread at one position: the values that it stores, adds to reductions, or keeps for a later pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ..indexing import Expr
from ..ir import Node
from ..ir.graph import FLOAT8S, NARROW_FLOATS
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes, VectorAccess
from ..scheduling.loops.terms import Access, Substitution, Term
from . import intrinsics
from .builder import KernelBuilder
from .emitter import each_lane, shape_of
from .kernel_ir.expressions import Call, Expression, Variable
from .kernel_ir.types import Each, Packed, Vec, computed_type
from .phases import STORES


@dataclass(frozen=True, eq=False)
class Store:
    access: Access
    value: Term
    indices: tuple[Term, ...] = ()  # For a scatter, the `checked` terms that its address needs.

    @property
    def combine(self) -> str:
        return self.access.node.attrs.get("combine", "set")


@dataclass(frozen=True)
class Feed:
    """Adds `operands` to `accumulator`. If that is an `Each`, every lane adds to an accumulator of its own."""

    accumulator: Expression  # It may hold placeholders.
    operands: tuple[Term, ...]
    needs_active: bool = False  # The accumulator spans rows, so a spare thread must not add its copy of a row.


@dataclass(frozen=True)
class Keep:
    """Packs the lanes of `value` into `registers`, from which a later pass reads them."""

    registers: Expression  # It may hold placeholders.
    value: Term


@dataclass
class Work:
    stores: list[Store] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    keeps: list[Keep] = field(default_factory=list)

    @property
    def terms(self) -> list[Term]:
        fed = (operand for feed in self.feeds for operand in feed.operands)
        stored = (term for store in self.stores for term in (store.value, *store.indices))
        return [*stored, *fed, *(_before_rounding(keep.value) for keep in self.keeps)]


def _before_rounding(term: Term) -> Term:
    """Packing rounds, so a value on its way to narrow storage need not be rounded first."""
    is_rounding = term.op == "cast" and term.dtype in (*NARROW_FLOATS, *FLOAT8S) and term.args[0].dtype == torch.float32
    return term.args[0] if is_rounding else term


def stores_of(
    analysis: Analysis, level: Level, pieces: Iterable[Substitution], pass_index: int | None = None
) -> list[Store]:
    """The stores of the results at `level`, for each piece. With `pass_index`, only those of that pass."""
    units = [unit for unit in analysis.stored if analysis.levels[unit] is level]
    if pass_index is not None:
        # An argument is overwritten only in the last pass, since the earlier ones may read it again.
        last = analysis.passes - 1
        units = [
            unit for unit in units if pass_index == (last if unit in analysis.in_place else analysis.pass_of[unit])
        ]
    return [_store(analysis, unit, piece) for piece in pieces for unit in units]


def _store(analysis: Analysis, unit: Node, piece: Substitution) -> Store:
    term = piece(analysis.body.values[unit])
    if term.op == "scattered":
        return Store(term.detail, _before_rounding(term.args[0]), term.args[1:])
    return Store(analysis.domain.units[unit].write.substitute(piece.values), _before_rounding(term))


def emit_work(builder: KernelBuilder, lanes: Lanes | None, work: Work, active: Expression | None = None) -> None:
    """Every load comes before every store, which is what makes an update in place safe.

    `active` is false in a spare thread, which repeats another thread's work only to take part in its shuffles and
    barriers. Every effect on memory must therefore be under that predicate.
    """
    lane = lanes.lane if lanes else None
    width = lane.extent if lane else 1

    def declare_vector(stem: str, dtype: torch.dtype, length: int = width) -> Variable:
        return builder.declare(stem, Vec(computed_type(dtype), length))

    # The lane loop fills these vectors, and the statements after it use them whole.
    vector_stores = _vector_stores(lanes, work.stores) if lanes and lane else {}
    wide_accesses = dict.fromkeys(wide for wide, _ in vector_stores.values())
    stored = {wide: declare_vector("y", wide.access.node.dtype, wide.access.width) for wide in wide_accesses}
    vector_feeds = [feed for feed in work.feeds if lane and not isinstance(feed.accumulator.type, Each)]
    fed_terms = dict.fromkeys(operand for feed in vector_feeds for operand in feed.operands)
    fed = {term: declare_vector("x", term.dtype) for term in fed_terms}
    kept = {keep: declare_vector("x", keep.value.dtype) for keep in work.keeps}

    roots = work.terms
    with each_lane(builder, lanes, roots) as root_values:
        values = dict(zip(roots, root_values, strict=True))
        this_lane = builder.value_of(lane) if lane else 0
        for term, vector in fed.items():
            builder.assign(vector[this_lane], values[term])
        for keep, vector in kept.items():
            builder.assign(vector[this_lane], values[_before_rounding(keep.value)])
        for feed in work.feeds:
            if feed not in vector_feeds:
                accumulator = builder.resolve(feed.accumulator)
                own = accumulator[this_lane] if lane else accumulator
                _emit_feed(builder, feed, own, [values[term] for term in feed.operands], active)
        single_stores = []
        for store in work.stores:
            if store in vector_stores:
                wide, place = vector_stores[store]
                builder.assign(stored[wide][builder.index(place)], values[store.value])
            else:
                pointer, offset = builder.parameters.output(store.access.node), builder.index(store.access.offset)
                single_stores.append(intrinsics.store(pointer, offset, (), values[store.value], store.combine))
        _emit_stores(builder, active, single_stores)

    for feed in vector_feeds:
        _emit_feed(builder, feed, builder.resolve(feed.accumulator), [fed[term] for term in feed.operands], active)
    for keep, vector in kept.items():
        assert isinstance(keep.registers.type, Packed)
        builder.assign(builder.resolve(keep.registers), intrinsics.pack(keep.registers.type, vector))
    _emit_stores(builder, active, [wide.call(builder, vector) for wide, vector in stored.items()])


def _emit_stores(builder: KernelBuilder, active: Expression | None, stores: Sequence[Call]) -> None:
    builder.end_phase_with(*(store.arguments[-1] for store in stores))
    with builder.phase(STORES):
        _run_if(builder, active, stores)


def _emit_feed(
    builder: KernelBuilder,
    feed: Feed,
    accumulator: Expression,
    operands: Sequence[Expression],
    active: Expression | None,
) -> None:
    _run_if(builder, active if feed.needs_active else None, [intrinsics.accumulate(accumulator, *operands)])


def _run_if(builder: KernelBuilder, predicate: Expression | None, calls: Sequence[Call]) -> None:
    if calls:
        with builder.when(predicate):
            for call in calls:
                builder.run(call)


@dataclass(frozen=True)
class _VectorStore:
    access: VectorAccess
    scatter: Store | None  # A scatter shares its vector with no other store, since two may have the same address.

    def call(self, builder: KernelBuilder, vector: Expression) -> Call:
        pointer, offset = builder.parameters.output(self.access.node), builder.index(self.access.base)
        combine = self.scatter.combine if self.scatter else "set"
        return intrinsics.store(
            pointer, offset, shape_of(self.access), vector, combine, streaming=builder.streams_stores
        )


def _vector_stores(lanes: Lanes, stores: Sequence[Store]) -> dict[Store, tuple[_VectorStore, Expr]]:
    """The stores that fill a vector access, alone or interleaved with others, each with a lane's place in it."""
    sharing: dict[_VectorStore, dict[Store, Expr]] = defaultdict(dict)
    for store in stores:
        has_lane_index = any(lanes.lane in index.variables for index in store.indices)
        if not has_lane_index and (found := lanes.vector_access(store.access)):
            access, place = found
            sharing[_VectorStore(access, store if store.indices else None)][store] = place
    return {
        store: (wide, place)
        for wide, places in sharing.items()
        if len(places) * lanes.vector == wide.access.width
        for store, place in places.items()
    }
