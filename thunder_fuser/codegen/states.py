"""Groups a kernel's reductions into states, each of which one reducer of the prelude holds."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from ..indexing import flatten
from ..ir import OPS, Node
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.terms import Term
from ..scheduling.reducers import Reducer, reducers_of
from . import elementwise, intrinsics
from .kernel_ir.expressions import Expression
from .kernel_ir.types import INT64, Accumulator, Each, computed_type


@dataclass(frozen=True, eq=False)
class State:
    """One running reduction. A mean and a variance share one, as do a maximum and a sum of exponentials."""

    name: str  # The same in a kernel and in the one that finishes it.
    reducer: Reducer
    type: Accumulator
    level: Level
    pass_index: int  # The pass over a row, from 0, that feeds it.
    operands: tuple[Term, ...]  # The value, and its position if the reducer takes that.
    reductions: tuple[Node, ...]

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def type_for(self, lanes: int) -> Accumulator | Each:
        """The type of a variable that has a state for each of so many lanes."""
        return self.type if lanes == 1 else Each(self.type, lanes)

    def results(self, accumulator: Expression) -> dict[Node, Expression]:
        """The value of each reduction, once `accumulator` has taken all its operands."""
        return {unit: self._result(unit, accumulator) for unit in self.reductions}

    def _result(self, unit: Node, accumulator: Expression) -> Expression:
        op, dtype = OPS[unit.op], self.reducer.dtype
        method = op.cuda.partition(".")[2]
        if "rank" in unit.attrs:
            return intrinsics.read_rank(accumulator, method, computed_type(unit.dtype), unit.attrs["rank"])
        if self.reducer.takes_positions:
            return intrinsics.read_result(accumulator, method, INT64)
        arguments = [elementwise.literal(float(unit.attrs["correction"]), dtype)] if unit.op == "var" else []
        value = intrinsics.read_result(accumulator, method, self.type.element, *arguments)
        return value if op.exact else elementwise.cast(value, dtype, unit.dtype)


def states_of(analysis: Analysis) -> list[State]:
    body, levels = analysis.body, analysis.levels
    groups: dict[tuple[Reducer, tuple[Term, ...], Level, int], list[Node]] = defaultdict(list)
    reducers = reducers_of({unit: (body.operands[unit], levels[unit]) for unit in analysis.reductions()})
    for unit, reducer in reducers.items():
        chunk = unit.args[0].shape[-1] if levels[unit] is Level.CHUNK else 0
        positions = [_position(analysis, unit)] if reducer.takes_positions else []
        groups[reducer, (body.operands[unit], *positions), levels[unit], chunk].append(unit)

    states = []
    counts: Counter[str] = Counter()
    for (reducer, operands, level, _), units in groups.items():
        is_approximate = all(unit in analysis.problem.approximable for unit in units if unit.op == "sum_exp")
        flags = (is_approximate,) if reducer.name == "MaxSum" else reducer.parameters
        type = Accumulator(reducer.name, computed_type(reducer.dtype), flags, reducer.nbytes)
        name = f"{reducer.name.lower()}{counts[reducer.name]}"
        counts[reducer.name] += 1
        states.append(State(name, reducer, type, level, analysis.pass_of[units[0]], operands, tuple(units)))
    return states


def _position(analysis: Analysis, unit: Node) -> Term:
    """An element's position in the row-major order of the reduced axes."""
    index, shape, axes = analysis.domain.units[unit].index, unit.args[0].shape, unit.attrs["axes"]
    return analysis.body.terms.index(flatten([index[axis] for axis in axes], [shape[axis] for axis in axes]))
