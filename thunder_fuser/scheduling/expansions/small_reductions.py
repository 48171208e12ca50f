"""Unrolls a reduction of a few elements, so that it is pointwise work and its vectors run across the results.

before:  y = sum(x, axes=[1]), where x is [n, 4]
after:   y = (x[:, 0] + x[:, 1]) + (x[:, 2] + x[:, 3])
"""

from __future__ import annotations

import math

from ...indexing.sizes import is_static, typical
from ...ir import OPS, Node
from ...ir.graph import NARROW_FLOATS
from .builder import ExpandingBuilder

_JOINS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def unrolled(g: ExpandingBuilder, node: Node, x: Node) -> Node | None:
    tuning, axes = g.target.tuning.expansions, node.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    if node.op not in _JOINS or not is_static(count) or not 1 < count <= tuning.max_unrolled:
        return None
    if x.dtype in NARROW_FLOATS and not OPS[node.op].exact:  # Each step would round.
        return None
    has_many_results = typical(node.numel) >= tuning.many_results_share * g.target.sms * g.target.threads_per_sm
    # In a softmax, each element of a row would compute the reduction again.
    if x not in g.stacks and (not has_many_results or g.is_broadcast_again(node)):
        return None
    parts = [x]
    for axis in axes:
        parts = [g.narrow(part, axis, at, at + 1) for part in parts for at in range(x.shape[axis])]
    while len(parts) > 1:
        pairs = (parts[at : at + 2] for at in range(0, len(parts), 2))
        parts = [g.apply(_JOINS[node.op], *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    total = g.reshape(parts[0], shape=node.shape)
    return g.add(total, 0) if node.op == "sum" and node.dtype.is_floating_point else total  # A sum is never -0.0.
