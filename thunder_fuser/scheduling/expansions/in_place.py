"""Finds the scatters that may write straight into the argument that they update, as into a KV cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ...indexing.strides import may_overlap_itself
from ...ir import OPS, Graph, Kind, Node
from ..arguments import ArgumentLayout

_COPIES = ("clone", "contiguous", "clone_like")


def scatters_in_place(
    graph: Graph, layouts: Mapping[Node, ArgumentLayout | None], needs_memory: Collection[Node]
) -> dict[Node, Node]:
    """Each such scatter with its argument. `needs_memory` has what is returned, and what a library reads."""
    found = {}
    for argument, new_value in graph.updates:
        scatter, layout = _before_copies(new_value), layouts[argument]
        if scatter.op != "scatter" or _before_copies(scatter.args[0]) is not argument:
            continue
        has_own_memory = layout and not layout.aliased and not may_overlap_itself(argument.shape, layout.strides)
        if has_own_memory and not _is_read_elsewhere(graph, argument, scatter, needs_memory):
            found[scatter] = argument
    return found


def _before_copies(node: Node) -> Node:
    while node.op in _COPIES:
        node = node.args[0]
    return node


def _is_read_elsewhere(graph: Graph, argument: Node, scatter: Node, needs_memory: Collection[Node]) -> bool:
    """Whether anything but the base of `scatter` needs the old values. A view that is returned shows the new ones."""
    old = {argument}
    for node in graph.nodes:
        if node.op == "clone" or OPS[node.op].kind is Kind.REINDEX:
            if node.args[0] in old:
                old.add(node)
        elif not old.isdisjoint(node.args[1:] if node is scatter else node.args):
            return True
    old_values = (value for _, value in graph.updates if value in old)
    return any(old_values) or any(node in needs_memory for node in old - {argument})
