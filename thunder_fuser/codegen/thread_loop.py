"""The loop in which one thread visits its share of the positions along some axes.

for (int u = 0; u < count; ++u) {       // `u` is the slot.
  const int i = first + u * step;       // `i` is the position.
  if (i < limit) ...
}
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..indexing import Expr, Var
from ..ir import Node
from ..scheduling.analysis import Analysis
from ..scheduling.loops.lanes import Lanes
from ..scheduling.loops.terms import Substitution, Term
from .builder import KernelBuilder
from .indices import placeholder
from .kernel_ir.expressions import Expression
from .kernel_ir.types import Array, Type


@dataclass(frozen=True)
class Positions:
    """The `count` positions of one thread: `first`, `first + step`, and so on. Expressions may hold placeholders."""

    variable: Var  # It holds the current position.
    axes: tuple[Var, ...]  # The loop axes that `variable` runs over.
    first: Expression
    step: int
    count: int
    limit: Expression  # Positions from here on do not exist.
    ragged: bool  # Whether a thread can reach the limit, and so has to test for it.
    stride: Expression | None = None  # If given, the thread does the same again this much further on, up to the limit.
    relocate: Callable[[Expression], Expression] | None = None  # Maps the number that is counted to the position.
    unroll: int | None = None  # If given, the loop is unrolled only this far.


@dataclass(frozen=True, eq=False)
class ThreadLoop:
    """`Positions` with the lanes and the terms at each. A kernel opens it once for its loads and once for each pass."""

    builder: KernelBuilder
    lanes: Lanes
    positions: Positions
    slot: Var | None  # It numbers the thread's positions, if there are several.
    pieces: Sequence[Substitution]  # For each piece, this rewrites the analysis's terms to the loop's variables.
    streamed: frozenset[Node]

    @staticmethod
    def over(
        builder: KernelBuilder, analysis: Analysis, lanes: Lanes, positions: Positions, axis_values: Mapping[Var, Expr]
    ) -> ThreadLoop:
        slot = Var("u", positions.count) if positions.count > 1 else None
        pieces = [Substitution(analysis.body.terms, {**axis_values, **piece}) for piece in analysis.piece_values]
        return ThreadLoop(
            builder, lanes, positions, slot, pieces, frozenset(access.node for access in analysis.streams)
        )

    @contextmanager
    def each_position(self, *, predicated: bool = True) -> Iterator[Expression]:
        """Opens the loop, and gives the position. Unless `predicated`, it visits those beyond the limit too."""
        builder, positions = self.builder, self.positions
        with builder.unrolled_loop(self.slot, positions.unroll) if self.slot else builder.block():
            value = positions.first + placeholder(self.slot) * positions.step if self.slot else positions.first
            counted = builder.define("n" if positions.relocate else positions.variable.name, builder.resolve(value))
            with builder.when(self.is_within_limit(counted) if predicated else None):
                position = counted
                if positions.relocate:
                    position = builder.define(positions.variable.name, builder.resolve(positions.relocate(counted)))
                builder.bind(positions.variable, position)
                builder.define_axes(positions.variable, positions.axes)
                yield position

    def is_within_limit(self, counted: Expression) -> Expression | None:
        """The predicate that a position exists, or None if all of them do."""
        return counted < self.builder.resolve(self.positions.limit) if self.positions.ragged else None

    def type_for_slots(self, type: Type) -> Type:
        """The type of a variable that has a `type` for each of the thread's positions."""
        return Array(type, self.slot.extent) if self.slot else type

    def in_slot(self, variable: Expression) -> Expression:
        """The current position's element of such a variable."""
        return variable[placeholder(self.slot)] if self.slot else variable

    def varies(self, term: Term) -> bool:
        """Whether `term` depends on the position."""
        return self.positions.variable in term.variables or not term.variables.isdisjoint(self.positions.axes)

    def is_streamed(self, term: Term) -> bool:
        """Whether `term` loads new memory at each position."""
        return term.op == "load" and term.detail.node in self.streamed and self.varies(term)
