"""The loop-domain analysis: the roles of a domain's axes and units, and every access to memory.

Reductions see the domain as a matrix. A row is one combination of the kept axes, and runs along the reduction axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ..indexing import NEVER, Expr, Var, extent_of
from ..ir import OPS, Kind, Node
from ..ir.graph import ancestors
from .loops.domain import Domain
from .loops.eager_strides import axis_order
from .loops.inline import Inliner
from .loops.problem import Problem
from .loops.terms import Access, Term, Terms

MAX_PIECES = 12  # A thread holds the operands of all its pieces at once.


class Refused(Exception):
    """Why some units cannot be one kernel, or why a scheduler or a schedule does not fit them."""


def demand(holds: object, reason: str) -> None:
    """Raises Refused with `reason`, which users will see, unless `holds` is true."""
    if not holds:
        raise Refused(reason)


class Level(Enum):
    FULL = auto()  # One value for each point of the domain.
    ROW = auto()  # One for each row.
    COLUMN = auto()  # One for each position along the rows.


@dataclass(frozen=True)
class Body:
    """The units as terms over the domain's axes."""

    terms: Terms
    values: dict[Node, Term]
    operands: dict[Node, Term]  # Of the reductions.


@dataclass(frozen=True)
class Analysis:
    problem: Problem
    domain: Domain
    stored: tuple[Node, ...]  # The units that are needed outside.
    piece_axes: tuple[Var, ...]  # Short axes that end at the boundaries of cats and pads; a thread unrolls them.
    axes: tuple[Var, ...]  # All the others, from the outermost in memory to the innermost.
    reduction_axes: tuple[Var, ...]  # Empty if nothing is reduced.
    levels: Mapping[Node, Level]
    phases: Mapping[Node, int]  # The pass over a row in which a unit can be computed, or a reduction be fed.
    loads: tuple[Access, ...]  # Those of each piece apart.
    stores: tuple[Access, ...]
    in_place: Mapping[Node, Node] = field(default_factory=dict)  # From a stored unit to the argument it overwrites.

    @property
    def kept_axes(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduction_axes)

    def reductions(self, level: Level | None = None) -> list[Node]:
        return [u for u in self.domain.units if is_reduction(u) and level in (None, self.levels[u])]

    @property
    def passes(self) -> int:
        """How often a row has to be gone through."""
        per_element = (u for u in self.domain.units if is_reduction(u) or self.levels[u] is Level.FULL)
        return 1 + max(self.phases[unit] for unit in per_element)

    @property
    def rows_are_contiguous(self) -> bool:
        return not self.axes or self.axes[-1] in self.reduction_axes

    @property
    def has_row_dependent_broadcast(self) -> bool:
        """Whether a broadcast operand changes both along and between rows, as RoPE's does. L1 would not have it."""
        variables = [load.offset.variables for load in self.loads if load not in self.streams]
        return any(used & {*self.kept_axes} and used & {*self.reduction_axes[-1:]} for used in variables)

    @property
    def piece_values(self) -> list[dict[Var, Expr]]:
        return _piece_values(self.piece_axes)

    @cached_property
    def streams(self) -> tuple[Access, ...]:
        """The accesses that touch new memory at about every point, loads first. The rest are served by caches."""
        return tuple(access for access in (*self.loads, *self.stores) if _is_stream(access, self.axes))

    def bytes_of(self, accesses: Iterable[Access]) -> int:
        touched: dict[Node, int] = {}
        for access in accesses:
            used = [axis for axis in self.axes if axis in access.offset.variables or access in self.streams]
            touched[access.node] = touched.get(access.node, 0) + extent_of(used)
        return sum(min(count, node.numel) * node.dtype.itemsize for node, count in touched.items())

    @cached_property
    def bytes_moved(self) -> int:
        return self.bytes_of(self.loads) + self.bytes_of(self.stores)

    def misalignment(self, node: Node) -> int:
        return self.problem.misalignment(self.in_place.get(node, node))

    @cached_property
    def nodes(self) -> list[Node]:
        """All that the kernel computes."""
        loaded = {read.node for placement in self.domain.units.values() for read in placement.reads}

        def is_elsewhere(node: Node) -> bool:
            return node in loaded or node in self.domain.boundary or node.op in ("input", "scalar")

        reached = ancestors(self.domain.units, is_elsewhere)
        return [node for node in reached if node in self.domain.units or not is_elsewhere(node)]

    @cached_property
    def body(self) -> Body:
        body = Body(Terms(), {}, {})
        inliner = Inliner(self.problem, body.terms, self.domain.boundary, body.values)
        for unit, placement in self.domain.units.items():
            term = inliner.compute(unit, placement.index)
            if is_reduction(unit):
                body.operands[unit] = term
                term = body.terms.reduced(unit, (placement.write.offset,))
            body.values[unit] = term
        return body


def is_reduction(node: Node) -> bool:
    return OPS[node.op].kind is Kind.REDUCTION


def inner_axis(access: Access, axes: Iterable[Var]) -> Var | None:
    """The axis along which `access` takes its smallest step."""
    moving = [axis for axis in axes if access.offset.coefficient(axis)]
    return min(moving, key=lambda axis: abs(access.offset.coefficient(axis)), default=None)


