"""The work of one thread at one position: values to store, and values to feed to reductions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from ..ir.graph import NARROW_FLOATS
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes, VectorAccess
from ..scheduling.loops.terms import Access, Substitution, Term
from .emitter import Emitter, vector_access_shape, vector_type
from .expressions import STORED_TYPES
from .kernel_ir import Declare, Do, If


@dataclass(frozen=True)
class Feed:
    """Adds `operands` to the reducer `state`, or with `across` each lane to its own reducer in `state`."""

    state: str
    operands: tuple[Term, ...]
    across: bool = False
    only_if: str | None = None


@dataclass
class Work:
    stores: list[tuple[Access, Term]] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    keeps: list[tuple[str, Term]] = field(default_factory=list)  # Assignments to packed registers.
    stores_if: str | None = None

    @property
    def terms(self) -> list[Term]:
        fed = (operand for feed in self.feeds for operand in feed.operands)
        return [*(term for _, term in self.stores), *fed, *(before_rounding(term) for _, term in self.keeps)]


def before_rounding(term: Term) -> Term:
    """Packing rounds, so a value on its way to 16-bit storage need not be rounded first."""
    is_rounding = term.op == "cast" and term.dtype in NARROW_FLOATS and term.args[0].dtype == torch.float32
    return term.args[0] if is_rounding else term


def stores_of(
    analysis: Analysis, level: Level, places: Iterable[Substitution], phase: int | None = None
) -> list[tuple[Access, Term]]:
    """An argument is overwritten only in the last pass, since the earlier ones may read it again."""
    units = [unit for unit in analysis.stored if analysis.levels[unit] is level]
    if phase is not None:
        last = analysis.passes - 1
        units = [unit for unit in units if phase == (last if unit in analysis.in_place else analysis.phases[unit])]
    return [
        (analysis.domain.units[unit].write.substitute(place.values), before_rounding(place(analysis.body.values[unit])))
        for place in places
        for unit in units
    ]


def emit_work(em: Emitter, lanes: Lanes | None, work: Work) -> None:
    """Every load comes before every store, which is what makes an update in place safe."""
    width = lanes.vector if lanes else 1
    lane = "[e]" if width > 1 else ""
    vector_accesses = _store_vector_accesses(lanes, work.stores) if lanes and width > 1 else {}
    vectors = {
        vector_access: _declare(em, "y", vector_access.node.dtype, vector_access.width)
        for vector_access, _ in vector_accesses.values()
        if vector_access
    }
    gathered = [operand for feed in work.feeds if not feed.across for operand in feed.operands] if lane else []
    fed = {term: _declare(em, "x", term.dtype, width) for term in dict.fromkeys(gathered)}
    kept = {target: _declare(em, "x", term.dtype, width) for target, term in work.keeps}

    roots = work.terms
    with em.each_lane(lanes, roots) as codes:
        code = dict(zip(roots, codes, strict=True))
        for term, name in fed.items():
            em.add(Do(f"{name}[e] = {code[term]}"))
        for target, term in work.keeps:
            em.add(Do(f"{kept[target]}{lane or '[0]'} = {code[before_rounding(term)]}"))
        for feed in work.feeds:
            if feed.across or not lane:
                _predicated(em, feed.only_if, [f"{feed.state}{lane}.add({', '.join(code[t] for t in feed.operands)})"])
        scattered = []
        for access, term in work.stores:
            vector_access, place = vector_accesses.get(access, (None, ""))
            if vector_access:
                em.add(Do(f"{vectors[vector_access]}[{place}] = {code[term]}"))
            else:
                pointer = em.resources.pointer(access.node, written=True)
                scattered.append(f"store({pointer}, {em.index(access.offset)}, {code[term]})")
        _predicated(em, work.stores_if, scattered)

    for feed in work.feeds:
        if lane and not feed.across:
            em.add(Do(f"{feed.state}.add({', '.join(fed[term] for term in feed.operands)})"))
    for target, term in work.keeps:
        em.add(Do(f"{target} = pack<{STORED_TYPES[term.dtype]}>({kept[target]})"))
    wide = [
        f"store{vector_access_shape(w)}({em.resources.pointer(w.node, written=True)}, {em.index(w.base)}, {name})"
        for w, name in vectors.items()
    ]
    _predicated(em, work.stores_if, wide)


def _declare(em: Emitter, stem: str, dtype: torch.dtype, width: int) -> str:
    em.add(Declare(vector_type(dtype, width), name := em.resources.name(stem)))
    return name


def _predicated(em: Emitter, condition: str | None, effects: Sequence[str]) -> None:
    with em.inside(If(condition)) if condition and effects else nullcontext():
        for effect in effects:
            em.add(Do(effect))


def _store_vector_accesses(
    lanes: Lanes, stores: Sequence[tuple[Access, Term]]
) -> dict[Access, tuple[VectorAccess | None, str]]:
    """The stores that fill a vector access, alone or interleaved with others, each with a lane's place in it."""
    sharing: dict[VectorAccess, dict[Access, str]] = defaultdict(dict)
    for access, _ in stores:
        if fit := lanes.vector_access(access):
            sharing[fit[0]][access] = repr(fit[1])
    return {
        access: (vector_access, place)
        for vector_access, places in sharing.items()
        if len(places) * lanes.vector == vector_access.width
        for access, place in places.items()
    }
