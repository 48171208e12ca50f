"""Integer expressions with ranges, and their simplification."""

from .expr import Atom, Expr, Quotient, Remainder, Var, total
from .maps import ALWAYS, NEVER, Guard, at_least_zero, conjunction, digits, extent_of, flatten, unflatten

__all__ = [
    "ALWAYS", "NEVER", "Atom", "Expr", "Guard", "Quotient", "Remainder", "Var",
    "at_least_zero", "conjunction", "digits", "extent_of", "flatten", "total", "unflatten",
]  # fmt: skip
