"""Torch's symbolic sizes as ours, and their values in one call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...indexing.integers import ceil_div
from ...indexing.sizes import Guards
from ...program.statements import UNKNOWN_SIZE
from .internals.tracing import expression_of, tree_leaves

Key = tuple[int, ...]  # The values that a graph's symbols have in one call.
Place = tuple[int, str, int | None]  # An argument's position. For a tensor also "size" or "stride", and the axis.

# The passes weigh one tensor against another as if each size were at least this, since first calls are often small.
_LEAST_TYPICAL = 256
# By the name of the class in sympy or torch.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Identity": lambda size: size,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_OF_QUOTIENTS: dict[str, Callable[..., Any]] = {
    "FloorToInt": operator.floordiv,
    "TruncToInt": lambda a, b: a // b if a >= 0 else -(-a // b),
    "CeilToInt": ceil_div,
}
_LARGEST_EXACT = 2**12  # A float that is the ratio of such integers multiplies any size without rounding.


class _Unknown(Exception):
    """A size depends on data in a way that has no symbol."""


class Sizes:
    """Gives each of torch's sizes as one of ours, or as UNKNOWN_SIZE.

    Without `symbolic` those are plain ints. Either way, `guards` hold for the calls that may share the translation.
    """

    def __init__(self, symbols: GraphSymbols, key: Key, *, symbolic: bool) -> None:
        self.guards, self.values = Guards(), symbols.reader.values(key)
        self.told_by = symbols.told_by if symbolic else {}
        self._known: dict[sympy.Basic, int] = {}
        for expression, (name, value) in zip(symbols.expressions, self.values.items(), strict=True):
            varies = symbolic and value >= 2
            low, high = (2, math.inf) if varies else (value, value)
            symbol = self.guards.symbol(name, value, low, high, max(value, _LEAST_TYPICAL))
            self._known[expression] = symbol if varies else value
        self._known |= {symbol: self.guards.count(str(symbol)) for told in self.told_by.values() for symbol in told}

    def __call__(self, size: int | torch.SymInt, *, is_stride: bool = False) -> int:
        """A stride may be a guess, such as `count` for `max(1, count)`, since no value depends on it."""
        if isinstance(size, int):
            return size
        guesses = self.guards.guesses
        try:
            converted = self._converted(expression_of(size))
            return converted if is_stride or self.guards.guesses == guesses else UNKNOWN_SIZE
        except _Unknown:
            return UNKNOWN_SIZE
        finally:
            self.guards.guesses = guesses

    def all(self, sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def strides(self, example: Tensor) -> tuple[int, ...]:
        return tuple(self(stride, is_stride=True) for stride in example.stride())

    def _converted(self, expression: Any) -> int:
        if expression.is_Integer:
            return int(expression)
        if expression in self._known:
            return self._known[expression]
        if expression.is_Symbol:
            raise _Unknown
        name, parts = type(expression).__name__, expression.args
        function = _OPERATORS.get(name)
        if name in _OF_QUOTIENTS and (fraction := _as_fraction(parts[0])):
            function, parts = _OF_QUOTIENTS[name], fraction
        elif name in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            function = operator.pow
        if function is None or not all(part.is_integer for part in parts):
            return self._fixed(expression)
        return function(*map(self._converted, parts))

    def _fixed(self, expression: Any) -> int:
        """For arithmetic that we lack, such as on floats. The translation then holds only for these sizes."""
        parts: Mapping[Any, int] = {part: size for part, size in self._known.items() if expression.has(part)}
        if self.guards.depends_on_data(list(parts.values())):
            raise _Unknown
        value = sympy.sympify(expression.xreplace({part: sympy.Integer(int(size)) for part, size in parts.items()}))
        if value.free_symbols:
            raise _Unknown
        return int(value)


def _as_fraction(real: Any) -> tuple[Any, Any] | None:
    """Two integers, for a quotient of sizes or for a size times a factor such as 2.0 or 0.5."""
    if type(real).__name__ == "IntTrueDiv":
        return real.args
    factor, rest = real.as_coeff_Mul()
    numerator, denominator = float(factor).as_integer_ratio()
    if type(rest).__name__ == "ToFloat" and max(abs(numerator), denominator) <= _LARGEST_EXACT:
        return numerator * rest.args[0], sympy.Integer(denominator)
    return None


@dataclass(frozen=True)
class KeyReader:
    """Reads from a call's arguments the numbers that decide the graph's shapes and strides.

    Any other integer, such as a step counter, stays a number that is given at run time, so it needs no new plan.
    """

    places: tuple[Place, ...]

    def key(self, args: Sequence[Any]) -> Key:
        return tuple([args[at] if axis is None else getattr(args[at], what)(axis) for at, what, axis in self.places])

    def values(self, key: Key) -> dict[str, int]:
        return {f"s{position}": value for position, value in enumerate(key)}


class GraphSymbols:
    """Which of torch's symbolic sizes decide a graph, and where a call tells their values."""

    def __init__(self, graph: fx.Graph, arguments: Sequence[fx.Node]) -> None:
        examples = [example for node in graph.nodes for example in tree_leaves(node.meta.get("val"))]
        deciding = layout_symbols(examples)
        places: dict[sympy.Basic, Place] = {}
        offered = [pair for position, node in enumerate(arguments) for pair in _offered(node.meta.get("val"), position)]
        # A lone symbol comes before the expressions that hold it, and makes them needless.
        for expression, place in sorted(offered, key=lambda pair: not pair[0].is_Symbol):
            if expression.free_symbols & deciding - places.keys():
                places.setdefault(expression, place)
        self.expressions, self.reader = list(places), KeyReader(tuple(places.values()))
        # The symbols that depend on data, by the node whose results tell them.
        self.told_by: dict[fx.Node, list[sympy.Basic]] = {}
        # An integer from `item` may be negative, unless it is the length of an axis.
        lengths = {size for example in examples for size, axis in told_sizes(example) if axis is not None}
        unread = (deciding & lengths).difference(*(expression.free_symbols for expression in places))
        for node in graph.nodes if unread else ():
            told = [x for example in tree_leaves(node.meta.get("val")) for x, _ in told_sizes(example) if x in unread]
            if told and node.op == "call_function":  # A cotangent has such a size too, but comes later.
                self.told_by[node] = list(dict.fromkeys(told))
                unread.difference_update(told)


def told_sizes(example: Any) -> Iterator[tuple[sympy.Basic, int | None]]:
    """An integer by itself, or each size of a tensor with its axis."""
    if isinstance(example, torch.SymInt):
        yield expression_of(example), None
    elif is_strided(example):
        yield from ((expression_of(size), axis) for axis, size in enumerate(example.shape) if type(size) is not int)


def layout_symbols(examples: Iterable[Any]) -> set[sympy.Basic]:
    """The symbols in the sizes and strides of the tensors among `examples`."""
    numbers = (number for x in examples if is_strided(x) for number in (*x.shape, *x.stride()))
    return {symbol for x in numbers if not isinstance(x, int) for symbol in expression_of(x).free_symbols}


def is_strided(example: Any) -> bool:
    return isinstance(example, Tensor) and example.layout == torch.strided and not example.is_nested


def _offered(example: Any, position: int) -> Iterator[tuple[sympy.Basic, Place]]:
    """Each symbolic number that a call can read off this argument, and where."""
    if isinstance(example, torch.SymInt):
        yield expression_of(example), (position, "", None)
    elif is_strided(example):
        for what, numbers in (("size", example.shape), ("stride", example.stride())):
            yield from (
                (expression_of(x), (position, what, axis)) for axis, x in enumerate(numbers) if type(x) is not int
            )
