"""Polynomials over symbols and rounded-down quotients: their arithmetic, their bounds and their Python source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any


class Factor:
    """A symbol or a quotient, in [low, high]. The bounds may be infinite. Its Python source identifies it."""

    __slots__ = ("high", "low", "ranges", "text")

    def __init__(self, text: str, low: float, high: float) -> None:
        self.text, self.low, self.high = text, low, high
        self.ranges = frozenset({(text, low, high)})  # Its own, and those of the factors within it.

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factor) and self.text == other.text

    def __lt__(self, other: Factor) -> bool:
        return self.text < other.text


Monomial = tuple[Factor, ...]  # Sorted, and with a factor as often as its power.
Polynomial = dict[Monomial, Any]  # No coefficient is zero. They are integers, except while bounds are worked out.


class Symbol(Factor):
    __slots__ = ("typical", "value")

    def __init__(self, name: str, value: int, low: float, high: float, typical: int) -> None:
        super().__init__(name, low, high)
        self.value, self.typical = value, typical


class Floor(Factor):
    """`dividend // divisor`, for a positive divisor."""

    __slots__ = ("dividend", "divisor")

    def __init__(self, dividend: Polynomial, divisor: Polynomial) -> None:
        (least, most), (smallest, largest) = bounds(dividend), bounds(divisor)
        smallest = max(smallest, 1)
        low = _rounded_down(least, largest if least >= 0 else smallest)
        high = _rounded_down(most, smallest if most >= 0 else largest)
        super().__init__(f"({_quotient_source(dividend, divisor)})", low, high)
        self.dividend, self.divisor = dividend, divisor
        self.ranges |= _ranges(dividend) | _ranges(divisor)


def _ranges(p: Polynomial) -> frozenset[tuple[str, float, float]]:
    return frozenset().union(*(factor.ranges for monomial in p for factor in monomial))


def _rounded_down(dividend: float, divisor: float) -> float:
    if abs(dividend) == math.inf:
        return dividend
    return dividend // divisor if divisor < math.inf else -(dividend < 0)


def constant(number: Any) -> Polynomial:
    return {(): number} if number else {}


def is_constant(p: Polynomial) -> bool:
    return not any(p)


def add(p: Polynomial, q: Polynomial, scale: Any = 1) -> Polynomial:
    """`p + scale * q`."""
    total = dict(p)
    for monomial, c in q.items():
        if c := total.pop(monomial, 0) + scale * c:
            total[monomial] = c
    return total


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for a, c in p.items():
        for b, d in q.items():
            monomial = tuple(sorted(a + b)) if a and b else a or b
            if coefficient := product.pop(monomial, 0) + c * d:
                product[monomial] = coefficient
    return product


def _degree_first(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def long_division(p: Polynomial, q: Polynomial) -> tuple[Polynomial, Polynomial]:
    """(whole, rest) such that `p` is `whole * q + rest`, and the leading term of `q` divides no term of `rest`."""
    leading = max(q, key=_degree_first)
    whole: Polynomial = {}
    rest: Polynomial = {}
    left = dict(p)
    while left:
        monomial = max(left, key=_degree_first)
        others = _without(monomial, leading)
        if others is None or left[monomial] % q[leading]:
            rest[monomial] = left.pop(monomial)
        else:
            whole[others] = left[monomial] // q[leading]
            left = add(left, multiply({others: whole[others]}, q), -1)
    return whole, rest


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    others = list(monomial)
    for factor in part:
        if factor not in others:
            return None
        others.remove(factor)
    return tuple(others)


def floor_divide(p: Polynomial, q: Polynomial) -> Polynomial:
    """`p // q` for a positive `q`. Only what is not a known multiple of `q` stays under the division."""
    whole, rest = long_division(p, q)
    if not rest:
        return whole
    if is_constant(q):
        carry, offset = divmod(rest.pop((), 0), q[()])
        whole, rest = add(whole, constant(carry)), add(rest, constant(offset))
    least, most = bounds(rest)
    if least >= 0 and bounds(add(q, rest, -1))[0] > 0:
        return whole
    if most < 0 and bounds(add(q, rest))[0] >= 0:
        return add(whole, constant(-1))
    # (8 * n + 7) // 64 is n // 8.
    shared = math.gcd(*q.values(), *(c for monomial, c in rest.items() if monomial))
    rest = {monomial: c // shared for monomial, c in rest.items() if c // shared}
    return add(whole, {(Floor(rest, {monomial: c // shared for monomial, c in q.items()}),): 1})


def bounds(p: Polynomial) -> tuple[float, float]:
    """Integers or infinities between which every value lies. They need not be reached."""
    if is_constant(p):
        return p.get((), 0), p.get((), 0)
    return _bounds(frozenset(p.items()), _ranges(p))


@lru_cache(maxsize=4096)
def _bounds(terms: frozenset[tuple[Monomial, int]], ranges: object) -> tuple[float, float]:
    """`ranges` is only a part of the key, since two plans may have symbols of the same name."""
    low, high = _interval(p := dict(terms))
    # The interval of n - 8 * (n // 8) is wide. With (n - remainder) / 8 for the quotient, only the remainder is left.
    if len(p) > 1 and any(isinstance(f, Floor) and is_constant(f.divisor) for monomial in p for f in monomial):
        other_low, other_high = _interval(_replaced(p, _by_remainder))
        low, high = max(low, other_low), min(high, other_high)
    return low if low == -math.inf else math.ceil(low), high if high == math.inf else math.floor(high)


def _by_remainder(factor: Factor) -> Polynomial:
    if not (isinstance(factor, Floor) and is_constant(factor.divisor)):
        return {(factor,): 1}
    remainder = Factor(f"remainder of {factor.text}", 0, factor.divisor[()] - 1)
    exact = add(_replaced(factor.dividend, _by_remainder), {(remainder,): -1})
    return multiply(exact, constant(Fraction(1, factor.divisor[()])))


def _interval(p: Polynomial) -> tuple[float, float]:
    """Each factor is counted from its least value, so that n * m - n is seen not to be negative."""
    if any(factor.low == -math.inf for monomial in p for factor in monomial):
        return -math.inf, math.inf
    shifted = _replaced(p, lambda factor: add({(factor,): 1}, constant(factor.low)))
    low = high = shifted.pop((), 0)
    for monomial, c in shifted.items():
        widths = [factor.high - factor.low for factor in monomial]
        reach = c * math.prod(widths) if all(widths) else 0
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def _replaced(p: Polynomial, replacement: Callable[[Factor], Polynomial]) -> Polynomial:
    total: Polynomial = {}
    for monomial, c in p.items():
        term = constant(c)
        for factor in monomial:
            term = multiply(term, replacement(factor))
        total = add(total, term)
    return total


def evaluate(p: Polynomial, value_of: Callable[[Symbol], Any]) -> Any:
    def factor_value(factor: Factor) -> Any:
        if isinstance(factor, Floor):
            return evaluate(factor.dividend, value_of) // evaluate(factor.divisor, value_of)
        assert isinstance(factor, Symbol)
        return value_of(factor)

    return sum(c * math.prod(map(factor_value, monomial)) for monomial, c in p.items())


def symbols(p: Polynomial) -> Iterator[Symbol]:
    for monomial in sorted(p, key=_degree_first):
        for factor in monomial:
            if isinstance(factor, Floor):
                yield from (*symbols(factor.dividend), *symbols(factor.divisor))
            elif isinstance(factor, Symbol):
                yield factor


def source(p: Polynomial) -> str:
    """Such as `4 * n * n - n + 1`. Equal polynomials have the same source."""
    text = ""
    for monomial in sorted(p, key=lambda monomial: (p[monomial] > 0, _degree_first(monomial)), reverse=True):
        c = p[monomial]
        parts = [*([str(abs(c))] if abs(c) != 1 or not monomial else []), *(factor.text for factor in monomial)]
        text += (" - " if c < 0 else " + ") + " * ".join(parts)
    return text[3:] if text.startswith(" + ") else "-" + text[3:] if text else "0"


def _quotient_source(dividend: Polynomial, divisor: Polynomial) -> str:
    texts = source(dividend), source(divisor)
    return " // ".join(text if text.isalnum() or text.isidentifier() else f"({text})" for text in texts)
