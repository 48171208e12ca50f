"""Writes some ops in terms of others, where the best form depends on the sizes, the strides, the card or the options.

A graph says what to compute, so a repro has one `scatter`. Whether that takes atomics, a sort or a few selects is
decided here, while the graph becomes a problem.
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir import OPS, Kind, Node
from .builder import ExpandingBuilder
from .linear import as_reductions
from .scans import in_chunks
from .scatters import scatter
from .selection import by_rank
from .small_reductions import unrolled
from .two_steps import in_chunks_beside_a_norm, over_short_runs

# Each takes the builder, a node of the given graph and its operands' values. It returns None if it does not apply.
_EXPANSIONS: dict[Kind, tuple[Callable[..., Node | None], ...]] = {
    Kind.LIBRARY: (as_reductions,),
    Kind.REDUCTION: (in_chunks_beside_a_norm, unrolled, over_short_runs),
    Kind.SCAN: (in_chunks,),
    Kind.SCATTER: (scatter,),
    Kind.SELECTION: (by_rank,),
}


def expanded(g: ExpandingBuilder, node: Node, operands: list[Node]) -> Node:
    for expansion in _EXPANSIONS.get(OPS[node.op].kind, ()) if node.numel else ():
        if value := expansion(g, node, *operands):
            return value
    return g.apply(node.op, *operands, **node.attrs)
