"""The symbolic sizes of a graph, and their values in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...program.statements import UNKNOWN_SIZE
from .internals.tracing import evaluate, expression_of, tree_leaves

Key = tuple[int, ...]


class Sizes:
    """Gives each size its value, or UNKNOWN_SIZE if it depends on data."""

    def __init__(self, bindings: dict[sympy.Basic, sympy.Basic]) -> None:
        self._bindings = bindings
        self._known: dict[sympy.Basic, int] = {}

    def __call__(self, size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        if (expression := expression_of(size)) not in self._known:
            value = evaluate(size, self._bindings)
            self._known[expression] = UNKNOWN_SIZE if value is None else value
        return self._known[expression]

    def all(self, sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(map(self, sizes))


class SizeReader:
    """Reads from a call's arguments the numbers that decide the graph's shapes and strides.

    Any other integer, such as a step counter, stays a number that is given at run time, so it needs no new plan.
    """

    def __init__(self, graph: fx.Graph, arguments: Sequence[fx.Node]) -> None:
        deciding = symbols_in(example for node in graph.nodes for example in tree_leaves(node.meta.get("val")))
        self._readers: dict[sympy.Basic, Callable[[Sequence[Any]], int]] = {}
        offered = [pair for position, node in enumerate(arguments) for pair in _offered(node.meta.get("val"), position)]
        # A lone symbol comes before the expressions that hold it, and makes them needless.
        for expression, reader in sorted(offered, key=lambda pair: not pair[0].is_Symbol):
            if expression.free_symbols & deciding - self._readers.keys():
                self._readers.setdefault(expression, reader)

    def key(self, args: Sequence[Any]) -> Key:
        return tuple([read(args) for read in self._readers.values()])

    def sizes(self, key: Key) -> Sizes:
        return Sizes(dict(zip(self._readers, map(sympy.Integer, key), strict=True)))


def symbols_in(examples: Iterable[Any]) -> set[sympy.Basic]:
    """Those in the sizes and strides of the tensors among `examples`."""
    numbers = (number for x in examples if is_strided(x) for number in (*x.shape, *x.stride()))
    return {symbol for x in numbers if not isinstance(x, int) for symbol in expression_of(x).free_symbols}


def is_strided(example: Any) -> bool:
    return isinstance(example, Tensor) and example.layout == torch.strided and not example.is_nested


def _offered(example: Any, position: int) -> Iterator[tuple[sympy.Basic, Callable[[Sequence[Any]], int]]]:
    def along(method: Callable[[Tensor, int], int], axis: int) -> Callable[[Sequence[Any]], int]:
        return lambda args: method(args[position], axis)

    if isinstance(example, torch.SymInt):
        yield expression_of(example), itemgetter(position)
    elif is_strided(example):
        for method, numbers in ((Tensor.size, example.shape), (Tensor.stride, example.stride())):
            yield from ((expression_of(x), along(method, axis)) for axis, x in enumerate(numbers) if type(x) is not int)
