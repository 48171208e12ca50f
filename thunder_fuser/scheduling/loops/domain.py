"""Loop domains: common loop axes for several units, found by matching the memory that they share.

    before:  for a, b in (64, 4096):      total[a] += x[a * 4096 + b]
             for c, d, e in (8, 8, 4096): y[...] = x[c * 32768 + d * 4096 + e] / total[c * 8 + d]
    after:   for c, d, e in (8, 8, 4096): both, with a = c * 8 + d and b = e

Two axes match if they take the same step through a buffer that both domains touch. Where their extents differ, the
longer one is split.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...indexing import Expr, Predicate, Var, extent_of, flatten, typical_extent, unravel
from ...indexing.sizes import divides, known_equal, upper
from ...ir import OPS, Kind, Node
from .inline import Index, Inliner, looped_over, offset_of
from .problem import Problem
from .terms import Access, Terms, substitute_predicate, topological_order


@dataclass(frozen=True)
class Placement:
    """One unit on a domain's axes."""

    # The position of the unit's element, in terms of the axes. See `looped_over` for a reduction and a scatter.
    index: Index
    write: Access  # Where its result would lie in memory, whether or not it is stored.
    reads: tuple[Access, ...]  # What it reads of inputs and of other units.
    branches: tuple[Predicate, ...]  # The conditions on which its cats and pads select.

    @property
    def axes(self) -> frozenset[Var]:
        return frozenset().union(*(at.variables for at in self.index))

    @property
    def result_axes(self) -> frozenset[Var]:
        """The axes along which the unit has different results."""
        return self.axes if self.write.node.op == "scatter" else self.write.offset.variables

    def substitute(self, values: Mapping[Var, Expr]) -> Placement:
        return Placement(
            tuple(at.substitute(values) for at in self.index),
            self.write.substitute(values),
            tuple(read.substitute(values) for read in self.reads),
            tuple(substitute_predicate(branch, values) for branch in self.branches),
        )


