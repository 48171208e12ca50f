"""Vectorisation: how the lanes of a thread cover some axes, and which accesses then become wide ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...indexing import Expr, Predicate, Var, extent_of, unravel
from ...indexing.strides import span
from ...ir import Node
from ..analysis import Analysis
from ..arguments import VECTOR_BYTES
from .terms import Access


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


class Lanes:
    """Lane `e` of vector `i` is element `head + i * vector + e` in the row-major order of `axes`.

    With `peel`, `head` skips as many elements as make the widest stream's vectors aligned; else it is 0. `outer`
    gives the values of the other axes. The elements before the first vector and after the last are the edges.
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
        self.head_variable: tuple[Var, Expr] | None = None  # With its definition, if it differs between rows.
        self._aligned = Expr()  # Known to be a multiple of `vector`.
        if peel and (anchor := self._anchor()):
            start = anchor.offset.substitute(dict.fromkeys(axes, Expr())).substitute(outer or {})
            start += analysis.misalignment(anchor.node)
            self.head = start * -1 % vector
            if self.head.terms:
                self.head_variable = Var("head", vector), self.head
                self.head = self.head_variable[0].expr
                self._aligned = start + self.head
        self.count = (self.extent - self.head.low) // vector  # Of vectors, at the most.
        self.position = Var("i", self.count)
        self.lane = Var("e", vector) if vector > 1 else None
        self.element = self.head + self.position.expr * vector + (self.lane.expr if self.lane else 0)
        self.values = unravel(self.element, axes)

    @property
    def edge_count(self) -> int:
        """At the most."""
        return 2 * self.vector - 2 if self.head_variable else self.extent - self.count * self.vector

    def _anchor(self) -> Access | None:
        known = {*self.analysis.axes}
        fitting = [
            access
            for access in self.analysis.streams
            if access.offset.coefficient(self.axes[-1]) == 1 and access.offset.variables <= known
        ]
        return max(fitting, key=lambda access: access.node.dtype.itemsize, default=None)

    def vector_access(self, access: Access) -> tuple[VectorAccess, Expr] | None:
        """The vector access that holds the element for every lane, and each lane's place in it. None for a gather."""
        node, offset, lane = access.node, access.offset, self.lane
        if lane is None or all(lane not in expr.variables for expr in (offset, *access.predicate)):
            return VectorAccess(node, offset, access.predicate, 1, 1), Expr()
        step = offset.coefficient(lane)
        if step == -1:
            place = lane.expr * -1 + lane.high
        elif step == 1 or (step in (2, 4) and step * self.vector * node.dtype.itemsize <= 4 * VECTOR_BYTES):
            place = lane.expr * step + offset.constant % step
        else:
            return None
        base, width = offset - place, abs(step) * self.vector
        if any(lane in expr.variables for expr in (base, *access.predicate)):
            return None
        # A strided access takes in the gaps, so the gaps at its ends must belong to the tensor too.
        if step > 1 and (base.multiple_of % step or span(node.shape, self.analysis.problem.strides[node]) % step):
            return None
        address = base + self.analysis.misalignment(node)
        widest = min(width, VECTOR_BYTES // node.dtype.itemsize)
        align = max(
            math.gcd(address.multiple_of, widest), math.gcd((address - self._aligned).multiple_of, widest, self.vector)
        )
        return VectorAccess(node, base, access.predicate, width, align), place

    def _vector_accesses(self, accesses: Sequence[Access]) -> tuple[set[VectorAccess], list[Access]]:
        found = [(access, self.vector_access(access.substitute(self.values))) for access in accesses]
        return {fit[0] for _, fit in found if fit}, [access for access, fit in found if not fit]

    def instructions_per_element(self) -> float:
        """Of memory instructions. A narrow one costs most as a store, which then writes part of a sector."""
        analysis = self.analysis
        weights = {a.node: 2 for a in analysis.streams} | {a.node: 3 for a in analysis.stores}
        moving = [a for a in (*analysis.loads, *analysis.stores) if a.offset.variables & {*self.axes}]
        vector_accesses, gathers = self._vector_accesses(moving)
        wide = sum(
            weights.get(vector_access.node, 1) * vector_access.width / vector_access.align
            for vector_access in vector_accesses
        )
        return wide / self.vector + sum(1.5 * weights.get(gather.node, 1) for gather in gathers)

    def instructions_along(self, axes: Sequence[Var]) -> float:
        """The memory instructions for each element that a thread repeats at every step along `axes`."""
        accesses = (*self.analysis.loads, *self.analysis.stores)
        vector_accesses, gathers = self._vector_accesses(
            [access for access in accesses if access.offset.variables & {*axes}]
        )
        return sum(vector_access.width / vector_access.align for vector_access in vector_accesses) / self.vector + len(
            gathers
        )

    def loaded_bytes(self) -> int:
        """What one vector's streamed loads take up in registers or in shared memory."""
        vector_accesses, gathers = self._vector_accesses([a for a in self.analysis.loads if a in self.analysis.streams])
        sizes = [vector_access.nbytes for vector_access in vector_accesses] + [
            a.node.dtype.itemsize * self.vector for a in gathers
        ]
        return max(sum(max(size, 4) for size in sizes), 4)


def widest_vector(analysis: Analysis) -> int:
    """The lanes that fill a 16-byte access of the widest stream."""
    settings = analysis.problem.settings
    if not (settings.vectorize and settings.expr_simplify):
        return 1
    return VECTOR_BYTES // max((access.node.dtype.itemsize for access in analysis.streams), default=4)


def best_lanes(analysis: Analysis, axes: Sequence[Var], *, edges: bool) -> tuple[Lanes, bool]:
    """The lanes with the fewest memory instructions, and whether they peel. Without `edges`, vectors fit exactly."""
    extent = extent_of(axes)
    best, peeled = Lanes(analysis, axes, 1), False
    fewest = scalar = best.instructions_per_element()
    vector = widest_vector(analysis)
    while vector > 1:
        ragged = edges and extent >= 4 * vector
        for peel in (False, True) if ragged else (False,) if extent % vector == 0 else ():
            lanes = Lanes(analysis, axes, vector, peel)
            # Edges run one element at a time, which is not worth it for a short row.
            instructions = lanes.instructions_per_element() + lanes.edge_count * len(analysis.streams) / extent
            if instructions < fewest or (not analysis.streams and best.vector == 1):
                best, peeled, fewest = lanes, peel, instructions
            if best is lanes and not lanes.edge_count and fewest * vector <= scalar:
                return best, peeled
        vector //= 2
    return best, peeled
