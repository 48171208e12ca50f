"""Turns the index expressions of `indexing/` into expressions of the kernel IR."""

from __future__ import annotations

from collections.abc import Callable

from ..indexing import Atom, Expr, Quotient, Remainder, Var
from .kernel_ir.expressions import Expression, Placeholder, as_expression
from .kernel_ir.types import INDEX

ValueOf = Callable[[Var], Expression]


def placeholder(variable: Var) -> Expression:
    """Stands for the value that `variable` will have where `KernelBuilder.resolve` is called."""
    return Placeholder(INDEX, variable)


def index_expression(expr: Expr, value_of: ValueOf = placeholder) -> Expression:
    """The largest steps come first, and subtractions last: `row * 4096 + i * 8 - e + 7`."""
    terms = sorted(expr.terms, key=lambda term: (term[1] < 0, -abs(term[1])))
    if terms and terms[0][1] > 0:
        (atom, step), *terms = terms
        total, constant = _scaled(atom, step, value_of), expr.constant
    else:
        total, constant = as_expression(expr.constant), 0
    for atom, step in terms:
        total = total + _scaled(atom, step, value_of) if step > 0 else total - _scaled(atom, -step, value_of)
    if constant:
        total = total + constant if constant > 0 else total - -constant
    return total


def comparison_with_zero(expr: Expr, value_of: ValueOf) -> Expression:
    """`expr >= 0` with the constant on the right: `i - 8` becomes `i >= 8`, and `7 - i` becomes `i < 8`."""
    varying = Expr(expr.terms)
    if all(step < 0 for _, step in expr.terms):
        return index_expression(varying * -1, value_of) < expr.constant + 1
    return index_expression(varying, value_of) >= -expr.constant


def _scaled(atom: Atom, step: int, value_of: ValueOf) -> Expression:
    if isinstance(atom, Var):
        value = value_of(atom)
    elif isinstance(atom, Quotient):
        value = index_expression(atom.operand, value_of) // atom.divisor
    else:
        assert isinstance(atom, Remainder)
        value = index_expression(atom.operand, value_of) % atom.divisor
    return value if step == 1 else value * step
