"""The loop analysis: all that a scheduler may know about one kernel's axes, units and memory accesses.

    before:  total[i] = sum(x[i, j] * x[i, j]);  y[i, j] = x[i, j] * rsqrt(total[i]) * weight[j]
    after:   kept axis i, reduction axis j
             total has level ROW and is fed in the first pass; y has level FULL and is stored in the second
             x and y are streams; weight is a cached load

Reductions see the domain as a matrix. A row is one combination of the kept axes, and runs along the reduction axes,
whether or not those are contiguous in memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from ..indexing import NEVER, Expr, Var, extent_of, flatten, typical_extent
from ..indexing.sizes import is_static, typical
from ..ir import OPS, Kind, Node
from ..ir.graph import ancestors
from .loops.domain import Domain
from .loops.eager_strides import axis_order
from .loops.inline import Inliner
from .loops.pieces import split_into_pieces, values_of_pieces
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
        return _has_rows(self.domain)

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
        return len({_inner_axis(store, self.axes) for store in self.stores}) <= 1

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


def _has_rows(domain: Domain) -> bool:
    return any(is_reduction(unit) or is_scan(unit) for unit in domain.units)


def _inner_axis(access: Access, axes: Iterable[Var]) -> Var | None:
    """The axis along which `access` takes its smallest step."""
    moving = [axis for axis in axes if access.offset.coefficient(axis)]
    return min(moving, key=lambda axis: _step(access, axis), default=None)


def _step(access: Access, axis: Var) -> int:
    step = abs(access.offset.coefficient(axis))
    return step if is_static(step) else max(typical(step), 1)


def analyse(problem: Problem, domain: Domain, is_needed_outside: Callable[[Node], bool]) -> Analysis:
    """Raises Refused if the units cannot share a kernel. A single unit always can."""
    _check_positions(domain)
    domain, scan_axes = _along_scans(domain)
    stored = tuple(filter(is_needed_outside, domain.units))
    loads, stores = _accesses(domain, stored, ())
    axes = _memory_order(domain, loads, stores)
    chunk_sums = _chunk_sums(problem, domain)
    reduced = list(
        dict.fromkeys(
            _reduced_axes(domain, unit) for unit in domain.units if is_reduction(unit) and unit not in chunk_sums
        )
    )
    row_axes = _row_axes(reduced, axes, scan_axes)
    batch_axes = tuple(axis for axis in axes if len(reduced) > 1 and axis not in reduced[0] | reduced[1])
    if scan_axes:  # They keep their places among the axes, but take them in the scan's order.
        in_order = iter(scan_axes)
        axes = tuple(next(in_order) if axis in row_axes else axis for axis in axes)
    kept = frozenset(axes) - row_axes

    piece_axes: tuple[Var, ...] = ()
    if problem.settings.resize_scheduler and not scan_axes and not chunk_sums:
        domain, piece_axes = split_into_pieces(domain, [axis for axis in axes if axis in row_axes])
    if piece_axes:
        loads, stores = _accesses(domain, stored, piece_axes)
        axes = tuple(axis for axis in _memory_order(domain, loads, stores) if axis not in piece_axes)

    axes = (*batch_axes, *(axis for axis in axes if axis not in batch_axes))
    for unit in chunk_sums:
        chunk = _reduced_axes(domain, unit)
        demand(chunk == {*axes[-len(chunk) :]}, "a sum of neighbours does not run along the innermost axes")
    reduction_axes = tuple(axis for axis in axes if axis not in kept) if _has_rows(domain) else ()
    levels = _levels(domain, kept, batch_axes, chunk_sums)
    return Analysis(
        problem,
        domain,
        stored,
        piece_axes,
        axes,
        reduction_axes,
        batch_axes,
        levels,
        _pass_of_each_unit(domain, levels),
        loads,
        stores,
    )


def _check_positions(domain: Domain) -> None:
    """Within a kernel, a value passes from one unit to another in a register. So both must be at the same element."""
    for unit, placement in domain.units.items():
        demand(unit.op != "scatter" or unit.args[0] not in domain.units, "a scatter's base has to be written first")
        for read in (read for read in placement.reads if read.node in domain.units):
            demand(read.node.op != "scatter", "a scatter's result is complete only when its kernel has ended")
            if read.offset != domain.units[read.node].write.offset or OPS[unit.op].kind is Kind.SEGMENTED:
                raise Refused(f"{read.node.op} is read at another position than the one that computes it")


def _along_scans(domain: Domain) -> tuple[Domain, tuple[Var, ...]]:
    """The domain with its axes running in the direction of its scans, and those axes, the outermost first."""

    def positions() -> list[Expr]:
        return [placement.index[unit.attrs["axis"]] for unit, placement in domain.units.items() if is_scan(unit)]

    if not positions():
        return domain, ()
    first = positions()[0]
    domain = domain.mirrored(axis for axis in first.variables if first.coefficient(axis) < 0)
    axes = tuple(sorted(first.variables, key=lambda axis: -abs(typical(first.coefficient(axis)))))
    in_order = flatten([axis.expr for axis in axes], [axis.extent for axis in axes])
    demand(all(at == in_order for at in positions()), "the scans run along different axes, or in opposite directions")
    return domain, axes


def _accesses(
    domain: Domain, stored: tuple[Node, ...], piece_axes: tuple[Var, ...]
) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
    """The distinct loads and stores of all pieces, without those that can never run."""

    def in_every_piece(accesses: list[Access]) -> tuple[Access, ...]:
        if piece_axes:
            accesses = [access.substitute(values) for access in accesses for values in values_of_pieces(piece_axes)]
        return tuple(dict.fromkeys(access for access in accesses if access.predicate != NEVER))

    reads = [read for placement in domain.units.values() for read in placement.reads if read.node not in domain.units]
    return in_every_piece(reads), in_every_piece([domain.units[unit].write for unit in stored])


def _is_stream(access: Access, axes: tuple[Var, ...]) -> bool:
    """A broadcast repeats each address at least twice. A gather of whole rows, as in an embedding, is taken not to."""
    used = [axis for axis in axes if axis in access.offset.variables]
    has_loaded_index = len(used) < len(access.offset.variables)
    gathers_rows = has_loaded_index and axes[-1:] == tuple(used[-1:])
    return gathers_rows or 2 * typical_extent(used) > typical_extent(axes)


def _memory_order(domain: Domain, loads: tuple[Access, ...], stores: tuple[Access, ...]) -> tuple[Var, ...]:
    """The axes, outermost first. Pointwise work follows its stores, and a reduction the bulk of its traffic."""
    axes = domain.axes
    accesses = [*stores, *loads]
    if _has_rows(domain):
        nbytes = {a: typical_extent(set(axes) & a.offset.variables) * a.node.dtype.itemsize for a in accesses}
        bytes_along: Counter[Var | None] = Counter()
        for access, size in nbytes.items():
            bytes_along[_inner_axis(access, axes)] += size
        accesses.sort(key=lambda access: (-bytes_along[_inner_axis(access, axes)], -nbytes[access]))
    strides = [tuple(_step(access, axis) for axis in axes) for access in accesses]
    return tuple(axes[at] for at in axis_order(tuple(typical(axis.extent) for axis in axes), strides))


def _reduced_axes(domain: Domain, reduction: Node) -> frozenset[Var]:
    placement = domain.units[reduction]
    return placement.axes - placement.result_axes


def _chunk_sums(problem: Problem, domain: Domain) -> set[Node]:
    """Without another reduction to give the kernel its rows, they are ordinary reductions."""
    others = (unit for unit in domain.units if is_reduction(unit) and unit not in problem.chunk_sums)
    return problem.chunk_sums.intersection(domain.units) if any(others) else set()


def _row_axes(reduced: list[frozenset[Var]], axes: tuple[Var, ...], scan_axes: tuple[Var, ...]) -> frozenset[Var]:
    """The axes along which a row runs, given the sets that are reduced. Without any, the whole domain is one row.

    A norm's backward reduces over two separate sets of axes. Its rows run along the set with the innermost axis.
    """
    if scan_axes:
        demand(all(each == {*scan_axes} for each in reduced), "a reduction runs along other axes than a scan")
        return frozenset(scan_axes)
    if len(reduced) <= 1:
        return reduced[0] if reduced else frozenset(axes)
    along = [each for each in reduced if axes[-1] in each]
    demand(
        len(reduced) == 2 and along and reduced[0].isdisjoint(reduced[1]),
        "the reductions run along axes that are neither the same nor complementary",
    )
    return along[0]


def _levels(
    domain: Domain, kept: frozenset[Var], batch_axes: Iterable[Var], chunk_sums: Collection[Node]
) -> dict[Node, Level]:
    """A unit's level follows from the axes along which its result varies. Where two levels coincide, FULL wins."""
    everything = frozenset(domain.axes)
    reductions = [unit for unit in domain.units if is_reduction(unit) and unit not in chunk_sums]
    level_by_axes = {kept: Level.ROW} if reductions else {}
    if any(domain.units[unit].write.offset.variables != kept for unit in reductions):
        level_by_axes[(everything - kept).union(batch_axes)] = Level.COLUMN
    level_by_axes[everything] = Level.FULL
    levels = {}
    for unit, placement in domain.units.items():
        level = Level.CHUNK if unit in chunk_sums else level_by_axes.get(placement.result_axes)
        if level is None or ((is_reduction(unit) or is_scan(unit)) and placement.axes != everything):
            raise Refused(f"{unit.op} covers neither the whole domain, nor its rows or columns")
        levels[unit] = level
    return levels


def _pass_of_each_unit(domain: Domain, levels: Mapping[Node, Level]) -> dict[Node, int]:
    """A unit can run in the same pass as its producers, but only in the pass after a reduction that it reads."""
    pass_of: dict[Node, int] = {}
    for unit, placement in domain.units.items():
        producers = [read.node for read in placement.reads if read.node in domain.units]
        demand(all(levels[each] is not Level.CHUNK for each in producers), "sums of neighbours are only stored")
        # Column results exist only in the second kernel. Its units can read nothing else, and no other can read them.
        is_in_second_kernel = levels[unit] is Level.COLUMN and not is_reduction(unit)
        if any((levels[producer] is Level.COLUMN) != is_in_second_kernel for producer in producers):
            raise Refused("a reduction across rows is complete only after every row has been read")
        ready = [pass_of[producer] + 1 if is_reduction(producer) else pass_of[producer] for producer in producers]
        pass_of[unit] = max(ready, default=0)
    return pass_of
