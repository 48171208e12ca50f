"""Finds the sizes that change, given graphs that differ only in their numbers.

    earlier:  x = input([4, 300, 64]);  y = reshape(x, [1200, 64]);  z = y / 1200.0
    now:      x = input([4, 667, 64]);  y = reshape(x, [2668, 64]);  z = y / 2668.0
    result:   x = input([4, n0, 64]);   y = reshape(x, [4 * n0, 64]);  z = y / scalar,  with n0 = 667

The result equals the present graph whatever is guessed. A wrong guess only means that a later graph comes out as
another template, and gets another plan.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .builder import GraphBuilder, resized
from .graph import Graph, Node, Number

Samples = tuple[int, ...]  # One number in each of the graphs. The last is the present one's.

_SIZE_ATTRIBUTES = frozenset({"shape", "start", "stop", "length", "widths"})
# With two graphs, any number is some multiple of any other plus an offset. So only a small offset is believed.
_LARGEST_OFFSET = 16
_MOST_COMBINED = 12  # Sums and products are tried of this many of the smallest sizes, which keeps the search linear.


def structure(graph: Graph) -> Hashable:
    """Equal for graphs that `generalized` takes together."""
    position = {node: at for at, node in enumerate(graph.nodes)}
    open_constants = _open_constants(graph)

    def outline(node: Node) -> str:
        attrs = {name: _mapped(x, lambda _: 0) if name in _SIZE_ATTRIBUTES else x for name, x in node.attrs.items()}
        return repr((node.op, [position[arg] for arg in node.args], node.dtype if node in open_constants else attrs))

    ends = (*graph.outputs, *itertools.chain(*graph.updates))
    return tuple(map(outline, graph.nodes)), len(graph.outputs), tuple(position[node] for node in ends)


def generalized(graph: Graph, earlier: Sequence[Graph]) -> tuple[Graph, list[Number]]:
    """The graph, with a template if any size differs, and the value of each constant that became an input."""
    twins = list(zip(*(each.nodes for each in (*earlier, graph)), strict=True))
    numbers = [list(zip(*map(_sizes_of, nodes), strict=True)) for nodes in twins]
    changing = dict.fromkeys(samples for of_node in numbers for samples in of_node if len(set(samples)) > 1)
    differing = {
        node
        for *others, node in twins
        if node.op == "constant" and any(repr(x.attrs) != repr(node.attrs) for x in others)
    }
    if not changing and not differing:
        return graph, []
    g = GraphBuilder()
    sizes: dict[Samples, int] = {}
    for samples in sorted(changing, key=lambda samples: (min(samples) < 0, max(map(abs, samples)))):
        formula = next(_formulas_for(samples, sizes), None)
        sign = -1 if samples[-1] < 0 else 1  # Only a positive symbol gets a range.
        sizes[samples] = sign * g.size(abs(samples[-1])) if formula is None else formula
    new: dict[Node, Node] = {}
    scalars: dict[Node, Number] = {}
    for node, of_node in zip(graph.nodes, numbers, strict=True):
        if node in differing:
            new[node], scalars[node] = g.scalar(node.dtype), node.attrs["value"]
            continue
        own = (sizes.get(samples, samples[-1]) for samples in of_node)
        attrs = {
            name: _mapped(x, lambda _, own=own: next(own)) if name in _SIZE_ATTRIBUTES else x  # type: ignore[misc]
            for name, x in node.attrs.items()
        }
        new[node] = g.apply(node.op, *(new[arg] for arg in node.args), **attrs)
    for target, value in graph.updates:
        g.update(new[target], new[value])
    built = g.build(*(new[output] for output in graph.outputs))
    ordered = replace(built.template or built, inputs=tuple(new[node] for node in (*graph.inputs, *scalars)))
    return resized(replace(built, template=ordered), built.sizes) if changing else ordered, list(scalars.values())


def _open_constants(graph: Graph) -> set[Node]:
    """Those that may become arguments. An exponent decides how a power is computed, so it stays."""
    exponents = {node.args[1] for node in graph.nodes if node.op == "pow"}
    exponents |= {arg for node in exponents if node.op in ("full", "broadcast") for arg in node.args}
    constants = (node for node in graph.nodes if node.op == "constant" and node not in exponents)
    return {node for node in constants if type(node.attrs["value"]) is not bool and math.isfinite(node.attrs["value"])}


def _mapped(numbers: Any, function: Callable[[int], Any]) -> Any:
    return tuple(_mapped(x, function) for x in numbers) if isinstance(numbers, tuple) else function(numbers)


def _sizes_of(node: Node) -> list[int]:
    found: list[int] = []
    _mapped(tuple(value for name, value in node.attrs.items() if name in _SIZE_ATTRIBUTES), found.append)
    return found


def _formulas_for(wanted: Samples, known: Mapping[Samples, int]) -> Iterator[int]:
    """Sizes that have the wanted value in every graph, the simplest first."""
    pairs = itertools.combinations_with_replacement(itertools.islice(known, _MOST_COMBINED), 2)
    combined = (
        (tuple(map(op, a, b)), op(known[a], known[b]))
        for op, (a, b) in itertools.product((operator.mul, operator.add), pairs)
    )
    for samples, size in itertools.chain(known.items(), combined):
        if other := next((at for at, number in enumerate(samples) if number != samples[0]), None):
            factor = (wanted[other] - wanted[0]) // (samples[other] - samples[0])
            offset = wanted[0] - factor * samples[0]
            is_likely = abs(factor) == 1 or (
                factor and offset % factor == 0 and abs(offset // factor) <= _LARGEST_OFFSET
            )
            if is_likely and wanted == tuple(factor * number + offset for number in samples):
                yield factor * size + offset
