"""The loop analysis: all that a scheduler may know about one kernel's axes, units and memory accesses.

    before:  total[i] = sum(x[i, j] * x[i, j]);  y[i, j] = x[i, j] * rsqrt(total[i]) * weight[j]
    after:   kept axis i, reduction axis j
             total has level ROW and is fed in the first pass; y has level FULL and is stored in the second
             x and y are streams; weight is a cached load

Reductions see the domain as a matrix. A row is one combination of the kept axes, and runs along the reduction axes,
whether or not those are contiguous in memory. `loops/analyser.py` makes an analysis.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ..indexing import Expr, Var, extent_of, typical_extent
from ..indexing.sizes import typical
from ..ir import OPS, Kind, Node
from ..ir.graph import ancestors
from .loops.domain import Domain
from .loops.inline import Inliner
from .loops.pieces import values_of_pieces
from .loops.problem import Problem
from .loops.terms import Access, Term, Terms


class Refused(Exception):
    """Why some units cannot be one kernel, or why a scheduler or a schedule does not fit them."""


def demand(holds: object, reason: str) -> None:
    """Raises Refused with `reason`, which users will see, unless `holds` is true."""
    if not holds:
        raise Refused(reason)


class Level(Enum):
    """How many values a unit has."""

    FULL = auto()  # One value for each point of the domain.
    ROW = auto()  # One value for each row.
    COLUMN = auto()  # One value for each position along the rows, and for each sample if there are batch axes.
    CHUNK = auto()  # One value for each few neighbours along the innermost axes. Only a later kernel reads it.


@dataclass(frozen=True)
class Body:
    """The units as terms over the domain's axes."""

    terms: Terms
    values: dict[Node, Term]  # The value of each unit.
    operands: dict[Node, Term]  # What each reduction is fed.


@dataclass(frozen=True)
class Analysis:
    problem: Problem
    domain: Domain
    stored: tuple[Node, ...]  # The units that are needed outside the kernel.
    piece_axes: tuple[Var, ...]  # Short axes that a thread unrolls, so that cats and pads need no test.
    axes: tuple[Var, ...]  # All other axes, from the outermost in memory to the innermost.
    reduction_axes: tuple[Var, ...]  # Those of `axes` along which a row runs. Empty if nothing is reduced or scanned.
    batch_axes: tuple[Var, ...]  # The first of `axes`. Rows are reduced across only among those that agree on these.
    levels: Mapping[Node, Level]
    pass_of: Mapping[Node, int]  # The pass over a row, from 0, in which each unit is computed or each reduction is fed.
    loads: tuple[Access, ...]  # Each piece has its own loads.
    stores: tuple[Access, ...]  # Each piece has its own stores.
    in_place: Mapping[Node, Node] = field(default_factory=dict)  # From a stored unit to the argument it overwrites.

    @property
    def kept_axes(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduction_axes)

    def reductions(self, level: Level | None = None) -> list[Node]:
        """The units that are reductions, or only those whose results have `level`."""
        return [u for u in self.domain.units if is_reduction(u) and level in (None, self.levels[u])]

    @property
    def scans(self) -> list[Node]:
        return list(filter(is_scan, self.domain.units))

    @property
    def has_rows(self) -> bool:
        """It may have rows and no reduction axes, if all of those have become pieces."""
        return has_rows(self.domain)

    @property
    def passes(self) -> int:
        """How many passes over each row the kernel makes."""
        per_element = (u for u in self.domain.units if is_reduction(u) or self.levels[u] is Level.FULL)
        return 1 + max(self.pass_of[unit] for unit in per_element)

    @property
    def rows_are_contiguous(self) -> bool:
        return not self.axes or self.axes[-1] in self.reduction_axes

    @property
    def stores_agree(self) -> bool:
        """Whether all stores have the same innermost axis, so that one thread mapping coalesces them all."""
        return len({store.inner_axis(self.axes) for store in self.stores}) <= 1

    @property
    def has_row_dependent_broadcast(self) -> bool:
        """Whether a broadcast operand changes both along and between rows, as RoPE's tables do. It would miss L1."""
        variables = [load.offset.variables for load in self.cached_loads]
        return any(used & {*self.kept_axes} and used & {*self.reduction_axes[-1:]} for used in variables)

    @property
    def piece_values(self) -> list[dict[Var, Expr]]:
        return values_of_pieces(self.piece_axes)

    @cached_property
    def streams(self) -> tuple[Access, ...]:
        """The accesses that touch new memory at about every point of the domain, loads first."""
        return tuple(access for access in (*self.loads, *self.stores) if _is_stream(access, self.axes))

    @cached_property
    def streamed_loads(self) -> tuple[Access, ...]:
        return tuple(load for load in self.loads if load in self.streams)

    @cached_property
    def cached_loads(self) -> tuple[Access, ...]:
        """The loads of broadcast operands, such as a bias. They repeat their addresses, so the caches serve them."""
        return tuple(load for load in self.loads if load not in self.streams)

    def bytes_of(self, accesses: Iterable[Access]) -> int:
        """The typical memory traffic of `accesses`, if no element is moved twice."""
        return sum(min(typical(reached), typical(size)) for reached, size in self.traffic_of(accesses))

    def traffic_of(self, accesses: Iterable[Access]) -> list[tuple[int, int]]:
        """For each tensor, the bytes that `accesses` reach if they never repeat an address, and the bytes it has."""
        touched: dict[Node, int] = {}
        for access in accesses:
            used = [axis for axis in self.axes if axis in access.offset.variables or access in self.streams]
            touched[access.node] = touched.get(access.node, 0) + extent_of(used)
        return [(count * node.dtype.itemsize, node.nbytes) for node, count in touched.items()]

    @cached_property
    def bytes_moved(self) -> int:
        return self.bytes_of(self.loads) + self.bytes_of(self.stores)

    def has_op(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def misalignment(self, node: Node) -> int:
        """As `Problem.misalignment`, but a unit that is written in place lies where its argument does."""
        return self.problem.misalignment(self.in_place.get(node, node))

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the kernel computes, inlined ones included, in topological order."""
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
            elif is_scan(unit):
                term = body.terms.scanned(unit, term, placement.write.offset)
            body.values[unit] = term
        return body


def is_reduction(node: Node) -> bool:
    return OPS[node.op].kind is Kind.REDUCTION


def is_scan(node: Node) -> bool:
    return OPS[node.op].kind is Kind.SCAN


def has_rows(domain: Domain) -> bool:
    return any(is_reduction(unit) or is_scan(unit) for unit in domain.units)


def _is_stream(access: Access, axes: tuple[Var, ...]) -> bool:
    """A broadcast repeats each address at least twice. A gather of whole rows, as in an embedding, is taken not to."""
    used = [axis for axis in axes if axis in access.offset.variables]
    has_loaded_index = len(used) < len(access.offset.variables)
    gathers_rows = has_loaded_index and axes[-1:] == tuple(used[-1:])
    return gathers_rows or 2 * typical_extent(used) > typical_extent(axes)
