"""An unordered scatter that sets several values at one position may keep any. This says what that leaves open."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ..ir import OPS, Kind, Node, aten
from .comparing import same, widened


def may_collide(node: Node) -> bool:
    return node.op == "scatter" and node.attrs["combine"] == "set" and not node.attrs["ordered"]


def positions_of(node: Node, indices: Sequence[Tensor]) -> Tensor:
    """Where each value of a scatter goes, as a vector of row-major positions."""
    return aten.scatter_positions(node.shape, indices, node.attrs["axes"]).flatten()


def nearest_values(node: Node, operands: list[Tensor], observed: Tensor) -> Tensor:
    """The scatter's values, of which all that share a position have become the one that is nearest to `observed`."""
    _, values, *indices = operands
    positions, flat = positions_of(node, indices), widened(values).flatten()
    seen = widened(observed).flatten()[positions]
    distance = (flat.double() - seen.double()).abs().nan_to_num(math.inf).clamp(min=math.ulp(0))
    distance = distance.masked_fill(same(flat, seen), 0)
    least = distance.new_zeros(node.numel).scatter_reduce(0, positions, distance, "amin", include_self=False)
    numbers = torch.arange(len(flat), device=flat.device).where(distance == least[positions], 0)
    chosen = numbers.new_zeros(node.numel).scatter_reduce(0, positions, numbers, "amax")
    return flat[chosen[positions]].view(values.shape).to(values.dtype)


def contested(node: Node, operands: list[Tensor], result: Tensor) -> Tensor:
    """The elements of a scatter's result at which different values meet."""
    _, values, *indices = operands
    positions = positions_of(node, indices)
    lost = ~same(widened(result).flatten()[positions], values.flatten())
    mask = torch.zeros(node.numel, dtype=torch.bool, device=result.device)
    return mask.index_fill(0, positions[lost], True).view(node.shape)


def dependents(node: Node, operands: list[Tensor], masks: Sequence[Tensor | None]) -> Tensor:
    """A mask of at least those elements of `node` that depend on a masked element of an operand."""
    op, attrs, device = OPS[node.op], node.attrs, operands[0].device
    assert op.aten is not None
    full = [
        torch.zeros(x.shape, dtype=torch.bool, device=device) if mask is None else mask
        for x, mask in zip(operands, masks, strict=True)
    ]
    if op.kind is Kind.ELEMENTWISE:
        return reduce(operator.or_, full)
    if op.kind in (Kind.REINDEX, Kind.SELECT):
        return op.aten(*full, **attrs)
    if op.kind is Kind.REDUCTION:
        return aten.sum_(full[0].long(), axes=attrs["axes"]) > 0
    if op.kind is Kind.SCAN:
        return full[0].cumsum(attrs["axis"]) > 0
    if op.kind is Kind.INDIRECT and masks[1] is None:
        return op.aten(full[0], operands[1], **attrs)
    if op.kind is Kind.SCATTER and all(mask is None for mask in masks[2:]):
        return op.aten(full[0].long(), full[1].long(), *operands[2:], **{**attrs, "combine": "add"}) > 0
    return torch.ones(node.shape, dtype=torch.bool, device=device)
