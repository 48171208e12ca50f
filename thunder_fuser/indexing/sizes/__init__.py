"""Sizes that change from call to call.

A `Size` stands wherever an int may, and is annotated as one. It is a polynomial of symbols, and also has the value of
the call that is being planned. A comparison that the symbols' ranges do not decide is answered for that value, and
leaves a guard. So code that knows nothing of symbols is right for every call that passes its guards:

    guards = Guards();  n = guards.symbol("n", 731, low=513, high=1024)
    4 * n > 1000        ->  True, by the range
    n % 8 == 0          ->  False, with the guard n - 8 * (n // 8) != 0
    range(n)            ->  range(731), with the guard n - 731 == 0

Guards that are not needed only narrow a plan. So heuristics ask for a `typical` value, and simplifications for a proof.
"""

from .proofs import (
    always_at_least,
    as_symbol_plus_offset,
    common_divisor,
    common_factor,
    constant_term,
    divides,
    is_count,
    is_static,
    known_equal,
    lower,
    typical,
    upper,
)
from .size import Formula, Guards, Size, current, evaluated, is_integer, parsed, symbols_in

__all__ = [
    "Formula",
    "Guards",
    "Size",
    "always_at_least",
    "as_symbol_plus_offset",
    "common_divisor",
    "common_factor",
    "constant_term",
    "current",
    "divides",
    "evaluated",
    "is_count",
    "is_integer",
    "is_static",
    "known_equal",
    "lower",
    "parsed",
    "symbols_in",
    "typical",
    "upper",
]
