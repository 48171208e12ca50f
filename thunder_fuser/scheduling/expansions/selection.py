"""Top-k as a stack of reductions, all of which share one state: a sorted list in each thread's registers."""

from __future__ import annotations

from ...ir import Node
from .builder import ExpandingBuilder


def by_rank(g: ExpandingBuilder, node: Node, x: Node) -> Node:
    op, axis, k = "ranked" if node.op == "topk" else "argranked", node.attrs["axis"], node.attrs["k"]
    ranks = [g.apply(op, x, axes=[axis], k=k, rank=rank, largest=node.attrs["largest"]) for rank in range(k)]
    return g.stack(ranks, axis)
