"""Which values of a program may be infinite or NaN although its arguments are finite.

It looks for poles and for `exp`, and knows the usual guards against them, such as an epsilon. It takes no sum or
product to overflow or underflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ...program import Call, Op, Scalar, Statement, Value
from ...program.ops import COPIES, is_op, may_be_view
from ...program.statements import Operand

_POLES_AT_ZERO = ("reciprocal", "rsqrt", "log", "log2", "log10")
_OTHER_POLES = ("log1p", "atanh", "erfinv", "erfcinv", "ndtri", "lgamma", "digamma", "zeta")
_EXPONENTIALS = ("exp2", "expm1", "sinh", "cosh")
_KEEP_SIGN = ("sqrt", "rsqrt", "reciprocal", "add", "mul", "div", "pow", "sum", "mean", "full")
_NEVER_NEGATIVE = ("abs", "exp", "sqrt", "var")


class Infinities:
    """The set of those values. `add` is given the statements in their order."""

    def __init__(self, has_unknown_slope: Callable[[Call], bool]) -> None:
        self._has_unknown_slope = has_unknown_slope
        self._found: set[Value] = set()
        self._positive: set[Value] = set()
        self._not_negative: set[Value] = set()
        # The steps of a softmax: a maximum, the values less it, and their exponentials, of which one is 1.
        self._peaks: set[Value] = set()
        self._shifted: set[Value] = set()
        self._shifted_exponentials: set[Value] = set()
        self._masks: dict[object, object] = {}  # For a count, or a finite value over one, the mask that it counts.

    def __contains__(self, value: Value) -> bool:
        return value in self._found

    def add(self, statement: Statement, *, is_gradient: bool) -> None:
        """A call of the forward counts as finite, or one division would mark all of a model behind it."""
        if isinstance(statement, Op):
            self._note_softmax(statement)
            self._note_count(statement)
            self._note_sign(statement)
            is_found = self._may_be_infinite(statement)
        else:
            is_unknown = isinstance(statement, Call) and self._has_unknown_slope(statement)
            is_found = is_unknown or (is_gradient and not self._found.isdisjoint(statement.inputs))
        if is_found:
            self._found.update(x for x in statement.results if x.is_float)

    def _may_be_infinite(self, op: Op) -> bool:
        operands = op.operands
        if op.name == "exp":  # A softmax subtracts the maximum first.
            return operands[0] not in self._shifted
        if op.name == "where" and self._mask(operands[0]) is self._mask(operands[1]):
            return self._is_infinite(operands[2])  # If the count is zero, the mask selects no quotient.
        if op.name in _POLES_AT_ZERO:
            return not self._is_nonzero(operands[0])
        if op.name == "div":
            return self._is_infinite(operands[0]) or not self._is_nonzero(operands[1])
        if op.name == "pow" and not self._is_nonzero(operands[0]) and not _is_natural(operands[1]):
            return True
        return op.name in (*_OTHER_POLES, *_EXPONENTIALS) or any(map(self._is_infinite, operands))

    def _note_softmax(self, op: Op) -> None:
        name, operands = op.name, op.operands
        passes_peak_on = _keeps_values(op) or name in ("add", "where")
        if name == "amax" or (passes_peak_on and not self._peaks.isdisjoint(op.inputs)):
            self._peaks.add(op.result)
        stays_shifted = (name == "sub" or _keeps_values(op)) and operands[0] in self._shifted
        if stays_shifted or (name == "sub" and operands[1] in self._peaks):
            self._shifted.add(op.result)
        if name == "exp" and operands[0] in self._shifted:
            self._shifted_exponentials.add(op.result)
        if name == "sum_exp" or (name == "sum" and operands[0] in self._shifted_exponentials):
            self._positive.add(op.result)

    def _note_count(self, op: Op) -> None:
        if _keeps_values(op) or op.name == "sum":
            self._masks[op.result] = self._mask(op.operands[0])
        elif op.name == "div" and not self._is_infinite(op.operands[0]):
            self._masks[op.result] = self._mask(op.operands[1])

    def _note_sign(self, op: Op) -> None:
        name, operands = op.name, op.operands
        is_square = (name == "mul" and operands[0] is operands[1]) or (name == "pow" and _literal(operands[1]) == 2)
        operands = operands[:1] if _keeps_values(op) or name == "pow" else operands
        keeps_sign = (_keeps_values(op) or name in _KEEP_SIGN) and all(map(self._is_not_negative, operands))
        is_clamped = name == "maximum" and any(map(self._is_not_negative, operands))
        if keeps_sign or is_clamped or is_square or name in _NEVER_NEGATIVE or op.result.dtype is torch.bool:
            self._not_negative.add(op.result)
        if name in ("add", "maximum"):  # This is how an epsilon keeps a divisor from zero.
            is_positive = any(map(self._is_positive, operands))
        else:  # The reciprocal of infinity is zero.
            is_positive = all(map(self._is_positive, operands)) and not any(map(self._is_infinite, operands))
        if is_positive and (keeps_sign or is_clamped):
            self._positive.add(op.result)

    def _mask(self, x: Operand) -> object:
        return self._masks.get(_source(x), _source(x))

    def _is_infinite(self, x: Operand) -> bool:
        return _source(x) in self._found or not math.isfinite(_literal(x) or 0)

    def _is_nonzero(self, x: Operand) -> bool:
        return self._is_positive(x) or bool(_literal(x))

    def _is_positive(self, x: Operand) -> bool:
        return _source(x) in self._positive or (_literal(x) or 0) > 0

    def _is_not_negative(self, x: Operand) -> bool:
        return self._is_positive(x) or _source(x) in self._not_negative or _literal(x) == 0


def _keeps_values(op: Op) -> bool:
    return may_be_view(op) or is_op(op, "cast", *COPIES)


def _source(x: Operand) -> object:
    return x.source if isinstance(x, Scalar) else x


def _literal(x: Operand) -> float | None:
    return source if isinstance(source := _source(x), int | float) else None


def _is_natural(x: Operand) -> bool:
    return (number := _literal(x)) is not None and number >= 0 and float(number).is_integer()
