"""Which values of a program may be infinite or NaN although its arguments are finite.

It looks for poles and for `exp`, and knows the usual guards against them, such as an epsilon. It takes no sum or
product to overflow.
"""

from __future__ import annotations

import math

from ...program import Call, Op, Scalar, Statement, Value
from ...program.ops import COPIES, is_op, may_be_view
from ...program.statements import Operand
from .torch_symbols import Role, role_of

_POLES_AT_ZERO = ("reciprocal", "rsqrt", "log", "log2", "log10")
_OTHER_POLES = ("log1p", "atanh", "erfinv", "erfcinv", "ndtri", "lgamma", "digamma", "zeta")
_EXPONENTIALS = ("exp2", "expm1", "sinh", "cosh")
_KEEP_POSITIVE = ("sqrt", "rsqrt", "reciprocal", "mul", "div", "sum", "mean", "full")


class Infinities:
    """The set of those values. `add` is given the statements in their order."""

    def __init__(self) -> None:
        self._found: set[Value] = set()
        self._positive: set[Value] = set()
        self._differences: set[Value] = set()
        self._masks: dict[object, object] = {}  # For a count, or a finite value over one, the mask that it counts.

    def __contains__(self, value: Value) -> bool:
        return value in self._found

    def add(self, statement: Statement, *, is_gradient: bool) -> None:
        """A call of the forward counts as finite, or one division would mark all of a model behind it."""
        if isinstance(statement, Op):
            self._note_range(statement)
            is_found = self._may_be_infinite(statement)
        else:
            is_found = is_gradient and (_is_torchs_gradient(statement) or not self._found.isdisjoint(statement.inputs))
        if is_found:
            self._found.update(x for x in statement.results if x.is_float)

    def _may_be_infinite(self, op: Op) -> bool:
        operands = op.operands
        if op.name == "exp":  # A softmax subtracts the maximum first.
            return operands[0] not in self._differences
        if op.name == "where" and self._mask(operands[0]) is self._mask(operands[1]):
            return self._is_infinite(operands[2])  # If the count is zero, the mask selects no quotient.
        if op.name in _POLES_AT_ZERO:
            return not self._is_nonzero(operands[0])
        if op.name == "div":
            return self._is_infinite(operands[0]) or not self._is_nonzero(operands[1])
        if op.name == "pow" and not self._is_nonzero(operands[0]) and not _is_natural(operands[1]):
            return True
        return op.name in (*_OTHER_POLES, *_EXPONENTIALS) or any(map(self._is_infinite, operands))

    def _note_range(self, op: Op) -> None:
        name, operands = op.name, op.operands
        is_same = may_be_view(op) or is_op(op, "cast", *COPIES)
        if name == "sub" or (is_same and operands[0] in self._differences):
            self._differences.add(op.result)
        if is_same or name == "sum":
            self._masks[op.result] = self._mask(operands[0])
        elif name == "div" and not self._is_infinite(operands[0]):
            self._masks[op.result] = self._mask(operands[1])
        if is_same or name == "pow":
            operands = operands[:1]
        keeps_sign = is_same or name in (*_KEEP_POSITIVE, "pow")
        are_positive = list(map(self._is_positive, operands))
        # A constant is added to a divisor to keep it from zero.
        is_guarded = name in ("add", "maximum") and any(are_positive)
        if name in ("exp", "sum_exp") or is_guarded or (keeps_sign and all(are_positive)):
            self._positive.add(op.result)

    def _mask(self, x: Operand) -> object:
        return self._masks.get(_source(x), _source(x))

    def _is_infinite(self, x: Operand) -> bool:
        return _source(x) in self._found or not math.isfinite(_literal(x) or 0)

    def _is_nonzero(self, x: Operand) -> bool:
        return self._is_positive(x) or bool(_literal(x))

    def _is_positive(self, x: Operand) -> bool:
        return _source(x) in self._positive or (_literal(x) or 0) > 0


def _source(x: Operand) -> object:
    return x.source if isinstance(x, Scalar) else x


def _literal(x: Operand) -> float | None:
    return source if isinstance(source := _source(x), int | float) else None


def _is_natural(x: Operand) -> bool:
    return (number := _literal(x)) is not None and number >= 0 and float(number).is_integer()


def _is_torchs_gradient(statement: Statement) -> bool:
    """Nothing is known of its slope."""
    symbol = getattr(statement.origin, "sym", None) if isinstance(statement, Call) else None
    return symbol is not None and role_of(symbol) is Role.BACKWARD
