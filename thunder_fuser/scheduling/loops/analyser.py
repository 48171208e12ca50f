"""Works out the `Analysis` of a domain, or finds that its units cannot share a kernel.

It orders the axes by how they lie in memory, tells those along which the rows run, and gives each unit a level and a
pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from ...indexing import NEVER, Expr, Var, flatten, typical_extent
from ...indexing.sizes import typical
from ...ir import OPS, Kind, Node
from ..analysis import Analysis, Level, Refused, demand, has_rows, is_reduction, is_scan
from .domain import Domain
from .eager_strides import axis_order
from .pieces import split_into_pieces, values_of_pieces
from .problem import Problem
from .terms import Access


def analyse(problem: Problem, domain: Domain, is_needed_outside: Callable[[Node], bool]) -> Analysis:
    """Raises Refused if the units cannot share a kernel. A single unit always can."""
    _check_positions(domain)
    domain, scan_axes = _along_scans(domain)
    stored = tuple(filter(is_needed_outside, domain.units))
    loads, stores = _accesses(domain, stored, ())
    axes = _memory_order(domain, loads, stores)
    chunk_sums = _chunk_sums(problem, domain)
    reductions = [unit for unit in domain.units if is_reduction(unit) and unit not in chunk_sums]
    reduced = list(dict.fromkeys(_reduced_axes(domain, unit) for unit in reductions))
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
    reduction_axes = tuple(axis for axis in axes if axis not in kept) if has_rows(domain) else ()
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


def _memory_order(domain: Domain, loads: tuple[Access, ...], stores: tuple[Access, ...]) -> tuple[Var, ...]:
    """The axes, outermost first. Pointwise work follows its stores, and a reduction the bulk of its traffic."""
    axes = domain.axes
    accesses = [*stores, *loads]
    if has_rows(domain):
        nbytes = {a: typical_extent(set(axes) & a.offset.variables) * a.node.dtype.itemsize for a in accesses}
        bytes_along: Counter[Var | None] = Counter()
        for access, size in nbytes.items():
            bytes_along[access.inner_axis(axes)] += size
        accesses.sort(key=lambda access: (-bytes_along[access.inner_axis(axes)], -nbytes[access]))
    strides = [tuple(access.step_along(axis) for axis in axes) for access in accesses]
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
