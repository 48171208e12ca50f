"""Unrolls a reduction of a few elements, so that it is pointwise work and its vectors run across the results.

before:  y = sum(x, axes=[1]), where x is [n, 4]
after:   y = x[:, 0] + x[:, 1] + x[:, 2] + x[:, 3]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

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
    if x.op == "mul" and all(factor.shape for factor in x.args) and len(g.users[node.args[0]]) == 1:
        # Each product then has one user, so adding them one by one takes fused multiply-adds.
        parts = [g.mul(*pair) for pair in zip(*(_elements(g, factor, axes) for factor in x.args), strict=True)]
    else:
        parts = _elements(g, x, axes)
    total = g.reshape(functools.reduce(lambda a, b: g.apply(_JOINS[node.op], a, b), parts), shape=node.shape)
    return g.add(total, 0) if node.op == "sum" and node.dtype.is_floating_point else total  # A sum is never -0.0.


def _elements(g: ExpandingBuilder, x: Node, axes: Sequence[int]) -> list[Node]:
    parts = [x]
    for axis in axes:
        parts = [g.narrow(part, axis, at, at + 1) for part in parts for at in range(x.shape[axis])]
    return parts
