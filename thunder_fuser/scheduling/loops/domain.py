"""Loop domains: common axes for several units, found by matching the memory that they share."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from ...indexing import Expr, Predicate, Var, extent_of, flatten
from ...ir import OPS, Kind, Node
from .inline import Index, Inliner, offset_of
from .problem import Problem
from .terms import Access, Terms, substitute_predicate, topological_order


@dataclass(frozen=True)
class Placement:
    """A unit on a domain's axes. Each combination of the axes in `index` is one element of it, or of its operand."""

    index: Index
    write: Access
    reads: tuple[Access, ...]  # Of inputs and of other units.
    branches: tuple[Predicate, ...]  # Where its cats and pads switch.

    @property
    def axes(self) -> frozenset[Var]:
        return frozenset().union(*(at.variables for at in self.index))

    def substitute(self, values: Mapping[Var, Expr]) -> Placement:
        return Placement(
            tuple(at.substitute(values) for at in self.index),
            self.write.substitute(values),
            tuple(read.substitute(values) for read in self.reads),
            tuple(substitute_predicate(branch, values) for branch in self.branches),
        )


@dataclass(frozen=True)
class Domain:
    axes: tuple[Var, ...]
    units: Mapping[Node, Placement]  # In topological order.
    boundary: Container[Node]  # Every unit of the problem, here or in another kernel.

    def split(self, axis: Var, inner_extent: int) -> Domain:
        outer, inner = Var("axis", axis.extent // inner_extent), Var("axis", inner_extent)
        at = self.axes.index(axis)
        axes = (*self.axes[:at], outer, inner, *self.axes[at + 1 :])
        return self.substitute({axis: outer.expr * inner_extent + inner.expr}, axes)

    def substitute(self, values: Mapping[Var, Expr], axes: tuple[Var, ...]) -> Domain:
        units = {unit: placement.substitute(values) for unit, placement in self.units.items()}
        return Domain(axes, units, self.boundary)

    def accesses(self) -> Iterator[Access]:
        """Writes come first."""
        yield from (placement.write for placement in self.units.values())
        for placement in self.units.values():
            yield from placement.reads


def domain_of(problem: Problem, unit: Node, boundary: Container[Node]) -> Domain:
    is_reduction = OPS[unit.op].kind is Kind.REDUCTION
    shape = unit.args[0].shape if is_reduction else unit.shape
    axes = {dim: Var("axis", size) for dim, size in enumerate(shape) if size > 1}
    index = tuple(axes[dim].expr if dim in axes else Expr() for dim in range(len(shape)))
    own = tuple(at for dim, at in enumerate(index) if not is_reduction or dim not in unit.attrs["axes"])
    terms = topological_order([Inliner(problem, Terms(), boundary, {}).compute(unit, index)])
    placement = Placement(
        index,
        Access(unit, offset_of(problem, unit, own)),
        tuple(term.detail for term in terms if term.op == "load"),
        tuple(term.detail for term in terms if term.op == "select"),
    )
    domain = Domain(tuple(axes.values()), {unit: placement}, boundary)
    while found := _divided_axis(domain):
        domain = domain.split(*found)
    return domain


def _divided_axis(domain: Domain) -> tuple[Var, int] | None:
    """An axis that a reshape divides evenly, and the extent of its inner part."""
    exprs = [access.offset for access in domain.accesses()]
    exprs += [condition for placement in domain.units.values() for branch in placement.branches for condition in branch]
    for expr in exprs:
        for division in expr.divisions():
            for axis, step in _steps(division.operand, domain.axes):
                inner, uneven = divmod(division.divisor, step)
                if not uneven and 1 < inner < axis.extent and axis.extent % inner == 0:
                    return axis, inner
    return None


def _steps(offset: Expr, axes: Container[Var]) -> list[tuple[Var, int]]:
    return [(atom, abs(step)) for atom, step in offset.terms if isinstance(atom, Var) and atom in axes]


def merge(first: Domain, second: Domain) -> Domain | None:
    """Both on the axes of the larger, or None if the smaller's axes have no counterparts.

    Any one-to-one matching is valid. The analysis checks whether this one lets units pass values to each other.
    """
    large, small = (first, second) if extent_of(first.axes) >= extent_of(second.axes) else (second, first)
    matched: dict[Var, Var] = {}
    while len(matched) < len(small.axes):
        pair = _next_pair(large, small, matched)
        if pair is None:
            return None
        ours, theirs = pair
        if ours.extent == theirs.extent:
            matched[theirs] = ours
        elif ours.extent > theirs.extent:
            large = large.split(ours, theirs.extent)
        else:
            small = small.split(theirs, ours.extent)
    small = small.substitute({theirs: ours.expr for theirs, ours in matched.items()}, large.axes)
    units = dict(sorted({**large.units, **small.units}.items(), key=lambda item: item[0].id))
    return Domain(large.axes, units, large.boundary)


def _next_pair(large: Domain, small: Domain, matched: Mapping[Var, Var]) -> tuple[Var, Var] | None:
    """Two free axes that take the same step through one buffer, and whose extents divide one another."""
    free_large = [axis for axis in large.axes if axis not in matched.values()]
    free_small = [axis for axis in small.axes if axis not in matched]
    ours, theirs = _first_offsets(large), _first_offsets(small)
    shared = sorted(
        (node for node in theirs if node in ours),
        key=lambda node: (node not in large.units and node not in small.units, -node.nbytes),
    )
    offsets = [(ours[node], theirs[node]) for node in shared]
    if extent_of(free_large) == extent_of(free_small):
        offsets.append((_row_major(free_large), _row_major(free_small)))
    for our_offset, their_offset in offsets:
        for b, their_step in _steps(their_offset, free_small):
            for a, our_step in _steps(our_offset, free_large):
                if our_step == their_step and (a.extent % b.extent == 0 or b.extent % a.extent == 0):
                    return a, b
    return None


def _first_offsets(domain: Domain) -> dict[Node, Expr]:
    offsets: dict[Node, Expr] = {}
    for access in domain.accesses():
        offsets.setdefault(access.node, access.offset)
    return offsets


def _row_major(axes: list[Var]) -> Expr:
    return flatten([axis.expr for axis in axes], [axis.extent for axis in axes])
