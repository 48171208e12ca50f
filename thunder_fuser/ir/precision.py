"""Where a kernel may compute less exactly than the graph says, and where it must not compute more exactly."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .graph import NARROW_FLOATS, Node, users_of
from .ops import OPS, Kind


def _from_narrow_floats(nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if node.dtype in NARROW_FLOATS or not found.isdisjoint(node.args):
            found.add(node)
    return found


def approximable(nodes: Sequence[Node], stored: Collection[Node]) -> set[Node]:
    """Values that reach memory only rounded to 16 bits, and through no op that could turn a tiny error into a step.

    Sums of exponentials of 16-bit data count too, though they are stored in float32, as a loss or for the backward.
    """
    users, found = users_of(nodes), set()
    for node in reversed(nodes):
        if node.dtype in NARROW_FLOATS or (
            node.dtype == torch.float32
            and node not in stored
            and all(user in found and OPS[user.op].smooth for user in users[node])
        ):
            found.add(node)
    return found | {node for node in _from_narrow_floats(nodes) if node.op == "sum_exp"}


def shared_products(nodes: Sequence[Node], stored: Collection[Node]) -> set[Node]:
    """Products that must not be contracted into a fused multiply-add, since their users would see different values.

    With y = x * scale, a contracted y - max(y) is not zero at the maximum, and its exp() can overflow. That holds too
    in a backward that computes y again and reads its maximum, so no product is contracted with such a difference.
    """
    all_users, shared = users_of(nodes), set()
    shifted_exponents: set[Node] = set()
    for node in reversed(nodes):
        users = all_users[node]
        if node.op == "sub" and any(user.op in ("exp", "sum_exp") or user in shifted_exponents for user in users):
            shifted_exponents.add(node)
        passes_on = [u for u in users if OPS[u.op].exact or OPS[u.op].kind not in (Kind.ELEMENTWISE, Kind.REDUCTION)]
        if (
            len(users) + (node in stored) > 1
            or any(u in shared for u in passes_on)
            or any(user.op in ("sum_exp", "var") or user in shifted_exponents for user in users)
        ):
            shared.add(node)
    return {node for node in shared if node.op == "mul" and node.dtype.is_floating_point}