def analyse(problem: Problem, domain: Domain, is_needed: Callable[[Node], bool]) -> Analysis:
    """Raises Refused if the units cannot share a kernel. A single unit always can."""
    for placement in domain.units.values():
        for read in placement.reads:
            if read.node in domain.units and read.offset != domain.units[read.node].write.offset:
                raise Refused(f"{read.node.op} is read at another position than the one that computes it")
    stored = tuple(filter(is_needed, domain.units))
    loads, stores = _accesses(domain, stored, ())
    axes = _memory_order(domain, loads, stores)
    reduction_axes = _reduction_axes(domain, axes)
    pieces: tuple[Var, ...] = ()
    if problem.settings.resize_scheduler:
        domain, pieces = _split_at_boundaries(domain, [axis for axis in axes if axis in reduction_axes])
    kept = frozenset(axes) - reduction_axes
    if pieces:
        loads, stores = _accesses(domain, stored, pieces)
        axes = tuple(axis for axis in _memory_order(domain, loads, stores) if axis not in pieces)
    levels = _levels(domain, kept)
    phases = _phases(domain, levels)
    reduces = any(map(is_reduction, domain.units))
    reduction_axes = tuple(axis for axis in axes if axis not in kept) if reduces else ()
    return Analysis(problem, domain, stored, pieces, axes, reduction_axes, levels, phases, loads, stores)


def _piece_values(pieces: tuple[Var, ...]) -> list[dict[Var, Expr]]:
    combinations = itertools.product(*(range(piece.extent) for piece in pieces))
    return [{piece: Expr(constant=at) for piece, at in zip(pieces, chosen, strict=True)} for chosen in combinations]


def _accesses(
    domain: Domain, stored: tuple[Node, ...], pieces: tuple[Var, ...]
) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
    def unrolled(accesses: list[Access]) -> tuple[Access, ...]:
        each = (access.substitute(values) for access in accesses for values in _piece_values(pieces))
        return tuple(dict.fromkeys(access for access in (each if pieces else accesses) if access.predicate != NEVER))

    reads = [read for placement in domain.units.values() for read in placement.reads if read.node not in domain.units]
    return unrolled(reads), unrolled([domain.units[unit].write for unit in stored])


def _is_stream(access: Access, axes: tuple[Var, ...]) -> bool:
    used = [axis for axis in axes if axis in access.offset.variables]
    gathers_rows = len(used) < len(access.offset.variables) and axes[-1:] == tuple(used[-1:])
    return gathers_rows or 2 * extent_of(used) > extent_of(axes)


def _memory_order(domain: Domain, loads: tuple[Access, ...], stores: tuple[Access, ...]) -> tuple[Var, ...]:
    """Elementwise work follows its stores. A reduction follows the bulk of its traffic."""
    axes = domain.axes
    accesses = [*stores, *loads]
    if any(map(is_reduction, domain.units)):
        weight = {a: extent_of(set(axes) & a.offset.variables) * a.node.dtype.itemsize for a in accesses}
        votes: dict[Var | None, int] = {}
        for access, size in weight.items():
            votes[inner_axis(access, axes)] = votes.get(inner_axis(access, axes), 0) + size
        accesses.sort(key=lambda access: (-votes[inner_axis(access, axes)], -weight[access]))
    steps = [tuple(abs(access.offset.coefficient(axis)) for axis in axes) for access in accesses]
    return tuple(axes[at] for at in axis_order(tuple(axis.extent for axis in axes), steps))


def _reduction_axes(domain: Domain, axes: tuple[Var, ...]) -> frozenset[Var]:
    reduced = list(
        dict.fromkeys(p.axes - p.write.offset.variables for unit, p in domain.units.items() if is_reduction(unit))
    )
    if len(reduced) < 2:
        return reduced[0] if reduced else frozenset(axes)
    if len(reduced) > 2 or reduced[0] != frozenset(axes) - reduced[1]:
        raise Refused("the reductions run along axes that are neither the same nor complementary")
    return reduced[0] if axes[-1] in reduced[0] else reduced[1]


def _levels(domain: Domain, kept: frozenset[Var]) -> dict[Node, Level]:
    everything = frozenset(domain.axes)
    reductions = [unit for unit in domain.units if is_reduction(unit)]
    known = {kept: Level.ROW} if reductions else {}
    if any(domain.units[unit].write.offset.variables != kept for unit in reductions):
        known[everything - kept] = Level.COLUMN
    known[everything] = Level.FULL
    levels = {}
    for unit, placement in domain.units.items():
        level = known.get(placement.write.offset.variables)
        if level is None or (is_reduction(unit) and placement.axes != everything):
            raise Refused(f"{unit.op} covers neither the whole domain, nor its rows or columns")
        levels[unit] = level
    return levels


def _phases(domain: Domain, levels: Mapping[Node, Level]) -> dict[Node, int]:
    phases: dict[Node, int] = {}
    for unit, placement in domain.units.items():
        producers = [read.node for read in placement.reads if read.node in domain.units]
        finishes_columns = levels[unit] is Level.COLUMN and not is_reduction(unit)
        if any((levels[producer] is Level.COLUMN) != finishes_columns for producer in producers):
            raise Refused("a reduction across rows is complete only after every row has been read")
        phases[unit] = max((phases[producer] + is_reduction(producer) for producer in producers), default=0)
    return phases


def _split_at_boundaries(domain: Domain, candidates: list[Var]) -> tuple[Domain, tuple[Var, ...]]:
    """Splits axes so that every switch of a cat or a pad falls between two pieces, where it needs no test."""
    pieces: list[Var] = []
    for axis in reversed(candidates):
        branches = (branch for placement in domain.units.values() for branch in placement.branches)
        conditions = [c for branch in branches for c in branch if c.variables == {axis}]
        cuts = [abs(c.constant + (c.coefficient(axis) < 0)) if c.coefficient(axis) else 1 for c in conditions]
        width = math.gcd(axis.extent, *cuts)
        if width == axis.extent or extent_of(pieces) * axis.extent // width > MAX_PIECES:
            continue
        at = domain.axes.index(axis)
        domain = domain.split(axis, width) if width > 1 else domain
        pieces.insert(0, domain.axes[at])
    return domain, tuple(pieces)