@dataclass(frozen=True)
class Domain:
    """A nest of loops, and the units that are computed in it."""

    axes: tuple[Var, ...]
    units: Mapping[Node, Placement]  # In topological order.
    boundary: Container[Node]  # Every unit of the problem, here or in another kernel. Inlining stops at these.

    def split(self, axis: Var, inner_extent: int) -> Domain:
        """Replaces `axis` by an outer and an inner axis. `inner_extent` must divide its extent."""
        outer, inner = Var("axis", axis.extent // inner_extent), Var("axis", inner_extent)
        at = self.axes.index(axis)
        axes = (*self.axes[:at], outer, inner, *self.axes[at + 1 :])
        return self.substitute({axis: outer.expr * inner_extent + inner.expr}, axes)

    def substitute(self, values: Mapping[Var, Expr], axes: tuple[Var, ...]) -> Domain:
        units = {unit: placement.substitute(values) for unit, placement in self.units.items()}
        return Domain(axes, units, self.boundary)

    def mirrored(self, axes: Iterable[Var]) -> Domain:
        """With these axes running the other way."""
        return self.substitute({axis: axis.expr * -1 + axis.high for axis in axes}, self.axes)

    def coalesced(self) -> Domain:
        """Joins each pair of axes that all accesses run through as one, such as the height and width of an image."""
        exprs = [expr for access in self.accesses() for expr in (access.offset, *access.predicate)]
        exprs += [condition for unit in self.units.values() for branch in unit.branches for condition in branch]
        divided = {axis for expr in exprs for division in expr.divisions() for axis in division.variables}
        for outer, inner in itertools.permutations((axis for axis in self.axes if axis not in divided), 2):
            if all(known_equal(each.coefficient(outer), each.coefficient(inner) * inner.extent) for each in exprs):
                both = Var("axis", outer.extent * inner.extent)
                axes = tuple(both if axis is outer else axis for axis in self.axes if axis is not inner)
                return self.substitute(unravel(both.expr, (outer, inner)), axes).coalesced()
        return self

    def accesses(self) -> Iterator[Access]:
        """Every access of every unit, the writes first."""
        yield from (placement.write for placement in self.units.values())
        for placement in self.units.values():
            yield from placement.reads


def domain_of(problem: Problem, unit: Node, boundary: Container[Node]) -> Domain:
    """The loops of one unit alone: an axis for each dimension above 1, split further where that removes a division."""
    is_reduction = OPS[unit.op].kind is Kind.REDUCTION
    shape = looped_over(unit).shape
    axes = {dim: Var("axis", size) for dim, size in enumerate(shape) if size > 1}
    index = tuple(axes[dim].expr if dim in axes else Expr() for dim in range(len(shape)))
    result_index = tuple(at for dim, at in enumerate(index) if not is_reduction or dim not in unit.attrs["axes"])
    value = Inliner(problem, Terms(), boundary, {}).compute(unit, index)
    terms = topological_order([value, value.detail.body] if value.op == "segment" else [value])
    reads = tuple(term.detail for term in terms if term.op == "load")
    placement = Placement(
        index,
        value.detail if value.op == "scattered" else Access(unit, offset_of(problem, unit, result_index)),
        reads,
        (
            *(term.detail for term in terms if term.op == "select"),
            *(read.predicate for read in reads if read.predicate),
        ),
    )
    domain = Domain(tuple(axes.values()), {unit: placement}, boundary)
    while found := _axis_to_split(domain):
        domain = domain.split(*found)
    return domain


def _axis_to_split(domain: Domain) -> tuple[Var, int] | None:
    """An axis that a reshape divides evenly, and the extent of its inner part.

    Splitting `i` of extent 64 at 8 turns `i // 8` and `i % 8` into plain axes.
    """
    exprs = [access.offset for access in domain.accesses()]
    exprs += [condition for placement in domain.units.values() for branch in placement.branches for condition in branch]
    for expr in exprs:
        for division in expr.divisions():
            for axis, step in _steps(division.operand, domain.axes):
                inner = division.divisor // step if divides(step, division.divisor) else 1
                if upper(inner) > 1 and divides(inner, axis.extent) and not known_equal(inner, axis.extent):
                    return axis, inner
    return None


def _steps(offset: Expr, axes: Container[Var]) -> list[tuple[Var, int]]:
    """Those of `axes` in which `offset` is linear, each with the size of its step."""
    return [(atom, abs(step)) for atom, step in offset.terms if isinstance(atom, Var) and atom in axes]


def merge(first: Domain, second: Domain) -> Domain | None:
    """One domain with the units of both, or None if an axis of the smaller has no counterpart in the larger.

    Any one-to-one matching is valid. The analysis checks whether this one lets units pass values to each other.
    """
    return _matched(first, second) or _matched(first.coalesced(), second.coalesced())


def _matched(first: Domain, second: Domain) -> Domain | None:
    large, small = (first, second) if typical_extent(first.axes) >= typical_extent(second.axes) else (second, first)
    matched: dict[Var, Var] = {}  # From each axis of the smaller domain to its counterpart.
    while len(matched) < len(small.axes):
        pair = _next_pair(large, small, matched)
        if pair is None:
            return None
        large_axis, small_axis, are_opposed = pair
        if are_opposed:
            small = small.mirrored([small_axis])
        if known_equal(large_axis.extent, small_axis.extent):
            matched[small_axis] = large_axis
        elif divides(small_axis.extent, large_axis.extent):
            large = large.split(large_axis, small_axis.extent)
        else:
            small = small.split(small_axis, large_axis.extent)
    small = small.substitute({small_axis: large_axis.expr for small_axis, large_axis in matched.items()}, large.axes)
    units = dict(sorted({**large.units, **small.units}.items(), key=lambda item: item[0].id))
    return Domain(large.axes, units, large.boundary)


def _next_pair(large: Domain, small: Domain, matched: Mapping[Var, Var]) -> tuple[Var, Var, bool] | None:
    """Two free axes that take the same step through one buffer, and whose extents divide one another.

    The last result says whether they take it in opposite directions, as on the two sides of a flip.
    """
    free_large = [axis for axis in large.axes if axis not in matched.values()]
    free_small = [axis for axis in small.axes if axis not in matched]
    large_offsets, small_offsets = _first_offsets(large), _first_offsets(small)

    # A value that passes between the two must be matched, so it comes first. Then larger tensors save more traffic.
    def priority(node: Node) -> tuple[bool, int]:
        return node not in large.units and node not in small.units, -node.typical_bytes

    shared = sorted((node for node in small_offsets if node in large_offsets), key=priority)
    offsets = [(large_offsets[node], small_offsets[node]) for node in shared]
    # As a last resort, two sets of axes with equally many points are matched in row-major order.
    if known_equal(extent_of(free_large), extent_of(free_small)):
        offsets.append((_row_major(free_large), _row_major(free_small)))
    for large_offset, small_offset in offsets:
        for small_axis, small_step in _steps(small_offset, free_small):
            for large_axis, large_step in _steps(large_offset, free_large):
                a, b = large_axis.extent, small_axis.extent
                if known_equal(large_step, small_step) and (divides(a, b) or divides(b, a)):
                    steps = large_offset.coefficient(large_axis), small_offset.coefficient(small_axis)
                    return large_axis, small_axis, not known_equal(*steps)
    return None


def _first_offsets(domain: Domain) -> dict[Node, Expr]:
    """For each tensor that the domain touches, the offset of its write, or else of its first read."""
    offsets: dict[Node, Expr] = {}
    for access in domain.accesses():
        offsets.setdefault(access.node, access.offset)
    return offsets


def _row_major(axes: list[Var]) -> Expr:
    return flatten([axis.expr for axis in axes], [axis.extent for axis in axes])
