"""Reductions that are better done in two steps, because of where their axes lie in memory.

Short runs, as in the statistics of a channels-last group norm. The first step has vectors across all the channels:

    before:  total = sum(x, axes=[channels of a group, positions])
    after:   total = sum(sum(x, axes=[positions]), axes=[channels of a group])

Chunks, for a sum along the innermost axis beside a norm along other axes. The first step joins the norm's kernel:

    before:  dweight = sum(dy * x, axes=[batch, positions])
    after:   dweight = sum(sum(reshape(dy * x, [batch, channels, positions / 32, 32]), axes=[3]), axes=[0, 2])
"""

from __future__ import annotations

import bisect
import itertools
import math

from ...indexing.sizes import common_divisor, is_static, known_equal, typical
from ...ir import Node
from ...ir.graph import WIDE_FLOATS, ancestors
from ..target import CACHE_LINE_BYTES
from .builder import ExpandingBuilder

_NEARBY = 8  # A norm is looked for among this many reductions on either side, which keeps planning linear.
_OF_RESULTS = ("sum", "amax", "amin", "mean")  # These give the same when they are applied to their own results.


def _innermost_run(g: ExpandingBuilder, node: Node) -> list[int]:
    """The reduced axes that lie inside all the kept ones in memory, the innermost first."""
    (x,), strides = node.args, g.strides[node.args[0]]
    order = sorted(
        (a for a, size in enumerate(x.shape) if typical(size) > 1), key=lambda a: typical(strides[a]) or math.inf
    )
    return list(itertools.takewhile(node.attrs["axes"].__contains__, order))


def _is_large(g: ExpandingBuilder, x: Node) -> bool:
    """Whether reading it takes longer than a few launches."""
    return typical(x.numel) >= g.target.tuning.expansions.two_step_elements_per_sm * g.target.sms


def over_short_runs(g: ExpandingBuilder, node: Node, x: Node) -> Node | None:
    if node.op not in (*_OF_RESULTS, "var") or x.dtype not in WIDE_FLOATS or not _is_large(g, x):
        return None
    run = _innermost_run(g, node)
    outer = [axis for axis in node.attrs["axes"] if axis not in run]
    run_length, outer_length = (math.prod(x.shape[axis] for axis in axes) for axes in (run, outer))
    narrowest = min(leaf.dtype.itemsize for leaf in ancestors([x]) if known_equal(leaf.numel, x.numel))
    is_short = run and typical(run_length) * narrowest < CACHE_LINE_BYTES
    if not is_short or typical(outer_length) < g.target.tuning.expansions.min_first_step:
        return None
    left = [axis for axis in range(len(x.shape)) if axis not in outer]
    inner = sorted(map(left.index, run))
    if node.op in _OF_RESULTS:
        return g.apply(node.op, g.apply(node.op, x, axes=outer), axes=inner)
    count, correction = run_length * outer_length, node.attrs["correction"]
    if correction and (not is_static(count) or correction >= count):
        return None
    within = g.mean(g.var(x, axes=outer, correction=0), axes=inner)
    variance = g.add(within, g.var(g.mean(x, axes=outer), axes=inner, correction=0))
    return g.mul(variance, count / (count - correction)) if correction else variance


def in_chunks_beside_a_norm(g: ExpandingBuilder, node: Node, x: Node) -> Node | None:
    """Only the segmenter can tell whether this pays. So the builder notes that it could, and does it when asked to."""
    if node.op != "sum" or x.dtype not in WIDE_FLOATS:
        return None
    if g.is_broadcast_again(node):
        return _in_one_step(g, node, x)
    run = _innermost_run(g, node) if _is_large(g, x) else []
    norm_axes = _axes_of_a_norm(g, node) if run else None
    if norm_axes is None:
        return None
    tuning, length = g.target.tuning.expansions, math.prod(x.shape[axis] for axis in run)
    chunk = common_divisor(tuning.row_chunk if run[0] in norm_axes else tuning.column_chunk, length)
    if chunk < tuning.min_chunk:
        return None
    g.could_sum_in_chunks = True
    if not g.sums_in_chunks:
        return None
    others = [axis for axis in range(len(x.shape)) if axis not in run]
    chunks = g.reshape(
        g.permute(x, order=[*others, *reversed(run)]), shape=(*(x.shape[a] for a in others), length // chunk, chunk)
    )
    partial = g.sum(chunks, axes=[len(others) + 1])
    g.chunk_sums.add(partial)
    total = g.sum(partial, axes=[*(at for at, axis in enumerate(others) if axis in node.attrs["axes"]), len(others)])
    g.summed_from[total] = x, node.attrs["axes"]
    return total


def _axes_of_a_norm(g: ExpandingBuilder, node: Node) -> set[int] | None:
    """Those of a reduction that is needed along its rows, and either has the same operand shape or continues `node`."""
    axes = set(node.attrs["axes"])
    at = bisect.bisect(g.reductions, node.id, key=lambda reduction: reduction.id)
    for other in filter(g.is_broadcast_again, g.reductions[max(at - _NEARBY, 0) : at + _NEARBY]):
        (operand,) = other.args
        if other.op == "sum" and (operand is node or (operand.op == "mul" and node in operand.args)):
            return axes
        if known_equal(operand.shape, node.args[0].shape) and not axes <= set(other.attrs["axes"]):
            return set(other.attrs["axes"])
    return None


def _in_one_step(g: ExpandingBuilder, node: Node, x: Node) -> Node | None:
    """A weighted sum of sums in chunks is needed at once, so it is taken of the elements themselves."""
    for first, *weights in itertools.permutations(x.args if x.op == "mul" else [x]):
        if first in g.summed_from and first.shape:
            elements, axes = g.summed_from[first]
            kept = [axis for axis in range(len(elements.shape)) if axis not in axes]
            for weight in weights:
                elements = g.mul(
                    elements, g.broadcast(weight, shape=elements.shape, axes=kept) if weight.shape else weight
                )
            return g.sum(elements, axes=sorted([*axes, *(kept[at] for at in node.attrs["axes"])]))
    return None
