"""The feeders of a value are the cotangents without which it is zero, by their positions."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import Kind
from ...program import Call, Program, Scalar, Statement, Value
from ...program.dataflow import zeros_of
from ...program.ops import has_kind, is_op
from ...program.statements import Operand

_KEEP_ZERO = ("mul", "cast", "clone", "neg")


def feeders_of(program: Program) -> dict[Value, frozenset[int]]:
    """It leaves out what need not be zero. An `autograd.Function` may give an auxiliary loss a gradient of 1, say."""
    feeders = {cotangent: frozenset([at]) for at, cotangent in enumerate(program.cotangents)}
    zeros = zeros_of(program.statements)
    for statement in program.statements:
        terms = [feeders[x] for x in statement.inputs if x in feeders]
        if not terms or (isinstance(statement, Call) and statement.is_effect):  # Another rank may add to it.
            continue
        # Autograd adds the gradients of a tensor's uses, and one of zeros may be that of a result which is used.
        others = (x for x in _parts(statement) if (x.source if isinstance(x, Scalar) else x) not in feeders)
        if all(x in zeros and not is_op(statement, "add") for x in others):
            feeders.update(dict.fromkeys(statement.results, frozenset().union(*terms)))
    return feeders


def _parts(statement: Statement) -> Sequence[Operand]:
    """The operands that all have to be zero for the result to be. Where there is none, any operand is a factor."""
    operands = statement.operands
    if isinstance(statement, Call):
        return operands if statement.name in ("add", "sub", "cat", "stack") else ()
    if is_op(statement, "where"):
        return operands[1:]
    if is_op(statement, "div"):
        return operands[:1]
    if is_op(statement, "scatter", "lerp"):
        return operands[:2]
    return operands if has_kind(statement, Kind.ELEMENTWISE, Kind.SELECT) and statement.name not in _KEEP_ZERO else ()
