"""Questions about sizes that leave no guard. Each also takes plain ints, for which its answer is exact."""

from __future__ import annotations

import math
from typing import Any

from . import polynomials
from .size import Formula, Size, terms_of


def is_static(*numbers: Any) -> bool:
    return Size not in map(type, numbers)


def lower(number: int) -> Any:
    """A bound over the whole range. It may be infinite, as may `upper`."""
    return number.bounds[0] if isinstance(number, Size) else number


def upper(number: int) -> Any:
    return number.bounds[1] if isinstance(number, Size) else number


def typical(number: int) -> int:
    """What a heuristic goes by: the top of the range, if there is one. It never depends on the call that came first."""
    if not isinstance(number, Size):
        return number
    if (top := upper(number)) < math.inf:
        return top
    return polynomials.evaluate(number.terms, lambda symbol: symbol.typical)


def always_at_least(a: int, b: int) -> bool:
    return lower(a - b) >= 0


def known_equal(a: Any, b: Any) -> bool:
    """For sizes and tuples of them. It is false for two that are equal only in some calls."""
    return hash(a) == hash(b) and a == b


def divides(divisor: int, number: int) -> bool:
    """Whether it does in every call."""
    if type(divisor) is int and type(number) is int:
        return number % divisor == 0
    return not polynomials.long_division(terms_of(number), terms_of(divisor))[1]


def as_symbol_plus_offset(number: int) -> tuple[str, int] | None:
    """The name of the symbol and the offset, for a size such as n + 1."""
    terms = dict(terms_of(number))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((polynomials.Symbol() as symbol,), 1)]:
            return symbol.text, offset
    return None


def constant_term(number: int) -> int:
    """The -1 of 8 * n - 1."""
    return number if type(number) is int else terms_of(number).get((), 0)


def common_divisor(*numbers: int) -> int:
    """The largest plain int that is known to divide them all."""
    if is_static(*numbers):
        return math.gcd(*numbers)
    return math.gcd(*(c for number in numbers for c in terms_of(number).values()))


def common_factor(a: int, b: int) -> int:
    """As `common_divisor`, but it may be symbolic: that of 8 * n * m and 12 * n is 4 * n. Both are positive."""
    if not (isinstance(a, Size) and isinstance(b, Size)):
        return common_divisor(a, b)
    shared = common_divisor(a, b)
    for size in (a, b):
        if divides(primitive := size // common_divisor(size), a) and divides(primitive, b):
            return shared * primitive
    for factor in min(a.terms, key=len):
        value = polynomials.evaluate({(factor,): 1}, lambda symbol: symbol.value)
        part = Size.of({(factor,): 1}, value, a.guards)
        if factor.low > 0 and divides(shared * part, a) and divides(shared * part, b):
            shared *= part
    return shared


def is_count(number: Any) -> bool:
    """Whether it depends on data. It may then be 0 or 1, although it compares as unequal to both."""
    return isinstance(number, Formula) and number.guards.depends_on_data(number)
