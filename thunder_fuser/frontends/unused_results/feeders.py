"""The feeders of a value are the cotangents without which it is zero, by their positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import Kind
from ...program import Call, Program, Scalar, Statement, Value
from ...program.dataflow import zeros_of
from ...program.ops import has_kind, is_op
from ...program.statements import Operand

_SUMS = ("add", "sub", "cat", "stack")
_KEEP_ZERO = ("mul", "cast", "clone", "neg")


def feeders_of(program: Program, is_sum: Callable[[Call], bool]) -> dict[Value, frozenset[int]]:
    """It leaves out what need not be zero. An `autograd.Function` may give an auxiliary loss a gradient of 1, say."""
    feeders = {cotangent: frozenset([at]) for at, cotangent in enumerate(program.cotangents)}
    zeros = zeros_of(program.statements)
    for statement in program.statements:
        terms = [feeders[x] for x in statement.inputs if x in feeders]
        if not terms or (isinstance(statement, Call) and statement.is_effect):  # Another rank may add to it.
            continue
        parts = _parts(statement, is_sum)
        if all(x in zeros or (x.source if isinstance(x, Scalar) else x) in feeders for x in parts):
            feeders.update(dict.fromkeys(statement.results, frozenset().union(*terms)))
    return feeders


def _parts(statement: Statement, is_sum: Callable[[Call], bool]) -> Sequence[Operand]:
    """The operands that all have to be zero for the result to be. Where there is none, any operand is a factor."""
    operands = statement.operands
    if isinstance(statement, Call):
        return [x for x in statement.inputs if x.is_float] if statement.name in _SUMS or is_sum(statement) else ()
    if is_op(statement, "where"):
        return operands[1:]
    if is_op(statement, "div"):
        return operands[:1]
    if is_op(statement, "scatter", "lerp"):
        return operands[:2]
    return operands if has_kind(statement, Kind.ELEMENTWISE, Kind.SELECT) and statement.name not in _KEEP_ZERO else ()
