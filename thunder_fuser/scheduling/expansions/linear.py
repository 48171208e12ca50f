"""A linear layer on a few rows as reductions, which load each weight once and let the work around them join.

    before:  y = linear(x, w), where x is [2, K] and w is [N, K]
    after:   y = stack(sum(w * broadcast(x[0]), axes=[1]), sum(w * broadcast(x[1]), axes=[1]))

Such a layer takes as long as reading its weight does. With more rows the arithmetic counts, and cuBLAS wins.
"""

from __future__ import annotations

from collections.abc import Set

import torch

from ...indexing.sizes import is_static, known_equal, typical
from ...ir import OPS, Kind, Node
from ...ir.graph import ancestors
from .builder import ExpandingBuilder

_NEARBY = 16  # So many of a layer's readers are searched for a rotation.
_REARRANGING = ("reshape", "broadcast")
_STATISTICS = ("sum", "mean", "var", "amax")


def becomes_reductions(node: Node, most_rows: int) -> bool:
    if node.op not in ("linear", "matmul") or len(node.args[1].shape) != 2:
        return False
    x, weight = node.args[:2]
    has_plain_bias = all(known_equal(bias.shape, node.shape[-1:]) for bias in node.args[2:])
    return (
        is_static(*x.shape, *weight.shape)
        and has_plain_bias
        and 0 < x.numel <= most_rows * x.shape[-1]
        and weight.numel > 0
    )


