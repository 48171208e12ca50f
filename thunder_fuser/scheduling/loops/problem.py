"""Turns a graph and its arguments' layouts into what has to be stored, and where.

Aliasing and strides come from the graph as it was given. Values come from its simplified form.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...indexing.strides import dense_strides, may_overlap_itself
from ...ir import OPS, Graph, Kind, Node
from ...ir.graph import Shape, ancestors
from ...ir.precision import approximable, shared_products
from ...ir.simplify import SimplifyingBuilder
from ..arguments import ArgumentLayout
from ..settings import Settings
from .eager_strides import axis_order, fresh_strides, view_strides


@dataclass(frozen=True)
class Alias:
    """A strided view of the memory of `base`."""

    base: Node
    shape: Shape
    strides: Shape
    offset: int = 0


@dataclass(frozen=True)
class Library:
    """A call that ATen makes. Its result is one more input of the simplified graph."""

    op: str
    operands: tuple[Alias, ...]


@dataclass
class Problem:
    settings: Settings
    nodes: list[Node] = field(default_factory=list)
    arguments: dict[Node, ArgumentLayout | None] = field(default_factory=dict)
    outputs: list[Alias] = field(default_factory=list)
    stored: dict[Node, Shape] = field(default_factory=dict)  # Values that must reach memory, with these strides.
    updates: dict[Node, Node] = field(default_factory=dict)  # From a stored value to the argument it replaces.
    library: dict[Node, Library] = field(default_factory=dict)
    strides: dict[Node, Shape] = field(default_factory=dict)  # Of any node, should it be stored.
    approximable: set[Node] = field(default_factory=set)
    shared_products: set[Node] = field(default_factory=set)

    def by_value(self, node: Node) -> bool:
        return node in self.arguments and self.arguments[node] is None

    def misalignment(self, node: Node) -> int:
        """In elements, from a vector boundary to the first element."""
        layout = self.arguments.get(node)
        return layout.misalignment // node.dtype.itemsize if layout else 0


def make_problem(graph: Graph, layouts: Sequence[ArgumentLayout | None], settings: Settings) -> Problem:
    given = dict(zip(graph.inputs, layouts, strict=True))
    aliases = _aliases(graph.nodes, {node: layout.strides for node, layout in given.items() if layout})
    operands = [arg for node in graph.nodes if OPS[node.op].kind is Kind.LIBRARY for arg in node.args]
    bases = {aliases[node].base for node in (*graph.outputs, *operands)}

    problem, builder = Problem(settings), SimplifyingBuilder()
    values = {node: builder.apply(node.op, **node.attrs) for node in graph.inputs}
    problem.arguments = {values[node]: layout for node, layout in given.items()}
    homes = {node: values[node] for node, layout in given.items() if layout}

    def rebased(node: Node) -> Alias:
        alias = aliases[node]
        return Alias(homes[alias.base], alias.shape, alias.strides, alias.offset)

    for node in graph.nodes:
        if OPS[node.op].kind is Kind.LIBRARY:
            homes[node] = values[node] = builder.input(node.shape, node.dtype)
            problem.library[values[node]] = Library(node.op, tuple(map(rebased, node.args)))
        elif node not in given:
            values[node] = builder.apply(node.op, *(values[arg] for arg in node.args), **node.attrs)
        if node in bases and node not in homes:
            value = values[node]
            if value in problem.stored or OPS[value.op].kind in (Kind.SOURCE, Kind.REINDEX):
                value = builder.private_copy(value)
            homes[node] = value
            problem.stored[value] = aliases[node].strides
    for target, value in graph.updates:
        if target.numel and values[value] is not values[target]:
            copy, strides = builder.private_copy(values[value]), aliases[target].strides
            problem.updates[copy] = values[target]
            problem.stored[copy] = dense_strides(copy.shape) if may_overlap_itself(copy.shape, strides) else strides
    problem.outputs = [rebased(output) for output in graph.outputs]
    problem.nodes = ancestors([*problem.arguments, *problem.library, *problem.stored])
    _choose_strides(problem)
    problem.shared_products = shared_products(problem.nodes, problem.stored)
    if settings.approx_math:
        problem.approximable = approximable(problem.nodes, problem.stored)
    return problem


def _aliases(nodes: Sequence[Node], fixed: dict[Node, Shape]) -> dict[Node, Alias]:
    aliases: dict[Node, Alias] = {}
    strides: dict[Node, Shape] = {}
    for node in nodes:
        if OPS[node.op].kind is Kind.REINDEX and (view := view_strides(node, strides[node.args[0]])):
            source = aliases[node.args[0]]
            aliases[node] = Alias(source.base, node.shape, view[0], source.offset + view[1] if node.numel else 0)
        else:
            aliases[node] = Alias(node, node.shape, fixed[node] if node in fixed else fresh_strides(node, strides))
        strides[node] = aliases[node].strides
    return aliases


def _choose_strides(problem: Problem) -> None:
    fixed = {node: layout.strides for node, layout in problem.arguments.items() if layout} | problem.stored
    for node, alias in _aliases(problem.nodes, fixed).items():
        is_view = alias.base is not node
        order = axis_order(node.shape, [alias.strides]) if is_view else None
        problem.strides[node] = dense_strides(node.shape, order) if is_view else alias.strides
