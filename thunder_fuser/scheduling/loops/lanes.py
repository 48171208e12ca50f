"""Vectorisation: how the lanes of a thread cover some axes, and which accesses then become vector accesses.

before:  y[n] = x[n] * scale[n // 1024]
after:   n = i * 8 + e, for the lanes e = 0..7 of vector i
         x and y are each one access of 8 elements at i * 8, and scale is one scalar load at i // 128
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...indexing import Expr, Predicate, Var, at_least_zero, conjunction, extent_of, typical_extent, unravel
from ...indexing.sizes import common_divisor, constant_term, divides, is_static, lower, typical, upper
from ...indexing.strides import span
from ...ir import Node
from ..analysis import Analysis
from ..arguments import VECTOR_BYTES
from ..target import SECTOR_BYTES, Target
from .terms import Access

REGISTER_BYTES = 4
# A strided access loads its gaps too, and may grow to this many bytes that way.
MAX_STRIDED_BYTES = 4 * VECTOR_BYTES


@dataclass(frozen=True)
class VectorAccess:
    """`width` neighbouring elements of `node` from `base`, whose address is a multiple of `align` elements."""

    node: Node
    base: Expr
    predicate: Predicate
    width: int
    align: int

    @property
    def nbytes(self) -> int:
        return self.width * self.node.dtype.itemsize

    @property
    def instructions(self) -> float:
        """An instruction moves only as many elements as the address is known to be aligned to."""
        return self.width / self.align


class Lanes:
    """Lane `e` of vector `i` is element `head + i * vector + e` in the row-major order of `axes`.

    With `peel`, `head` skips as many elements as make the widest stream's vectors aligned. Without, it is 0. `outer`
    gives the values of the other axes, on which `head` may depend. The elements before the first vector and after the
    last are the edges, and are handled one at a time.
    """

    def __init__(
        self,
        analysis: Analysis,
        axes: Sequence[Var],
        vector: int,
        peel: bool = False,
        outer: Mapping[Var, Expr] | None = None,
    ) -> None:
        self.analysis, self.axes, self.vector, self.extent = analysis, tuple(axes), vector, extent_of(axes)
        self.head = Expr()
        # If the head differs between rows, this is the variable that holds it, and that variable's definition.
        self.head_variable: tuple[Var, Expr] | None = None
        # Peeling makes this a multiple of `vector`, although the expression alone does not show it.
        self._aligned = Expr()
        if peel and (anchor := self._anchor()):
            start = anchor.offset.substitute(dict.fromkeys(axes, Expr())).substitute(outer or {})
            start += analysis.misalignment(anchor.node)
            # Where the addresses fall, as in a scan from the end, a vector has to end at a boundary.
            start = start if anchor.offset.coefficient(axes[-1]) == 1 else (start + 1) * -1
            self.head = start * -1 % vector
            if self.head.terms:
                self.head_variable = Var("head", vector), self.head
                self.head = self.head_variable[0].expr
                self._aligned = start + self.head
        self.count = (self.extent - self.head.low) // vector  # An upper bound on the whole vectors.
        self.typical_count = typical(self.count)
        self.position = Var("i", self.count)
        self.lane = Var("e", vector) if vector > 1 else None
        self.element = self.head + self.position.expr * vector + (self.lane.expr if self.lane else 0)
        self.values = unravel(self.element, axes)
        # The taps of a window differ only in their constants, and substituting is slow, above all on symbolic sizes.
        self._sum_at_lanes = functools.cache(lambda varying: varying.substitute(self.values))
        self._condition_at_lanes = functools.cache(lambda condition: at_least_zero(self._at_lanes(condition)))
        self._in_each_lane = functools.cache(self._split_by_lane)

    def _at_lanes(self, expr: Expr) -> Expr:
        return self._sum_at_lanes(Expr(expr.terms)) + expr.constant

    def _split_by_lane(self, varying: Expr) -> tuple[Expr, list[int]] | None:
        """What all lanes share of `varying`, and the constant that each adds. None if they differ by more."""
        assert self.lane is not None
        start, constants = None, []
        for at in range(self.vector):
            offset = varying.substitute({self.lane: Expr(constant=at)})
            if not is_static(offset.constant) or (start is not None and Expr(offset.terms) != start):
                return None
            start = Expr(offset.terms)
            constants.append(offset.constant)
        return (start, constants) if start is not None else None

    @property
    def edge_count(self) -> int:
        """The elements outside whole vectors, unless the head differs between rows."""
        return self.extent - self.count * self.vector

    @property
    def most_edges(self) -> int:
        """An upper bound on those elements, in any row and at any size."""
        most = 2 * self.vector - 2
        return most if self.head_variable else min(upper(self.edge_count), most)

    def _anchor(self) -> Access | None:
        """The stream that peeling aligns: the widest one that is contiguous and has no loaded index."""
        known = {*self.analysis.axes}
        fitting = [
            access
            for access in self.analysis.streams
            if abs(access.offset.coefficient(self.axes[-1])) == 1 and access.offset.variables <= known
        ]
        return max(fitting, key=lambda access: access.node.dtype.itemsize, default=None)

    def vector_access(self, access: Access) -> tuple[VectorAccess, Expr] | None:
        """The vector access that serves `access` for every lane, and each lane's place in it. None for a gather.

        The lanes may share one element, or step through memory by 1, -1, 2 or 4 elements.
        """
        node, offset, lane = access.node, access.offset, self.lane
        if lane is None or all(lane not in expr.variables for expr in (offset, *access.predicate)):
            return VectorAccess(node, offset, access.predicate, width=1, align=1), Expr()
        step = offset.coefficient(lane)
        if not is_static(step):
            return None
        if step == -1:
            place = lane.expr * -1 + lane.high
        elif step == 1 or (step in (2, 4) and step * self.vector * node.dtype.itemsize <= MAX_STRIDED_BYTES):
            place = lane.expr * step + offset.constant % step
        else:
            return None
        base, width = offset - place, abs(step) * self.vector
        if any(lane in expr.variables for expr in (base, *access.predicate)):
            return None
        # A strided access takes in the gaps, so the gaps at its ends must belong to the tensor too.
        if step > 1 and (
            base.multiple_of % step or not divides(step, span(node.shape, self.analysis.problem.strides[node]))
        ):
            return None
        return VectorAccess(node, base, access.predicate, width, self._alignment(node, base, width)), place

    def covering_vectors(self, access: Access) -> list[tuple[VectorAccess, int]] | None:
        """For a load that `vector_access` cannot serve: each lane's aligned vector, and its place in it.

        The lanes have to lie at fixed distances, as in `x[j - 1]`, `x[3 * j]` or `x[j // 2]`. A vector is loaded if it
        lies in the tensor, even for lanes whose own predicate fails. The caller has to give those lanes zeros.
        """
        node, lane, constant = access.node, self.lane, access.offset.constant
        split = self._in_each_lane(Expr(access.offset.terms)) if lane and not self.head_variable else None
        if split is None:
            return None
        # Of a constant that changes, such as a row's length less one, the part that is fixed counts as a distance.
        fixed = constant_term(constant)
        start, distances = split[0] + (constant - fixed), [fixed + each for each in split[1]]
        size = span(node.shape, self.analysis.problem.strides[node])
        width = common_divisor(
            VECTOR_BYTES // node.dtype.itemsize, start.multiple_of, size, self.analysis.misalignment(node)
        )
        needed = {distance // width for distance in distances}
        # Many vectors pay if as many loads share them, as the taps of a filter's weight do.
        are_shared = max(needed) - min(needed) < sum(load.node is node for load in self.analysis.loads)
        if width == 1 or (2 * len(needed) > max(self.vector, 4) + 2 and not are_shared):
            return None
        for_all_lanes = [condition for condition in access.predicate if lane not in condition.variables]

        def vector_at(base: Expr) -> VectorAccess:
            return VectorAccess(node, base, conjunction([*for_all_lanes, base, base * -1 + (size - 1)]), width, width)

        vectors = {number: vector_at(start + number * width) for number in needed}
        return [(vectors[distance // width], distance % width) for distance in distances]

    def _alignment(self, node: Node, base: Expr, width: int) -> int:
        """The elements of which the address at `base` is proven to be a multiple, up to one full instruction."""
        address = base + self.analysis.misalignment(node)
        widest = min(width, VECTOR_BYTES // node.dtype.itemsize)
        by_strides = math.gcd(address.multiple_of, widest)
        by_peeling = max(
            math.gcd(rest.multiple_of, widest, self.vector)
            for rest in (address - self._aligned, address + self._aligned)
        )
        return max(by_strides, by_peeling)

    def _classify(self, accesses: Iterable[Access]) -> tuple[set[VectorAccess], list[Access]]:
        """The vector accesses that serve `accesses`, and those that stay gathers or scatters."""
        vectors, gathers = set(), []
        for access in accesses:
            moved = Access(
                access.node,
                self._at_lanes(access.offset),
                tuple(each for condition in access.predicate for each in self._condition_at_lanes(condition)),
            )
            if found := self.vector_access(moved):
                vectors.add(found[0])
            elif access.node not in self.analysis.domain.units and (covering := self.covering_vectors(moved)):
                vectors.update(vector for vector, _ in covering)
            else:
                gathers.append(access)
        return vectors, gathers

    def _accesses_along(self, axes: Sequence[Var]) -> list[Access]:
        accesses = (*self.analysis.loads, *self.analysis.stores)
        return [access for access in accesses if not access.offset.variables.isdisjoint(axes)]

    def instructions_per_element(self, target: Target) -> float:
        """The memory instructions for each element, weighted by what each kind costs."""
        tuning = target.tuning.vectors
        weights = {access.node: tuning.streamed_load_weight for access in self.analysis.streams}
        weights |= {store.node: tuning.store_weight for store in self.analysis.stores}
        vectors, gathers = self._classify(self._accesses_along(self.axes))
        per_vector = sum(weights.get(access.node, 1) * access.instructions for access in vectors)
        per_gather = (tuning.gather_weight * weights.get(gather.node, 1) for gather in gathers)
        return per_vector / self.vector + sum(per_gather)

    def instructions_along(self, axes: Sequence[Var]) -> float:
        """The memory instructions for each element that a thread repeats at every step along `axes`."""
        vectors, gathers = self._classify(self._accesses_along(axes))
        return sum(access.instructions for access in vectors) / self.vector + len(gathers)

    def wasted_bytes(self, target: Target) -> int:
        """What the accesses that lie across the lanes cost beyond their own bytes."""
        across = accesses_across(self.analysis, self.axes[-1]) if self.axes else []
        return len(across) * target.tuning.cost.sector_bytes * typical_extent(self.analysis.axes)

    def loaded_bytes(self) -> int:
        """The bytes that one vector's streamed loads take up in registers or in shared memory. Never zero."""
        vectors, gathers = self._classify(self.analysis.streamed_loads)
        sizes = [access.nbytes for access in vectors]
        sizes += [gather.node.dtype.itemsize * self.vector for gather in gathers]
        return max(sum(max(size, REGISTER_BYTES) for size in sizes), REGISTER_BYTES)