def as_reductions(g: ExpandingBuilder, node: Node, x: Node, weight: Node, *bias: Node) -> Node:
    """`node` has passed `becomes_reductions`. Every other library op stays a call, and is never expanded."""
    wide = torch.promote_types(node.dtype, torch.float32)
    weight = g.cast(weight if node.op == "linear" else g.permute(weight, order=(1, 0)), dtype=wide)
    outputs, inner = weight.shape
    rows = x.numel // inner

    # A thread takes both outputs of a pair, if they are rotated together, or if they can share several rows of `x`.
    distance = _pair_distance(g, node) or (1 if rows > 1 and outputs % 2 == 0 else None)
    parts = [weight]
    if distance:
        pairs = g.reshape(weight, shape=(outputs // (2 * distance), 2, distance, inner))
        parts = [g.reshape(g.narrow(pairs, 1, at, at + 1), shape=(outputs // 2, inner)) for at in (0, 1)]

    results = []
    layers = [user for user in g.users[node.args[0]] if user.op == node.op]
    # A norm's own launch is worth saving where the layers are small, and each repetition serves two rows of weights.
    is_small = sum(typical(layer.args[1].numel) for layer in layers) <= g.target.tuning.expansions.max_normed_weights
    for operand in _operands(g, x, parts[0].shape, repeats_norm=is_small and len(layers) * len(parts) > 1):
        sums = [g.sum(g.mul(part, g.cast(operand, dtype=wide)), axes=[1]) for part in parts]
        if distance:
            sums = [g.stack([g.reshape(each, shape=(outputs // (2 * distance), distance)) for each in sums], 1)]
        results.append(g.reshape(sums[0], shape=(outputs,)))
    result = g.reshape(g.stack(results, 0), shape=node.shape)
    for each in bias:
        result = g.add(result, g.along(g.cast(each, dtype=wide), node.shape, len(node.shape) - 1))
    return g.cast(result, dtype=node.dtype)


def _pair_distance(g: ExpandingBuilder, node: Node) -> int | None:
    """How far apart two outputs lie that a reader takes together, as RoPE does by halves or by even and odd."""
    reached = [node]
    for value in reached:
        for user in g.users[value] if len(reached) < _NEARBY else ():
            size = value.shape[-1] if value.shape else 1
            if user.op == "slice" and is_static(size) and size == 2 * user.shape[-1] and node.shape[-1] % size == 0:
                return 1 if user.attrs["step"][-1] == 2 else size // 2
            if OPS[user.op].kind in (Kind.ELEMENTWISE, Kind.REINDEX) and known_equal(user.numel, value.numel):
                reached.append(user)
    return None


def _operands(g: ExpandingBuilder, x: Node, shape: tuple[int, ...], *, repeats_norm: bool) -> list[Node]:
    """Each row of `x`, repeated for every row of the weight."""
    inner = shape[1]
    if x.numel == inner:
        repeated = _computed_in_every_row(g, x, shape, set())
        if not repeated and repeats_norm:
            repeated = _computed_in_every_row(g, x, shape, _normalized_row(x, inner))
        if repeated:
            return [repeated]
    stored = x
    while OPS[stored.op].kind is Kind.REINDEX:
        stored = stored.args[0]
    if stored.args:
        g.materialize(stored)
    rows = g.reshape(x, shape=(x.numel // inner, inner))
    return [g.broadcast(g.narrow(rows, 0, at, at + 1), shape=shape, axes=[0, 1]) for at in range(rows.shape[0])]


def _computed_in_every_row(g: ExpandingBuilder, x: Node, shape: tuple[int, ...], stored: Set[Node]) -> Node | None:
    """`x` with the norm that makes it repeated for each row of the weight, where it hides behind the weight's loads.

    None if `x` takes more than light pointwise work and reductions of its own single row, from inputs and `stored`.
    """
    inner, budget = shape[1], g.target.tuning.expansions.max_repeated_instructions
    nodes = _work_on_one_row(x, inner, stored)
    sources = {arg for node in nodes for arg in node.args}.difference(nodes) if nodes else {x}
    budget -= sum(OPS[node.op].cost for node in nodes if node.numel == inner)
    if budget < 0 or not all(node in stored or (not node.args and _is_row_or_scalar(node, inner)) for node in sources):
        return None
    repeated: dict[Node, Node] = {}
    for node in ancestors([x]):
        own = shape if node.numel == inner else shape[:1]
        if node in sources:
            flat = g.reshape(g.materialize(node) if node.args else node, shape=own[1:])
            repeated[node] = g.broadcast(flat, shape=own, axes=[1] if flat.shape else []) if node.shape else node
        elif node in nodes:
            operands = [repeated[arg] for arg in node.args]
            if node.op in _REARRANGING:
                repeated[node] = g.broadcast(operands[0], shape=own, axes=list(range(len(operands[0].shape))))
            else:
                axes = {"axes": [1]} if node.op in _STATISTICS else {}
                repeated[node] = g.apply(node.op, *operands, **{**node.attrs, **axes})
    return g.broadcast(repeated[x], shape=shape, axes=list(range(len(repeated[x].shape))))


def _is_row_or_scalar(node: Node, inner: int) -> bool:
    return is_static(node.numel) and node.numel in (1, inner)


def _work_on_one_row(x: Node, inner: int, stored: Set[Node]) -> set[Node]:
    """The pointwise work and the statistics that lead to `x`, back to `stored` or to any other kind of op."""
    found, waiting = set[Node](), [x]
    while waiting:
        node = waiting.pop()
        is_light = OPS[node.op].kind is Kind.ELEMENTWISE or node.op in _REARRANGING
        is_statistic = node.op in _STATISTICS and known_equal(node.numel, 1)
        is_known = node in found or node in stored
        if node.args and (is_light or is_statistic) and _is_row_or_scalar(node, inner) and not is_known:
            found.add(node)
            waiting += node.args
    return found


def _normalized_row(x: Node, inner: int) -> set[Node]:
    """What the norm that makes `x` reads, such as a model's residual stream. It is empty if there is no such norm."""
    nodes, after_statistic, rows = _work_on_one_row(x, inner, set()), set[Node](), set[Node]()
    for node in filter(nodes.__contains__, ancestors([x])):
        if node.op in _STATISTICS or not after_statistic.isdisjoint(node.args):
            after_statistic.add(node)
            if node.op not in _STATISTICS:
                rows.update(_narrowest(arg) for arg in node.args if arg not in after_statistic and arg.numel == inner)
    return {row for row in rows if row.args}


def _narrowest(node: Node) -> Node:
    while node.op in (*_REARRANGING, "cast") and node.args[0].numel == node.numel:
        if node.args[0].dtype.itemsize > node.dtype.itemsize:
            break
        node = node.args[0]
    return node
