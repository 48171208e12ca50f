"""Widens one call of a graph with changing sizes to the range of calls that one plan will serve.

    before:  x of shape [4, 731, 2048] with the strides [4491264, 6144, 1], where 731 is a size that changes
    after:   x of shape [4, n0, 2048] with the strides [n0 * t0, t0, 1], for 513 <= n0 <= 1024 and t0 a multiple of 8

Every call in a range is widened to that same range. So a plan does not depend on which of its calls came first, and a
repro builds the kernel that ran.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ..indexing.integers import ceil_div, next_power_of_two
from ..indexing.sizes import Guards, as_symbol_plus_offset, evaluated, is_static, symbols_in
from ..ir import Graph, Node
from ..ir.builder import resized
from ..ir.graph import Shape, by_symbol
from .arguments import VECTOR_BYTES, ArgumentLayout

Layouts = Sequence[ArgumentLayout | None]

# A kernel on tensors of so few elements takes no longer than its launch, so one plan serves all smaller sizes.
_FEW_ELEMENTS = 2**15
_NEGLIGIBLE_PART = 64  # The alignment of a tensor that is so much smaller than another is not worth a plan.
# A stride up to this one stays a literal, since it decides whether the lanes of a vector are neighbours.
_LARGEST_LITERAL_STRIDE = 16
_TYPICAL_STRIDE = 2**20
_WIDEST_VECTOR = 8  # In elements. Only kernels on nothing but bytes could use more.


class SizeRange:
    """`values` has this call's value of each symbol: of the graph's sizes, and then of the strides that are free."""

    def __init__(self, graph: Graph, layouts: Layouts) -> None:
        assert graph.template is not None
        self.graph, self.template = graph, graph.template
        self.guards = Guards()
        self.values = by_symbol(graph.sizes)
        self.free_strides: dict[str, tuple[int, int]] = {}  # The argument and the axis of each.
        self._sizes = self._widened_sizes(layouts)
        self.layouts = tuple(layout and self._widened_layout(at, layout) for at, layout in enumerate(layouts))
        self.key: Hashable = repr((self._sizes, self.layouts, self.guards.source()))

    def symbolic_graph(self) -> Graph:
        return resized(self.graph, list(self._sizes.values()))

    def graph_at(self, values: Mapping[str, int]) -> Graph:
        return resized(self.graph, [values[name] for name in self._sizes])

    def layouts_at(self, values: Mapping[str, int]) -> tuple[ArgumentLayout | None, ...]:
        return tuple(each and replace(each, strides=evaluated(each.strides, values)) for each in self.layouts)

    def _widened_sizes(self, layouts: Layouts) -> dict[str, int]:
        """Each lies between two powers of two, unless all are small. Sizes below 2 change what an op means."""
        used = {symbol.text for node in self.template.nodes for symbol in symbols_in(dict(node.attrs))}
        small = _largest_small_size(self.template, list(self.values))
        are_small = all(self.values[name] <= small for name in used)
        alignments = {} if are_small else dict(self._alignments(layouts))
        sizes = {}
        for name, value in self.values.items():
            high = small if are_small else _top(value)
            low = 2 if are_small or high == 4 else high // 2 + 1
            if name not in used:
                sizes[name] = 0
            elif value < 2:
                sizes[name] = value
                self.guards.symbol(name, value, value, value)
            else:
                sizes[name] = self._symbol(name, value, low, high, *alignments.get(name, (1, 0)))
        return sizes

    def _alignments(self, layouts: Layouts) -> Iterator[tuple[str, tuple[int, int]]]:
        """For a symbol n such that n + offset is the length of a tensor's rows: the lanes of a vector, and `offset`.

        Those of larger tensors come later.
        """
        template, rows = self.template, dict[Node, int]()
        for node, layout in zip(template.inputs, layouts, strict=True):
            for size, stride in zip(node.shape, layout.strides if layout else (), strict=True):
                if stride == 1 and not is_static(size):
                    rows[node] = size
        # An output with an input's shape most likely has its layout too.
        shapes = {node.shape for node in template.inputs}
        rows |= {node: node.shape[-1] for node in template.outputs if node.shape and node.shape not in shapes}
        tops = {name: _top(value) for name, value in self.values.items()}
        counts = {node: _at(node.numel, tops) for node in (*template.inputs, *template.outputs)}
        few = max(_FEW_ELEMENTS, max(counts.values(), default=0) // _NEGLIGIBLE_PART)
        for node in sorted(rows, key=counts.__getitem__):
            if (found := as_symbol_plus_offset(rows[node])) and counts[node] > few:
                name, offset = found
                yield name, (_lanes(node), offset)

    def _symbol(self, name: str, value: int, low: int, high: float, lanes: int, offset: int) -> int:
        """If `value + offset` is a multiple of `lanes`, the result shows that. Either way it becomes a guard."""
        if (value + offset) % lanes == 0:
            low = ceil_div(low + offset, lanes) * lanes - offset
        symbol = self.guards.symbol(name, value, low, high, _TYPICAL_STRIDE if high == math.inf else None)
        return (symbol + offset) // lanes * lanes - offset if (symbol + offset) % lanes == 0 else symbol

    def _widened_layout(self, position: int, layout: ArgumentLayout) -> ArgumentLayout:
        node = self.template.inputs[position]
        shape, strides = evaluated(node.shape, self._sizes), list(layout.strides)
        for axis, inner in _nesting(self.graph.inputs[position].shape, layout.strides):
            if inner is not None:
                strides[axis] = strides[inner] * shape[inner]
            elif strides[axis] > _LARGEST_LITERAL_STRIDE:
                name = f"t{len(self.free_strides)}"
                self.free_strides[name], self.values[name] = (position, axis), strides[axis]
                strides[axis] = self._symbol(
                    name, strides[axis], _LARGEST_LITERAL_STRIDE + 1, math.inf, _lanes(node), 0
                )
        # The result is not needed. The comparisons leave the guards under which another call has the same nesting.
        _nesting(shape, tuple(strides))
        return replace(layout, strides=tuple(strides))


def _nesting(shape: Shape, strides: Shape) -> list[tuple[int, int | None]]:
    """Each axis with the one that it continues without a gap, if there is one. That one comes earlier in the list."""
    nesting: list[tuple[int, int | None]] = []
    left = list(reversed(range(len(shape))))
    while left:
        inner = [axis for axis, _ in reversed(nesting) if strides[axis]]
        continuing = ((a, b) for a in left for b in inner if strides[a] == strides[b] * shape[b])
        nesting.append(next(continuing, None) or (min(left, key=strides.__getitem__), None))
        left.remove(nesting[-1][0])
    return nesting


def _top(size: int) -> int:
    """The upper end of the range that `size` lies in."""
    return max(next_power_of_two(size), 4)


def _lanes(node: Node) -> int:
    return min(VECTOR_BYTES // node.dtype.itemsize, _WIDEST_VECTOR)


def _largest_small_size(template: Graph, names: Sequence[str]) -> int:
    """The power of two up to which all sizes may grow while each tensor that grows has few elements."""
    counts = {count for node in template.nodes if not is_static(count := node.numel)}
    size = _FEW_ELEMENTS
    while size > 4 and any(_at(count, dict.fromkeys(names, size)) > _FEW_ELEMENTS for count in counts):
        size //= 2
    return size


def _at(size: int, values: Mapping[str, int]) -> int:
    """The values are made up, so a divisor may come out as zero."""
    with suppress(ZeroDivisionError):
        return evaluated(size, values)
    return 0
