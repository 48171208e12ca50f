"""Integer arithmetic for addresses: index expressions with ranges, predicates on them, and strides."""

from .expr import Atom, Expr, Quotient, Remainder, Var, total
from .maps import (
    ALWAYS,
    NEVER,
    Predicate,
    at_least_zero,
    conjunction,
    extent_of,
    flatten,
    typical_extent,
    unflatten,
    unravel,
)

__all__ = [
    "ALWAYS",
    "NEVER",
    "Atom",
    "Expr",
    "Predicate",
    "Quotient",
    "Remainder",
    "Var",
    "at_least_zero",
    "conjunction",
    "extent_of",
    "flatten",
    "total",
    "typical_extent",
    "unflatten",
    "unravel",
]
