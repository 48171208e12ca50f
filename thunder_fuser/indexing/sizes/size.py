"""Symbolic sizes, the floats that are computed from them, and the guards that their comparisons leave."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from . import polynomials
from .polynomials import Polynomial, Symbol, add, constant, multiply

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}
_PARSED = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_SOME_COUNT = 1009  # The value that stands in for a count, whose real one is not known while planning.


class Guards:
    """The symbols of one plan, and the conditions on them that planning has relied on."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.conditions: dict[str, tuple[Formula, str]] = {}  # By its source, what is compared with 0, and how.
        self.counts: set[str] = set()  # The names of the symbols that depend on data.
        self.guesses = 0  # How often a count was taken to be larger or smaller than something, without a proof.
        self._is_closed = False

    def symbol(self, name: str, value: int, low: int = 2, high: float = math.inf, typical: int | None = None) -> int:
        """`value` is the one of this call. Heuristics see `typical`, which is by default `high`."""
        assert low <= value <= high and name.isidentifier()
        typical = typical or (value if high == math.inf else int(high))
        self.symbols.append(symbol := Symbol(name, value, low, high, typical))
        return Size.of({(symbol,): 1}, value, self)

    def count(self, name: str) -> int:
        """A size that is known only in the middle of a call, so that no guard can test it.

        It compares as unequal to whatever it is not known to equal, as in torch. Any other answer that is not proven
        adds to `guesses`, and no value may depend on one.
        """
        self.counts.add(name)
        return Size.of({(Symbol(name, _SOME_COUNT, 0, math.inf, _SOME_COUNT),): 1}, _SOME_COUNT, self)

    def depends_on_data(self, thing: Any) -> bool:
        return bool(self.counts) and any(symbol.text in self.counts for symbol in symbols_in(thing))

    def close(self) -> None:
        """Call it once the guards have become code. A size that is read later would be that of the wrong call."""
        self._is_closed = True

    def source(self) -> list[str]:
        """The ranges and the conditions, as Python expressions of the symbols."""
        ranges = [f"{s.low} <= {s.text}" + (f" <= {s.high}" if s.high < math.inf else "") for s in self.symbols]
        return [*ranges, *self.conditions]

    def hold(self, values: Mapping[str, int]) -> bool:
        in_range = all(symbol.low <= values[symbol.text] <= symbol.high for symbol in self.symbols)
        return in_range and all(_COMPARISONS[sign](x.at(values), 0) for x, sign in [*self.conditions.values()])

    def record(self, difference: Formula, comparison: str) -> None:
        if (text := f"{difference} {comparison} 0") not in self.conditions:
            if self._is_closed:
                raise RuntimeError(f"{text} was asked of sizes that change, after their guards were settled")
            self.conditions[text] = difference, comparison


def _comparison(sign: str) -> Callable[[Formula, Any], bool]:
    def compare(self: Formula, other: Any) -> bool:
        if not isinstance(other, Formula | int | float):
            return NotImplemented
        if isinstance(other, float) and not math.isfinite(other):
            return _COMPARISONS[sign](0, other)
        difference = self - other
        return (
            difference.compared_with_zero(sign)
            if isinstance(difference, Formula)
            else _COMPARISONS[sign](difference, 0)
        )

    return compare


def _arithmetic(sign: str, *, reflected: bool = False) -> Callable[[Formula, Any], Any]:
    def apply(self: Formula, other: Any) -> Any:
        if not isinstance(other, Formula | int | float):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, float) and not math.isfinite(other):  # It has no literal.
            return _ARITHMETIC[sign](*map(float, operands))
        return Real(sign, operands, self.guards)

    return apply


class Formula:
    """A number that depends on symbols. It prints as Python source, and hashes by that."""

    value: Any
    guards: Guards
    text: str

    def at(self, values: Mapping[str, Any]) -> Any:
        """With these numbers or sizes for the symbols, by their names."""
        raise NotImplementedError

    def symbols(self) -> Iterator[Symbol]:
        raise NotImplementedError

    def compared_with_zero(self, sign: str) -> bool:
        holds = _COMPARISONS[sign](self.value, 0)
        if not self.guards.depends_on_data(self):
            self.guards.record(self, sign if holds else _OPPOSITES[sign])
        elif sign in ("==", "!="):
            return sign == "!="
        else:
            self.guards.guesses += 1
        return holds

    def _pinned_value(self) -> Any:
        """Its value in this call, with a guard that keeps the plan from serving any other."""
        if self != self.value:  # The comparison leaves the guard, and fails only for a count.
            raise TypeError(f"{self} depends on data")
        return self.value

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_arithmetic, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = (_arithmetic(sign, reflected=True) for sign in _ARITHMETIC)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return int(self._pinned_value())

    def __float__(self) -> float:
        return float(self._pinned_value())

    def __sym_float__(self) -> Any:
        return self * 1.0

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return self.text


