"""Turns a graph and its arguments' layouts into a problem: which values have to be stored, and with what strides.

    before:  t = exp(x);  return permute(t, [1, 0]), slice(x, rows 2 to 4)
    after:   stored:   t, with the strides that eager would give it
             outputs:  a view of t with swapped strides, and a view of x with an offset

Aliasing and strides come from the graph as it was given, so that they are eager's. Values come from its simplified
form.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...indexing.sizes import known_equal
from ...indexing.strides import dense_strides, may_overlap_itself
from ...ir import OPS, Graph, Kind, Node
from ...ir.graph import Shape, ancestors
from ...ir.precision import approximable, shared_products
from ..arguments import ArgumentLayout
from ..expansions import expanded
from ..expansions.builder import ExpandingBuilder
from ..expansions.in_place import scatters_in_place
from ..expansions.linear import becomes_reductions
from ..settings import Settings
from ..target import Target
from .eager_strides import axis_order, fresh_strides, view_strides


@dataclass(frozen=True)
class Alias:
    """A strided view of the memory of `base`. `offset` counts elements from the first one of `base`."""

    base: Node
    shape: Shape
    strides: Shape
    offset: int = 0


@dataclass(frozen=True)
class Library:
    """A call that ATen makes. Its result is one more input of the simplified graph."""

    op: str
    operands: tuple[Alias, ...]


@dataclass(frozen=True)
class Variant:
    """One of the ways to pose a problem, which `variants.py` describes."""

    sums_in_chunks: bool = False
    # By position, the arguments that are first copied, each with the order of the copy's axes.
    transposed: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class Problem:
    """A graph with the strides of one call's arguments. All of its nodes belong to the simplified graph."""

    settings: Settings
    nodes: list[Node] = field(default_factory=list)  # In topological order.
    arguments: dict[Node, ArgumentLayout | None] = field(default_factory=dict)
    outputs: list[Alias] = field(default_factory=list)
    stored: dict[Node, Shape] = field(default_factory=dict)  # Values that must reach memory, with these strides.
    updates: dict[Node, Node] = field(default_factory=dict)  # From a stored value to the argument it replaces.
    # From a value to the one whose memory it is written to: a scatter's argument, or the scatter that a base is for.
    written_to: dict[Node, Node] = field(default_factory=dict)
    materialized: set[Node] = field(default_factory=set)  # Values that must not be inlined into their readers.
    stacks: set[Node] = field(default_factory=set)  # Values that are put together from several reductions' results.
    # Sums of a few neighbours, which a kernel with other rows may take.
    chunk_sums: set[Node] = field(default_factory=set)
    could_sum_in_chunks: bool = False  # Whether `sums_in_chunks` makes any difference.
    library: dict[Node, Library] = field(default_factory=dict)  # The call behind each library result.
    strides: dict[Node, Shape] = field(default_factory=dict)  # The strides that each node has if it is stored.
    approximable: set[Node] = field(default_factory=set)  # Nodes that may use fast approximations.
    shared_products: set[Node] = field(default_factory=set)  # Products that must not join a fused multiply-add.
    decodes: bool = False  # It has a linear layer on a few rows, so its kernels are short and many.
    given: dict[Node, list[int]] = field(default_factory=dict)  # The positions that a node had in the given graph.

    def by_value(self, node: Node) -> bool:
        """Whether `node` is a scalar argument that the kernel gets as a parameter, and not through memory."""
        return node in self.arguments and self.arguments[node] is None

    def owner(self, node: Node) -> Node:
        """The value in whose memory `node` lies."""
        while node in self.written_to:
            node = self.written_to[node]
        return node

    def misalignment(self, node: Node) -> int:
        """How many elements the first one of `node` lies past a vector boundary. Our own allocations are aligned."""
        layout = self.arguments.get(self.owner(node))
        return layout.misalignment // node.dtype.itemsize if layout else 0


