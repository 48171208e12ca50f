"""Immutable graphs of single-valued nodes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..indexing.sizes import typical

Shape = tuple[int, ...]
Number = bool | int | float

NARROW_FLOATS = (torch.float16, torch.bfloat16)
WIDE_FLOATS = (torch.float32, torch.float64)
FLOATS = (*NARROW_FLOATS, *WIDE_FLOATS)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
BITS = (torch.bool, *INTEGERS)
NUMBERS = (*INTEGERS, *FLOATS)
WIDE_NUMBERS = (torch.int32, torch.int64, *WIDE_FLOATS)
DTYPES = (torch.bool, *NUMBERS)
# These have no arithmetic. They are only cast to and from, and moved.
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
STORABLE = (*DTYPES, *FLOAT8S)

MAX_TOP_K = 16  # A thread keeps so many candidates in registers.
COMBINERS = ("set", "add", "mul", "maximum", "minimum")  # How a scatter joins a value with the one that is there.

# The layouts of `clone_like`.
PRESERVED = "preserved"  # As an elementwise op on the tensors `like` would lay it out.
SUGGESTED = "suggested"  # Channels last if all the tensors `like` are, and else contiguous.


class GraphError(ValueError):
    """An op was given operands or attributes that its type rule rejects."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """One value. Nodes compare by identity, and `id` grows in topological order."""

    id: int
    op: str
    args: tuple[Node, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def typical_bytes(self) -> int:
        """What a heuristic goes by. For static sizes it is `nbytes`."""
        return typical(self.nbytes)

    def __repr__(self) -> str:
        return f"<{self.op} #{self.id} {list(self.shape)} {str(self.dtype).removeprefix('torch.')}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function of its inputs, followed by its updates.

    Every node reads an input as it was before the call. Each update `(input, value)` then overwrites that input.
    An output that is a view of an input aliases it, and so shows the update.

    If some of its sizes change between calls, `template` is the same graph with the symbols n0, n1, ... in their
    place, and `sizes` are the values that the symbols have here. It then gets kernels that serve a range of sizes.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()
    template: Graph | None = None
    sizes: tuple[int, ...] = ()


def identity_of(combine: str, dtype: torch.dtype) -> Number:
    """The value that `add`, `mul`, `maximum` or `minimum` combines with any other without changing it."""
    if combine in ("add", "mul"):
        return 0 if combine == "add" else 1
    if dtype.is_floating_point:
        return -math.inf if combine == "maximum" else math.inf
    return torch.iinfo(dtype).min if combine == "maximum" else torch.iinfo(dtype).max


def symbol_name(position: int) -> str:
    return f"n{position}"


def by_symbol(sizes: Iterable[int]) -> dict[str, int]:
    return {symbol_name(position): size for position, size in enumerate(sizes)}


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """`roots` and all that they read, in topological order. A node for which `stop` holds is kept but not entered."""
    seen = dict.fromkeys(roots)  # Not a set: the parts of a unit share one id, and must keep their order.
    pending = list(seen)
    while pending:
        for arg in pending.pop().args:
            if arg not in seen:
                seen[arg] = None
                if not stop(arg):
                    pending.append(arg)
    return sorted(seen, key=lambda node: node.id)


def users_of(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    """For each node, those among `nodes` that read it, once for each time that they do."""
    users = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    return users


def with_outputs(graph: Graph, outputs: Sequence[Node]) -> Graph:
    """The graph that computes only these of its nodes. It has the same inputs, and no updates."""
    return Graph(tuple(ancestors([*graph.inputs, *outputs])), graph.inputs, tuple(outputs))
