"""Finds the node and the element at which a NaN in a graph's results begins.

A NaN that a `where` discards is no cause. So the graph is evaluated once for each node that makes any, with those of
all other nodes replaced by a number, until the NaN of one reaches a result.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.interpreter import evaluate_node, walk
from .comparing import element_at, has_nan, masked_fill
from .reference import Arguments

_STAND_IN = 1.0  # It lies in the domain of every op.


@dataclass(frozen=True)
class NanOrigin:
    node: Node
    element: tuple[int, ...]
    operands: tuple[float, ...]  # Their values at that element, for an elementwise op.


def find_origin(
    graph: Graph, args: Arguments, device: torch.device, ignored: Mapping[Node, Tensor]
) -> NanOrigin | None:
    """None if the graph, evaluated op by op, has no NaN in its outputs. `ignored` masks elements of some of them."""
    search = _Search(graph, args, device, ignored)
    candidates = search.candidates()
    # One NaN may matter only together with an earlier one, as in `where(isnan(a), b, a)`.
    alone = ((node, ()) for node in candidates)
    with_earlier = ((node, candidates[:position]) for position, node in enumerate(candidates) if position)
    for node, kept in chain(alone, with_earlier):
        if search.reaches_results(node, kept, node.numel - 1):
            # The first element that matters ends the shortest run of elements whose NaN reaches a result.
            position = bisect_left(range(node.numel), True, key=partial(search.reaches_results, node, kept))
            element = element_at(position, node.shape)
            return NanOrigin(node, element, search.operands_at(node, element))
    return None


# It takes a node, its operands, its value and the mask of the NaNs that it makes, and returns the value to go on with.
_Visit = Callable[[Node, Sequence[Tensor], Tensor, Tensor], Tensor]


class _Search:
    def __init__(self, graph: Graph, args: Arguments, device: torch.device, ignored: Mapping[Node, Tensor]) -> None:
        self._graph, self._args, self._device, self._ignored = graph, args, device, ignored

    def candidates(self) -> list[Node]:
        found = []

        def note(node: Node, operands: Sequence[Tensor], value: Tensor, made: Tensor) -> Tensor:
            found.append(node)
            return value

        self._walk(note)
        return found

    def reaches_results(self, suspect: Node, kept: Sequence[Node], last: int) -> bool:
        """Whether any of the NaNs that `suspect` makes up to the element `last` does. The nodes `kept` keep theirs."""

        def heal(node: Node, operands: Sequence[Tensor], value: Tensor, made: Tensor) -> Tensor:
            if node in kept:
                return value
            if node is suspect:
                made = made.flatten().clone()
                made[: last + 1] = False
            return masked_fill(value, made.reshape(value.shape), _STAND_IN)

        results = zip(self._graph.outputs, self._walk(heal), strict=True)
        return any(
            has_nan(masked_fill(x, self._ignored[node], 0) if node in self._ignored else x) for node, x in results
        )

    def operands_at(self, suspect: Node, element: tuple[int, ...]) -> tuple[float, ...]:
        found: list[float] = []

        def note(node: Node, operands: Sequence[Tensor], value: Tensor, made: Tensor) -> Tensor:
            if node is suspect and OPS[node.op].kind is Kind.ELEMENTWISE:
                found.extend(float(x[element] if x.ndim else x) for x in operands)
            return masked_fill(value, made, _STAND_IN)

        self._walk(note)
        return tuple(found)

    def _walk(self, visit: _Visit) -> list[Tensor]:
        """The graph's results. Only the nodes that make a NaN are visited, and an input makes those that it holds."""

        def given(node: Node, arg: Tensor | float) -> Tensor | float:
            if not isinstance(arg, Tensor) and arg == arg:
                return arg
            value = arg.detach() if isinstance(arg, Tensor) else torch.tensor(arg, dtype=node.dtype, device="cpu")
            return visit(node, (), value, value.isnan()) if has_nan(value) else value

        def compute(node: Node, operands: list[Tensor]) -> Tensor:
            value = evaluate_node(node, operands, self._device)
            if not has_nan(value):
                return value
            made = value.isnan()
            if any(map(has_nan, operands)):
                healed = [masked_fill(x, x.isnan(), _STAND_IN) if x.is_floating_point() else x for x in operands]
                made &= evaluate_node(node, healed, self._device).isnan()
            return visit(node, operands, value, made) if made.any() else value

        args = [given(node, arg) for node, arg in zip(self._graph.inputs, self._args, strict=True)]
        return walk(self._graph, args, self._device, compute)
