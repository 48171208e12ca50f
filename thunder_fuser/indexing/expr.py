"""Index expressions in a normal form: a constant plus integer multiples of variables, quotients and remainders.

Every operation simplifies, using the ranges of the variables. With `e` in [0, 8) and a wide range for `i`:

    (i * 8 + e) // 64         ->  i // 8
    (i * 8 + e) % 64          ->  i % 8 * 8 + e
    i // 8 * 8 + i % 8        ->  i

The operand of a quotient or remainder is never negative, so C's division computes them.

Extents, coefficients and divisors may be sizes that change. A rule then applies only where it is proven for them all.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .sizes import (
    always_at_least,
    common_divisor,
    common_factor,
    divides,
    is_static,
    known_equal,
    lower,
    typical,
    upper,
)

_serials = itertools.count()


class _SizeKey(str):
    """Stands for a changing size in a key, where it must compare without leaving a guard. It sorts after every int."""

    __slots__ = ()

    def __lt__(self, other: Any) -> bool:
        return isinstance(other, str) and str.__lt__(self, other)

    def __gt__(self, other: Any) -> bool:
        return not isinstance(other, str) or str.__gt__(self, other)


def _key_of(number: int) -> Any:
    return number if type(number) is int else _SizeKey(number)


class Atom:
    """A variable, quotient or remainder in [low, high]. `key` identifies it, and sorts it alike in every process."""

    __slots__ = ("_hash", "high", "key", "low", "variables")
    variables: frozenset[Var]

    def __init__(self, key: tuple[Any, ...], hashed: int, low: int, high: int) -> None:
        self.key, self._hash, self.low, self.high = key, hashed, low, high

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self._hash == other._hash and self.key == other.key

    @property
    def expr(self) -> Expr:
        return Expr(((self, 1),))


class Var(Atom):
    """A variable in [0, extent). Each is distinct, whatever its name."""

    __slots__ = ("name",)

    def __init__(self, name: str, extent: int) -> None:
        serial = next(_serials)
        super().__init__((0, serial), serial, 0, extent - 1)
        self.name = name
        self.variables = frozenset((self,))

    @property
    def extent(self) -> int:
        return self.high + 1

    def __repr__(self) -> str:
        return self.name


class Division(Atom):
    """A quotient or remainder by a positive size. Make them with `//` and `%`, which simplify first."""

    __slots__ = ("divisor", "operand")

    def __init__(self, tag: int, operand: Expr, divisor: int, low: int, high: int) -> None:
        super().__init__((tag, operand.key, _key_of(divisor)), hash((tag, operand, divisor)), low, high)
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables


class Quotient(Division):
    __slots__ = ()

    def __init__(self, operand: Expr, divisor: int) -> None:
        super().__init__(1, operand, divisor, operand.low // divisor, operand.high // divisor)


class Remainder(Division):
    __slots__ = ()

    def __init__(self, operand: Expr, divisor: int) -> None:
        super().__init__(2, operand, divisor, 0, divisor - 1)


class Expr:
    """`constant` plus the sum of `atom * coefficient` over `terms`. Its value lies in [low, high]."""

    __slots__ = ("constant", "high", "low", "terms", "variables")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        # Planning spends much of its time here, so one loop finds the bounds and the variables.
        kept = [term for term in terms if type(term[1]) is not int or term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: term[0].key)
        low = high = constant
        variables: frozenset[Var] = frozenset()
        for atom, c in kept:
            least, most = (atom.low, atom.high) if c >= 0 else (atom.high, atom.low)
            low, high = low + c * least, high + c * most
            variables |= atom.variables
        self.terms, self.constant, self.low, self.high, self.variables = tuple(kept), constant, low, high, variables

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple((atom.key, _key_of(c)) for atom, c in self.terms), _key_of(self.constant)

    def __hash__(self) -> int:
        return hash((self.terms, self.constant))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expr):
            return False
        if type(self.high) is type(other.high) is type(self.constant) is type(other.constant) is int:
            return self.constant == other.constant and self.terms == other.terms
        return self.key == other.key

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, Expr):
            return total((self, other))
        return self if type(other) is int and not other else Expr(self.terms, self.constant + other)

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __mul__(self, factor: int) -> Expr:
        if type(factor) is int and factor == 1:
            return self
        return Expr([(a, c * factor) for a, c in self.terms], self.constant * factor)

    def __floordiv__(self, divisor: int) -> Expr:
        whole, rest = self._split(divisor)
        if always_at_least(divisor - 1, rest.high):
            return whole
        if not rest.terms:
            return whole + rest.constant // divisor
        # (a * 8 + e) // 64 is a // 8, since e < 8 cannot change the result.
        if found := rest._common_factor(divisor):
            factor, above, _ = found
            return whole + above // (divisor // factor)
        (atom, coefficient), *others = rest.terms
        if not others and known_equal(coefficient, 1):
            # (a // 4 + 1) // 8 is (a + 4) // 32.
            if isinstance(atom, Quotient):
                return whole + (atom.operand + rest.constant * atom.divisor) // (atom.divisor * divisor)
            # a % 32 // 8 is a // 8 % 4.
            if isinstance(atom, Remainder) and known_equal(rest.constant, 0) and divides(divisor, atom.divisor):
                return whole + atom.operand // divisor % (atom.divisor // divisor)
        return whole + Quotient(rest, divisor).expr

    def __mod__(self, divisor: int) -> Expr:
        _, rest = self._split(divisor)
        if always_at_least(divisor - 1, rest.high):
            return rest
        if not rest.terms:
            return Expr(constant=rest.constant % divisor)
        # (a % 32 + b) % 8 is (a + b) % 8.
        for atom, coefficient in rest.terms:
            if isinstance(atom, Remainder) and divides(divisor, coefficient * atom.divisor):
                return _sum((rest, atom.expr * -coefficient, atom.operand * coefficient)) % divisor
        # (a * 8 + e) % 64 is a % 8 * 8 + e.
        if found := rest._common_factor(divisor):
            factor, above, below = found
            return _sum((above % (divisor // factor) * factor, below))
        return Remainder(rest, divisor).expr

    def _split(self, divisor: int) -> tuple[Expr, Expr]:
        """(whole, rest) such that this is whole * divisor + rest, and rest's least value is in [0, divisor)."""
        multiples = {atom: c // divisor for atom, c in self.terms if divides(divisor, c)}
        rest = Expr([(a, c) for a, c in self.terms if a not in multiples], self.constant) if multiples else self
        carry = rest.low // divisor
        # A carry that the host has to divide for would only add parameters.
        if not is_static(carry) and lower(rest.low) >= 0 and not divides(divisor, rest.low):
            carry = 0
        return Expr(multiples.items(), carry), rest - carry * divisor

    def _common_factor(self, divisor: int) -> tuple[int, Expr, Expr] | None:
        """(factor, above, below) such that this is above * factor + below, below < factor, factor divides `divisor`."""
        factor = divisor
        for coefficient in sorted((abs(c) for _, c in self.terms), key=typical, reverse=True):
            factor = common_factor(factor, coefficient)
            if known_equal(factor, 1):
                break
            above, below = self._split(factor)
            if always_at_least(factor - 1, below.high):
                return factor, above, below
        return None

    def coefficient(self, atom: Atom) -> int:
        """The factor of `atom` in the sum. An atom that occurs only inside a division has 0."""
        return next((c for a, c in self.terms if a == atom), 0)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        return total(_substitute(atom, values) * c for atom, c in self.terms) + self.constant

    def divisions(self) -> Iterator[Division]:
        """Every quotient and remainder, inner ones first."""
        for atom, _ in self.terms:
            if isinstance(atom, Division):
                yield from atom.operand.divisions()
                yield atom

    @property
    def multiple_of(self) -> int:
        """The largest number that is known to divide every value. It is 0 for the constant 0."""
        return common_divisor(self.constant, *(c for _, c in self.terms))

    @property
    def magnitude(self) -> int:
        """A bound on every intermediate value of an evaluation, which decides whether 32 bits are enough."""
        own = _absolute_bound(self.constant) + sum(abs(c) * _larger(a.high, 1) for a, c in self.terms)
        inner = (_larger(a.operand.magnitude, a.divisor) for a, _ in self.terms if isinstance(a, Division))
        return functools.reduce(_larger, inner, own)

    def largest_steps_first(self) -> list[tuple[Atom, int]]:
        """The terms in the order in which they are printed. Those that are subtracted come last."""
        return sorted(self.terms, key=lambda term: (term[1] < 0, -typical(abs(term[1]))))

    def format(self, name: Callable[[Var], str] = repr) -> str:
        """Text for dumps, in C's notation and with the largest steps first."""
        text = ""
        for atom, c in self.largest_steps_first():
            factor = "" if known_equal(abs(c), 1) else f" * {_grouped(abs(c))}"
            text += (" - " if c < 0 else " + ") + _format(atom, name) + factor
        if not text or text.startswith(" - "):
            return f"{self.constant}{text}"
        if not is_static(self.constant):
            return f"{text[3:]} + {_grouped(self.constant)}"
        return text[3:] + (f" {'-' if self.constant < 0 else '+'} {abs(self.constant)}" if self.constant else "")

    def __repr__(self) -> str:
        return self.format()


def _absolute_bound(number: int) -> int:
    """A size that is at least the absolute value of `number`."""
    if lower(number) >= 0:
        return number
    if upper(number) <= 0:
        return -number
    return number - 2 * lower(number) if lower(number) > -math.inf else abs(number)


def _larger(a: int, b: int) -> int:
    """A size that is at least as large as both, which must not be negative."""
    return a if always_at_least(a, b) else b if always_at_least(b, a) else a + b


def _grouped(number: int) -> str:
    return f"({number})" if " " in str(number) else str(number)


def total(parts: Iterable[Expr]) -> Expr:
    """The sum, in which a quotient and the remainder beside it become their operand again."""
    result = _sum(parts)
    while (joined := _join(result)) is not None:
        result = joined
    return result


def _sum(parts: Iterable[Expr]) -> Expr:
    coefficients: dict[Atom, int] = {}
    constant = 0
    for part in parts:
        constant += part.constant
        for atom, c in part.terms:
            coefficients[atom] = coefficients.get(atom, 0) + c
    return Expr(coefficients.items(), constant)


def _join(expr: Expr) -> Expr | None:
    """`expr` with one remainder joined to the division above it, or None if there is no such pair."""
    if len(expr.terms) < 2:
        return None
    for atom, c in expr.terms:
        if not isinstance(atom, Remainder):
            continue
        step = c * atom.divisor
        above = [a for a, coefficient in expr.terms if isinstance(a, Division) and divides(step, coefficient)]
        if not above:
            continue
        quotient = atom.operand // atom.divisor
        # a // 8 * 8 + a % 8 is a.
        if quotient.terms and all(known_equal(expr.coefficient(a), k * step) for a, k in quotient.terms):
            return _sum((expr, atom.expr * -c, quotient * -step, atom.operand * c))
        # a // 8 % 4 * 8 + a % 8 is a % 32.
        for other in above:
            if known_equal(expr.coefficient(other), step) and quotient % other.divisor == other.expr:
                both = atom.operand % (atom.divisor * other.divisor)
                return _sum((expr, atom.expr * -c, other.expr * -step, both * c))
    return None


def _substitute(atom: Atom, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(atom, Var):
        return values.get(atom) or atom.expr
    assert isinstance(atom, Division)
    operand = atom.operand.substitute(values)
    return operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor


def _format(atom: Atom, name: Callable[[Var], str]) -> str:
    if isinstance(atom, Var):
        return name(atom)
    assert isinstance(atom, Division)
    operand = atom.operand.format(name)
    if len(atom.operand.terms) > 1 or not known_equal(atom.operand.constant, 0) or atom.operand.terms[0][1] < 0:
        operand = f"({operand})"
    return f"{operand} {'/' if isinstance(atom, Quotient) else '%'} {_grouped(atom.divisor)}"
