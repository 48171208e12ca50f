"""Turns the index expressions of `indexing/` into expressions of the kernel IR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..indexing import Atom, Expr, Quotient, Var
from ..indexing.expr import Division
from ..indexing.sizes import is_static, known_equal
from . import intrinsics
from .kernel_ir.expressions import Expression, Placeholder, as_expression
from .kernel_ir.types import INDEX, INT64


@dataclass(frozen=True)
class Reciprocal:
    """Stands for the parameter with which a kernel divides by a size that changes."""

    divisor: int

    @property
    def value(self) -> int:
        """See `quotient` in the prelude."""
        return (2**62 - 1) // self.divisor + 1


# What gets its value from the kernel's builder: an index variable, a size that changes, or its reciprocal.
Named = Var | int | Reciprocal
ValueOf = Callable[[Named], Expression]


def placeholder(named: Named) -> Expression:
    """Stands for the value that `named` will have where `KernelBuilder.resolve` is called."""
    return Placeholder(INT64 if isinstance(named, Reciprocal) else INDEX, named)


def index_expression(expr: Expr, value_of: ValueOf = placeholder) -> Expression:
    """The largest steps come first, and subtractions last: `row * 4096 + i * 8 - e + 7`."""
    terms = expr.largest_steps_first()
    if terms and terms[0][1] > 0:
        (atom, step), *terms = terms
        total, constant = _scaled(atom, step, value_of), expr.constant
    else:
        total, constant = _number(expr.constant, value_of), 0
    for atom, step in terms:
        total = total + _scaled(atom, step, value_of) if step > 0 else total - _scaled(atom, -step, value_of)
    if not is_static(constant):
        return total + value_of(constant)
    if constant:
        total = total + constant if constant > 0 else total - -constant
    return total


def comparison_with_zero(expr: Expr, value_of: ValueOf) -> Expression:
    """`expr >= 0` with the constant on the right: `i - 8` becomes `i >= 8`, and `7 - i` becomes `i < 8`."""
    varying = Expr(expr.terms)
    if all(step < 0 for _, step in expr.terms):
        return index_expression(varying * -1, value_of) < _number(expr.constant + 1, value_of)
    return index_expression(varying, value_of) >= _number(-expr.constant, value_of)


def _number(number: int, value_of: ValueOf) -> Expression:
    return as_expression(number) if is_static(number) else value_of(number)


def _scaled(atom: Atom, step: int, value_of: ValueOf) -> Expression:
    value = value_of(atom) if isinstance(atom, Var) else _divided(atom, value_of)
    return value if known_equal(step, 1) else value * _number(step, value_of)


def _divided(atom: Atom, value_of: ValueOf) -> Expression:
    assert isinstance(atom, Division)
    operand, divisor, is_quotient = index_expression(atom.operand, value_of), atom.divisor, isinstance(atom, Quotient)
    if is_static(divisor):
        return operand // divisor if is_quotient else operand % divisor
    divide = intrinsics.quotient if is_quotient else intrinsics.modulo
    return divide(operand, value_of(divisor), value_of(Reciprocal(divisor)))