def widest_vector(analysis: Analysis) -> int:
    """The lanes that fill a 16-byte access of the widest stream."""
    settings = analysis.problem.settings
    if not (settings.vectorize and settings.expr_simplify):
        return 1
    return VECTOR_BYTES // max((access.node.dtype.itemsize for access in analysis.streams), default=4)


def best_lanes(analysis: Analysis, axes: Sequence[Var], target: Target, *, edges: bool) -> tuple[Lanes, bool]:
    """The lanes with the fewest memory instructions, and whether they peel. Without `edges`, vectors fit exactly."""
    extent = extent_of(axes)
    best, best_peels = Lanes(analysis, axes, 1), False
    fewest = scalar_instructions = best.instructions_per_element(target)
    for vector, peel in _candidates(extent, widest_vector(analysis), target, edges=edges):
        lanes = Lanes(analysis, axes, vector, peel)
        # The edges run one element at a time, which makes them costly in a short row.
        for_edges = lanes.most_edges * len(analysis.streams) / typical(extent)
        instructions = lanes.instructions_per_element(target) + for_edges
        # With no streams to tell the candidates apart, any vector beats none.
        if instructions < fewest or (not analysis.streams and best.vector == 1):
            best, best_peels, fewest = lanes, peel, instructions
            if not lanes.most_edges and instructions * vector <= scalar_instructions:
                break  # Every access has the full width, so no narrower vector can do better.
    return best, best_peels


def _candidates(extent: int, widest: int, target: Target, *, edges: bool) -> Iterator[tuple[int, bool]]:
    """Each vector width above 1 that can cover `extent` elements, the widest first, and whether to peel."""
    vector = widest
    while vector > 1:
        if edges and lower(extent) >= target.tuning.vectors.min_vectors_with_edges * vector:
            yield vector, False
            yield vector, True
        elif divides(vector, extent):
            yield vector, False
        vector //= 2


def accesses_across(analysis: Analysis, lane_axis: Var) -> list[Access]:
    """Those of a kernel with rows that take a sector for each element, and that no thread can make once for many."""
    rows, along = {*analysis.kept_axes}, {*analysis.reduction_axes}
    return [
        access
        for access in (*analysis.loads, *analysis.stores)
        if abs(typical(access.offset.coefficient(lane_axis))) * access.node.dtype.itemsize >= SECTOR_BYTES
        and (access in analysis.streams or (access.offset.variables & rows and access.offset.variables & along))
    ]