class Real(Formula):
    """A float, such as `1 / n`. Python computes it anew for each call, in the same steps."""

    def __init__(self, sign: str, operands: tuple[Any, Any], guards: Guards) -> None:
        self._sign, self._operands, self.guards = sign, operands, guards
        self.value = _ARITHMETIC[sign](*(x.value if isinstance(x, Formula) else x for x in operands))
        self.text = f" {sign} ".join(f"({x!r})" for x in operands)

    def at(self, values: Mapping[str, Any]) -> Any:
        return _ARITHMETIC[self._sign](*evaluated(self._operands, values))

    def symbols(self) -> Iterator[Symbol]:
        return symbols_in(self._operands)


class Size(Formula):
    """An integer. Arithmetic in which the symbols cancel gives a plain int."""

    def __init__(self, terms: Polynomial, value: int, guards: Guards) -> None:
        self.terms, self.value, self.guards = terms, value, guards

    @staticmethod
    def of(terms: Polynomial, value: int, guards: Guards) -> Any:
        return value if polynomials.is_constant(terms) else Size(terms, value, guards)

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return polynomials.source(self.terms)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return polynomials.bounds(self.terms)

    def at(self, values: Mapping[str, Any]) -> Any:
        return polynomials.evaluate(self.terms, lambda symbol: values[symbol.text])

    def symbols(self) -> Iterator[Symbol]:
        return polynomials.symbols(self.terms)

    def compared_with_zero(self, sign: str) -> bool:
        low, high = self.bounds
        compare = _COMPARISONS[sign]
        if compare(low, 0) == compare(high, 0) and not (sign in ("==", "!=") and low < 0 < high):
            return compare(low, 0)
        if sign in ("==", "!=") and self.terms.get((), 0) % math.gcd(*(c for m, c in self.terms.items() if m)):
            return sign == "!="  # 8 * n - 3 is never 0.
        return super().compared_with_zero(sign)

    def __index__(self) -> int:
        return self._pinned_value()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return super().__add__(other)
        return Size.of(add(self.terms, terms_of(other)), self.value + _value(other), self.guards)

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return super().__sub__(other)
        return Size.of(add(self.terms, terms_of(other), -1), self.value - _value(other), self.guards)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Size | int):
            return super().__mul__(other)
        return Size.of(multiply(self.terms, terms_of(other)), self.value * _value(other), self.guards)

    def __radd__(self, other: Any) -> Any:
        return self + other

    def __rsub__(self, other: Any) -> Any:
        return -self + other if isinstance(other, int) else super().__rsub__(other)

    def __rmul__(self, other: Any) -> Any:
        return self * other

    def __pow__(self, other: Any) -> Any:
        return math.prod([self] * other) if type(other) is int and 0 <= other <= 4 else super().__pow__(other)  # type: ignore[type-var]

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other, self.guards)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self, self.guards)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __trunc__(self) -> Size:
        return self

    __floor__ = __ceil__ = __trunc__


def _floor_divide(dividend: Any, divisor: Any, guards: Guards) -> Any:
    if not (isinstance(dividend, Size | int) and isinstance(divisor, Size | int)):
        return float(dividend) // float(divisor) if {type(dividend), type(divisor)} & {float, Real} else NotImplemented
    value = _value(dividend) // _value(divisor)
    if not divisor > 0 and divisor < 0:  # Either way the guards exclude zero.
        dividend, divisor = -dividend, -divisor
    return Size.of(polynomials.floor_divide(terms_of(dividend), terms_of(divisor)), value, guards)


def terms_of(number: Size | int) -> Polynomial:
    return number.terms if isinstance(number, Size) else constant(int(number))


def _value(number: Size | int) -> int:
    return number.value if isinstance(number, Size) else number


def evaluated(thing: Any, values: Mapping[str, Any]) -> Any:
    """A formula, or nested tuples, lists, dicts and slices of them, with `values` for the symbols."""
    if isinstance(thing, Formula):
        return thing.at(values)
    if type(thing) in (tuple, list):
        return type(thing)(evaluated(each, values) for each in thing)
    if type(thing) is slice:
        return slice(*evaluated((thing.start, thing.stop, thing.step), values))
    return {key: evaluated(each, values) for key, each in thing.items()} if type(thing) is dict else thing


def symbols_in(thing: Any) -> Iterator[Symbol]:
    """Those that `evaluated` would need, in order of appearance and with repeats."""
    if isinstance(thing, Formula):
        yield from thing.symbols()
    elif type(thing) is slice:
        yield from symbols_in((thing.start, thing.stop, thing.step))
    elif type(thing) in (tuple, list, dict):
        for each in thing.values() if type(thing) is dict else thing:
            yield from symbols_in(each)


def current(thing: Any) -> Any:
    """As `evaluated`, for the call that is being planned. It leaves no guard, so it must not decide anything."""
    return evaluated(thing, {symbol.text: symbol.value for symbol in symbols_in(thing)})


def is_integer(number: Any) -> bool:
    return type(number) in (int, Size)


def parsed(source: str, values: Mapping[str, Any]) -> Any:
    """The size that prints as `source`, with `values` for its symbols. Nothing in the text is run."""

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return values[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _PARSED:
                return _PARSED[type(sign)](value_of(left), value_of(right))
        raise ValueError("a size is no polynomial")

    return value_of(ast.parse(source, mode="eval").body)
