"""Cuts a scan into chunks if its rows are too few to fill the card. That reads the operand twice, in a fixed order.

before:  y = cumsum(x), where x is [4194304]
after:   chunks = reshape(x, [1024, 4096])
         before = shifted(cumsum(sum(chunks, axes=[1])))
         y = cumsum(chunks, with `before` added to the first element of each, axis=1)
"""

from __future__ import annotations

import math

import torch

from ...indexing.integers import ceil_div
from ...indexing.sizes import is_static, typical
from ...ir import Node
from ...ir.graph import Number, identity_of
from ..arguments import VECTOR_BYTES
from .builder import ExpandingBuilder

# For each scan, the reduction that gives a chunk's total, and the op that joins two values.
_FORMS = {
    "cumsum": ("sum", "add"),
    "cumprod": ("prod", "mul"),
    "cummax": ("amax", "maximum"),
    "cummin": ("amin", "minimum"),
}


def in_chunks(g: ExpandingBuilder, node: Node, x: Node) -> Node:
    axis, strides = node.attrs["axis"], g.strides[node.args[0]]
    inner = (
        at for at, size in enumerate(x.shape) if typical(size) > 1 and 0 < typical(strides[at]) < typical(strides[axis])
    )
    return _scan(g, node.op, x, axis, is_innermost=next(inner, None) is None)


def _scan(g: ExpandingBuilder, op: str, x: Node, axis: int, *, is_innermost: bool) -> Node:
    target, tuning, length = g.target, g.target.tuning.scan, x.shape[axis]
    rows = typical(x.numel) // typical(length)
    # A cluster can share a row that is innermost. Otherwise a block takes several rows side by side.
    blocks = rows if is_innermost else ceil_div(rows * x.dtype.itemsize, tuning.min_width_bytes)
    most = min(tuning.max_block_elements, target.registers_per_sm // 4)
    per_block = typical(x.numel) // blocks // (target.max_cluster if is_innermost else 1)
    wanted = min(tuning.row_chunk if is_innermost else tuning.column_chunk, most // 4)
    if 2 * blocks > target.sms or per_block <= most or typical(length) < 4 * wanted:
        return g.apply(op, x, axis=axis)

    size, identity = _chunk_size(length, wanted), _identity(op, x.dtype)
    count = ceil_div(length, size)
    chunks = g.reshape(
        _padded(g, x, axis, 0, count * size - length, identity),
        shape=(*x.shape[:axis], count, size, *x.shape[axis + 1 :]),
    )
    kept = [at for at in range(len(chunks.shape)) if at != axis + 1]

    def before_each(totals: Node) -> Node:
        before = _scan(g, op, _padded(g, totals, axis, 1, -1, identity), axis, is_innermost=is_innermost)
        return g.broadcast(before, shape=chunks.shape, axes=kept)

    if op in _FORMS:
        reduction, join = _FORMS[op]
        before = before_each(g.apply(reduction, chunks, axes=[axis + 1]))
        is_first = g.eq(g.along(g.count(size, torch.int32), chunks.shape, axis + 1), 0)
        joined = g.apply(op, g.where(is_first, g.apply(join, before, chunks), chunks), axis=axis + 1)
    else:  # No reduction gives these totals, so they are the ends of the chunks' own scans.
        within = g.apply(op, chunks, axis=axis + 1)
        totals = g.reshape(g.narrow(within, axis + 1, size - 1, size), shape=[chunks.shape[at] for at in kept])
        joined = _logaddexp(g, before_each(totals), within)
    return g.narrow(g.reshape(joined, shape=(*x.shape[:axis], count * size, *x.shape[axis + 1 :])), axis, 0, length)


def _chunk_size(length: int, wanted: int) -> int:
    """One that divides the length, if any is near. With padding, the work after the scan needs a kernel of its own."""
    near = sorted(range(wanted // 4, wanted * 4, VECTOR_BYTES // 2), key=lambda size: abs(math.log(size / wanted)))
    return next((size for size in near if length % size == 0), wanted) if is_static(length) else wanted


def _padded(g: ExpandingBuilder, x: Node, axis: int, before: int, after: int, value: Number) -> Node:
    if is_static(after) and not (before or after):
        return x
    return g.pad(x, value, widths=[(before, after, 0) if at == axis else (0, 0, 0) for at in range(len(x.shape))])


def _identity(op: str, dtype: torch.dtype) -> Number:
    """That of `logcumsumexp` is minus infinity, as for a maximum."""
    return identity_of(_FORMS[op][1] if op in _FORMS else "maximum", dtype)


def _logaddexp(g: ExpandingBuilder, a: Node, b: Node) -> Node:
    distance = g.where(g.eq(a, b), 0.0, g.abs(g.sub(a, b)))  # Equal infinities have no difference.
    return g.add(g.maximum(a, b), g.log1p(g.exp(g.neg(distance))))
