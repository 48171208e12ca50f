"""Prints a graph as the builder calls that make it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from .builder import number_dtype
from .graph import Graph, Node, by_symbol

_POSITIONAL = ("input", "scalar", "constant")


def literal(value: Any) -> str:
    """Python source for an attribute or a number; it needs no name but `torch`."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def node_names(graph: Graph) -> dict[Node, str]:
    """Names that depend on the graph's structure alone, so that a rebuilt graph prints the same."""
    names = {node: f"in{position}" for position, node in enumerate(graph.inputs)}
    computed = (node for node in graph.nodes if node not in names and node.op != "constant")
    return names | {node: f"t{position}" for position, node in enumerate(computed)}


def format_nodes(nodes: Iterable[Node], names: Mapping[Node, str]) -> list[str]:
    """One assignment for each node; constants stand where they are used."""
    return [f"{names[node]} = {_call(node, names)}" for node in nodes if node.op != "constant"]


def format_graph(graph: Graph) -> str:
    """Statements that leave the graph in `graph`, given `torch` and `GraphBuilder`."""
    lines = ["g = GraphBuilder()", *(f"{name} = g.size({size})" for name, size in by_symbol(graph.sizes).items())]
    graph = graph.template or graph
    names, inputs = node_names(graph), set(graph.inputs)
    lines += format_nodes([*graph.inputs, *(node for node in graph.nodes if node not in inputs)], names)
    lines += [f"g.update({names[target]}, {_name(value, names)})" for target, value in graph.updates]
    lines.append(f"graph = g.build({', '.join(_name(output, names) for output in graph.outputs)})")
    return "\n".join(lines)


def _name(node: Node, names: Mapping[Node, str]) -> str:
    return _call(node, names) if node.op == "constant" else names[node]


def _call(node: Node, names: Mapping[Node, str]) -> str:
    if node.op in _POSITIONAL:
        return f"g.{node.op}({', '.join(map(literal, node.attrs.values()))})"
    implied = number_dtype(node.op, tuple(0 if arg.op == "constant" else arg for arg in node.args))
    operands = [
        literal(arg.attrs["value"]) if arg.op == "constant" and arg.dtype == implied else _name(arg, names)
        for arg in node.args
    ]
    attrs = [f"{name}={literal(value)}" for name, value in node.attrs.items()]
    return f"g.{node.op}({', '.join(operands + attrs)})"