def make_problem(
    graph: Graph, layouts: Sequence[ArgumentLayout | None], settings: Settings, target: Target, variant: Variant
) -> Problem:
    layout_of = dict(zip(graph.inputs, layouts, strict=True))
    fixed = {node: layout.strides for node, layout in layout_of.items() if layout}
    aliases = _aliases(graph.nodes, fixed)
    most_rows = target.tuning.expansions.max_linear_rows
    calls = {n for n in graph.nodes if OPS[n.op].kind is Kind.LIBRARY and not becomes_reductions(n, most_rows)}
    needs_memory = {aliases[node].base for node in (*graph.outputs, *(arg for call in calls for arg in call.args))}
    in_place = scatters_in_place(graph, layout_of, needs_memory)
    # Expansions go by the strides in which the kernels will find their operands.
    copied = {
        graph.inputs[at]: dense_strides(graph.inputs[at].shape, order) for at, order in variant.transposed.items()
    }
    given_strides = {
        node: alias.strides for node, alias in (_aliases(graph.nodes, fixed | copied) if copied else aliases).items()
    }

    problem = Problem(settings, decodes=any(becomes_reductions(node, most_rows) for node in graph.nodes))
    builder = ExpandingBuilder(graph, given_strides, in_place, settings, target, sums_in_chunks=variant.sums_in_chunks)
    # Both tables lead from a given node to a simplified one: to its value, and to the owner of its memory.
    values = {node: builder.apply(node.op, **node.attrs) for node in graph.inputs}
    owners = {node: values[node] for node, layout in layout_of.items() if layout}
    problem.arguments = {values[node]: layout for node, layout in layout_of.items()}
    builder.input_strides = {node: layout.strides for node, layout in problem.arguments.items() if layout}
    for argument, strides in copied.items():
        values[argument] = builder.private_copy(values[argument])
        problem.stored[values[argument]] = strides

    def view_of_owner(node: Node) -> Alias:
        return replace(aliases[node], base=owners[aliases[node].base])

    for position, node in enumerate(graph.nodes):
        if node in calls:
            owners[node] = values[node] = builder.input(node.shape, node.dtype)
            problem.library[values[node]] = Library(node.op, tuple(map(view_of_owner, node.args)))
        elif node not in layout_of:
            values[node] = value = expanded(builder, node, [values[arg] for arg in node.args])
            problem.given.setdefault(value, []).append(position)
            if node in in_place and value.op == "scatter":
                problem.written_to[value], problem.stored[value] = value.args[0], fixed[in_place[node]]
        if node in needs_memory and node not in owners:
            # Two results that simplify to one value are still two tensors. Sources, shape ops and stacks get a copy
            # too, so that their other readers go on inlining them.
            value = values[node]
            if value in builder.stacks or value in problem.stored or OPS[value.op].kind in (Kind.SOURCE, Kind.REINDEX):
                value = builder.private_copy(value)
            owners[node] = value
            problem.stored[value] = aliases[node].strides
    # A counter comes last, since it can be written in place only after the other updates have read it.
    for argument, new_value in sorted(graph.updates, key=lambda update: known_equal(update[0].numel, 1)):
        if argument.numel and problem.owner(values[new_value]) is not values[argument]:
            # The new value takes the argument's strides where it can, since only then may it be written in place.
            copy, strides = builder.private_copy(values[new_value]), aliases[argument].strides
            problem.updates[copy] = values[argument]
            problem.stored[copy] = dense_strides(copy.shape) if may_overlap_itself(copy.shape, strides) else strides
    problem.outputs = [view_of_owner(output) for output in graph.outputs]
    for result, (op, operands) in builder.calls.items():
        problem.stored |= {operand: dense_strides(operand.shape) for operand in operands}
        problem.library[result] = Library(op, tuple(Alias(x, x.shape, problem.stored[x]) for x in operands))
    problem.nodes = ancestors([*problem.arguments, *problem.library, *problem.stored])
    problem.materialized, problem.stacks = builder.materialized, builder.stacks
    problem.chunk_sums, problem.could_sum_in_chunks = builder.chunk_sums, builder.could_sum_in_chunks
    problem.strides = _storage_strides(problem)
    for node in problem.nodes:
        if node.op == "scatter" and node not in problem.written_to:
            base = node.args[0]
            problem.written_to[base] = node
            problem.stored[node] = problem.stored[base] = problem.strides[base] = problem.strides[node]
    problem.shared_products = shared_products(problem.nodes, problem.stored)
    if settings.approx_math:
        problem.approximable = approximable(problem.nodes, problem.stored)
    return problem


def _aliases(nodes: Sequence[Node], fixed: dict[Node, Shape]) -> dict[Node, Alias]:
    """Each node as eager would lay it out: as a view of an earlier one, or as its own base. `fixed` gives strides."""
    aliases: dict[Node, Alias] = {}
    strides: dict[Node, Shape] = {}
    for node in nodes:
        if OPS[node.op].kind is Kind.REINDEX and (view := view_strides(node, strides[node.args[0]])):
            source, (strides[node], offset) = aliases[node.args[0]], view
            aliases[node] = Alias(source.base, node.shape, strides[node], source.offset + offset if node.numel else 0)
        else:
            strides[node] = fixed[node] if node in fixed else fresh_strides(node, strides)
            aliases[node] = Alias(node, node.shape, strides[node])
    return aliases


def _storage_strides(problem: Problem) -> dict[Node, Shape]:
    """A view that has to be stored gets dense strides, in the order of its strides as a view."""
    fixed = {node: layout.strides for node, layout in problem.arguments.items() if layout} | problem.stored
    return {
        node: alias.strides
        if alias.base is node
        else dense_strides(node.shape, axis_order(node.shape, [alias.strides]))
        for node, alias in _aliases(problem.nodes, fixed).items()
    }
