"""Lets the traces of one function share plans, by comparing each region with its twins in earlier traces."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from ... import debug_options
from ...ir import Graph
from ...ir.generalization import generalized, structure
from ...ir.graph import Number
from ...ir.printer import format_graph

_MOST_TWINS = 8
_MOST_REGIONS = 4096
# By compile data, and then by a region's number and structure: its first graph, and each that was more general.
_twins: WeakKeyDictionary[Any, OrderedDict[Hashable, list[Graph]]] = WeakKeyDictionary()


def with_changing_sizes(graph: Graph, number: int, compile_data: Any) -> tuple[Graph, list[Number]]:
    """The graph of a trace's `number`th region, and the numbers to pass after its arguments."""
    if compile_data is None or "size_ranges" in debug_options.current().disable:
        return graph, []
    regions = _twins.setdefault(compile_data, OrderedDict())
    twins = regions.setdefault((number, structure(graph)), [graph])
    if len(regions) > _MOST_REGIONS:
        regions.popitem(last=False)
    general, numbers = generalized(graph, twins)
    if general is not graph and len(twins) < _MOST_TWINS:
        before, _ = generalized(twins[-1], twins)
        if format_graph(before.template or before) != format_graph(general.template or general):
            twins.append(graph)
    return general, numbers
