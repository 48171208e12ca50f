"""A builder that simplifies as it goes. It keeps values, but not aliasing, strides or the order of a sum.

    before:  a = cast(cast(x, float32), bfloat16);  y = pow(z, 2);  s = sum(exp(z - broadcast(amax(z))))
    after:   a = x, if x is bfloat16;               y = z * z;      s = sum_exp(z)

Equal nodes are made only once, and chains of shape ops are composed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ..indexing.sizes import known_equal
from .builder import GraphBuilder
from .graph import WIDE_FLOATS, Node, Number
from .numbering import ValueNumbering
from .ops import OPS, Kind

MAX_CAT_PIECES = 16  # A kernel tests every piece for every element, so longer cats become trees.


class SimplifyingBuilder(GraphBuilder):
    """In its graphs, only a library call makes something of an empty node, and a reduction has two elements or more."""

    def __init__(self) -> None:
        super().__init__()
        self._numbering: ValueNumbering[Node] = ValueNumbering()
        # For each node, the newest of the reductions that it is computed from.
        self._latest_reduction: dict[Node, Node] = {}

    def apply(self, op: str, *operands: Node | Number, **attrs: Any) -> Node:
        node = super().apply(op, *operands, **attrs)
        if op in ("input", "scalar"):
            return node
        known, key = self._numbering.values, self._numbering.key(op, node.args, node.attrs)
        if key not in known:
            known[key] = self._rewrite(node) or self._track_reductions(node)
        return known[key]

    def _track_reductions(self, node: Node) -> Node:
        earlier = [self._latest_reduction[arg] for arg in node.args if arg in self._latest_reduction]
        if OPS[node.op].kind is Kind.REDUCTION:
            self._latest_reduction[node] = node
        elif earlier:
            self._latest_reduction[node] = max(earlier, key=lambda reduction: reduction.id)
        return node

    def private_copy(self, node: Node) -> Node:
        """A node with the same value that nothing else will be merged with."""
        return super().apply("clone", node)

    def _filled(self, like: Node, value: Number) -> Node:
        return self.full(self.constant(value, like.dtype), shape=like.shape)

    def _rewrite(self, node: Node) -> Node | None:
        if node.op == "full":
            return self.broadcast(node.args[0], shape=node.shape, axes=())
        if node.numel == 0:
            return None if node.op == "broadcast" and not node.args[0].shape else self._filled(node, 0)
        if node.op in ("clone", "contiguous", "clone_like"):
            return node.args[0]
        if OPS[node.op].kind is Kind.REDUCTION:
            return self._reduction(node)
        if OPS[node.op].kind is Kind.SCAN and node.shape[node.attrs["axis"]] == 1:
            return node.args[0]
        if OPS[node.op].kind is Kind.SEGMENTED and not node.args[0].numel:
            return self._filled(node, int(node.op == "segment_prod"))
        rule = _REWRITES.get(node.op)
        return rule(self, node, *node.args) if rule else None

    def _cast(self, node: Node, x: Node) -> Node | None:
        if x.dtype == node.dtype:
            return x
        if (narrow := self._numbering.before_widening(x)) is not x:
            return self.cast(narrow, dtype=node.dtype)
        self._numbering.note_cast(x, node)
        return None

    def _pow(self, node: Node, x: Node, exponent: Node) -> Node | None:
        """Eager replaces pow() for these same exponents, so the results round alike."""
        is_tensor = exponent.op == "broadcast"
        exponent = exponent.args[0] if is_tensor else exponent
        if exponent.op != "constant" or len(x.shape) != len(node.shape) or x.dtype not in WIDE_FLOATS:
            return None
        if is_tensor and abs(exponent.attrs["value"]) == 0.5:  # Eager keeps pow(), which differs at -inf and -0.
            return None
        forms = {
            1: lambda: x,
            2: lambda: self.mul(x, x),
            3: lambda: self.mul(self.mul(x, x), x),
            0.5: lambda: self.sqrt(x),
            -0.5: lambda: self.rsqrt(x),
            -1: lambda: self.reciprocal(x),
            -2: lambda: self.reciprocal(self.mul(x, x)),
        }
        return forms.get(exponent.attrs["value"], lambda: None)()

    def _broadcast(self, node: Node, x: Node) -> Node | None:
        if known_equal(x.shape, node.shape):
            return x
        if x.op == "broadcast":
            axes = [node.attrs["axes"][axis] for axis in x.attrs["axes"]]
            return self.broadcast(x.args[0], shape=node.shape, axes=axes)
        return None

    def _reshape(self, node: Node, x: Node) -> Node | None:
        if x.op == "reshape" or (x.op == "broadcast" and known_equal(x.numel, x.args[0].numel)):
            return self.reshape(x.args[0], shape=node.shape)
        # A reshape that only adds axes of size 1 is a broadcast, and so composes with the one that follows it.
        axes: list[int] = []
        for axis, size in enumerate(node.shape):
            if len(axes) < len(x.shape) and known_equal(size, x.shape[len(axes)]):
                axes.append(axis)
        return self.broadcast(x, shape=node.shape, axes=axes) if len(axes) == len(x.shape) else None

    def _permute(self, node: Node, x: Node) -> Node | None:
        order = node.attrs["order"]
        if x.op == "permute":
            return self.permute(x.args[0], order=[x.attrs["order"][axis] for axis in order])
        return x if list(order) == sorted(order) else None

    def _slice(self, node: Node, x: Node) -> Node | None:
        if known_equal(x.shape, node.shape):
            return x
        if x.op == "cat":  # The slice may be one of its pieces.
            axis, start = x.attrs["axis"], 0
            for piece in x.args if node.attrs["step"][axis] == 1 else ():
                if known_equal((node.attrs["start"][axis], node.shape), (start, piece.shape)):
                    return piece
                start += piece.shape[axis]
        return None

    def _cat(self, node: Node, *all_pieces: Node) -> Node | None:
        pieces = [piece for piece in all_pieces if piece.numel]
        if len(pieces) == 1:
            return pieces[0]
        if len(pieces) > MAX_CAT_PIECES:
            starts = range(0, len(pieces), MAX_CAT_PIECES)
            pieces = [self.cat(*pieces[start : start + MAX_CAT_PIECES], **node.attrs) for start in starts]
        return self.cat(*pieces, **node.attrs) if len(pieces) != len(all_pieces) else None

    def _pad(self, node: Node, x: Node, value: Node) -> Node | None:
        return None if x.numel else self.full(value, shape=node.shape)

    def _reduction(self, node: Node) -> Node | None:
        (x,), axes = node.args, node.attrs["axes"]
        if x.numel == 0:
            return self._filled(node, {"sum": 0, "prod": 1}.get(node.op, math.nan))
        if all(x.shape[axis] == 1 for axis in axes):
            return self._of_one_element(node, self.reshape(x, shape=node.shape))
        if node.op == "sum" and x.op == "exp" and x.args[0].op == "sub" and x.dtype in WIDE_FLOATS:
            values, shift = x.args[0].args
            if shift.op == "broadcast" and shift.args[0].op == "amax" and values.shape == x.shape:
                kept = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
                if shift.args[0] is self.amax(values, axes=axes) and shift.attrs["axes"] == kept:
                    return self.sum_exp(values, axes=axes)
        return self._row_by_row(node, x) if node.op == "sum" and x.dtype in WIDE_FLOATS else None

    def _row_by_row(self, node: Node, x: Node) -> Node | None:
        """Splits a total over many rows of a softmax or a norm, so that each row's sum can join that row's kernel."""
        earlier, axes = self._latest_reduction.get(x), node.attrs["axes"]
        if earlier is None or not known_equal(earlier.args[0].shape, x.shape) or known_equal(earlier.numel, node.numel):
            return None
        along = earlier.attrs["axes"]
        if not set(along) < set(axes):
            return None
        left = [axis for axis in range(len(x.shape)) if axis not in along]
        return self.sum(self.sum(x, axes=along), axes=[left.index(axis) for axis in axes if axis in left])

    def _of_one_element(self, node: Node, x: Node) -> Node:
        """A reduction over a single element. `x - x` stands for zero, since an infinity or a NaN must give NaN."""
        if node.dtype == torch.int64 and node.op in ("argmax", "argmin", "argranked"):
            return self._filled(node, 0)
        if node.op == "var":
            return self.div(self.sub(x, x), max(1 - node.attrs["correction"], 0))
        if node.op == "sum_exp":
            return self.exp(self.sub(x, x))
        return self.add(x, 0) if node.op == "sum" and x.dtype.is_floating_point else x  # A sum is never -0.0.


# Each takes the builder, a node and its operands, and returns a simpler node or None.
_REWRITES: dict[str, Callable[..., Node | None]] = {
    "cast": SimplifyingBuilder._cast,
    "pow": SimplifyingBuilder._pow,
    "broadcast": SimplifyingBuilder._broadcast,
    "reshape": SimplifyingBuilder._reshape,
    "permute": SimplifyingBuilder._permute,
    "slice": SimplifyingBuilder._slice,
    "cat": SimplifyingBuilder._cat,
    "pad": SimplifyingBuilder._pad,
}
