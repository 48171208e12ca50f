"""The scale of each op's rounding error. For a sum, for example, it depends on the terms and not on the result."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..ir import OPS, Kind, Node
from ..ir.aten import broadcast
from ..ir.interpreter import evaluate_node

# One thread may join this many elements of a scan in turn. Atomics and a segment's sum have no such limit.
_LONGEST_SERIAL_SCAN = 4096
# Equal terms that are added in turn all round the same way, so the error grows with their number.
_SERIAL_DRIFT = 1 / 128


def error_growth(count: int) -> float:
    """How a sum's error grows with its length. A kernel sums partly serially and partly as a tree."""
    return max(1.0, count**0.25 / 2)


def error_scale(node: Node, operands: list[Tensor], result: Tensor) -> Tensor:
    """For each element of the float64 `result`, a number. A kernel may err by a few of its last places."""
    kind = OPS[node.op].kind
    if node.op == "lerp":
        start, end, weight = (operand.double().abs() for operand in operands)
        return (start + end) * (1 + weight)
    if kind is Kind.ELEMENTWISE:
        # A result that needs no rounding has no error, so floor(2 * x) and the like stay strictly checked.
        return result.abs() * (result.float() != result)
    if kind is Kind.LIBRARY:
        return (result.abs() + _applied_to(torch.square, node, operands).sqrt()) * error_growth(operands[0].shape[-1])
    if kind is Kind.SCAN:
        return _of_scan(node, operands[0].double(), result)
    if kind is Kind.SEGMENTED:
        return _of_serial_sum(node, operands, result, _applied_to(torch.ones_like, node, operands))
    if kind is Kind.SCATTER:
        return _of_scatter(node, operands, result)
    return _of_reduction(node, operands[0].double(), result)


def _applied_to(change: Callable[[Tensor], Tensor], node: Node, operands: list[Tensor]) -> Tensor:
    """The op in float64, with `change` made to its floating-point operands."""
    changed = [change(x.double()) if x.is_floating_point() else x for x in operands]
    return evaluate_node(node, changed, operands[0].device, float64=True)


def _of_reduction(node: Node, x: Tensor, result: Tensor) -> Tensor:
    axes = node.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    if node.op == "prod":
        return result.abs() * math.sqrt(count)
    if node.op == "sum_exp":
        return result * error_growth(count)
    norm = (x.square().sum(axes) if axes else x.square()).sqrt()
    if node.op == "var":
        return result * error_growth(count) + result.sqrt() * norm / math.sqrt(max(count, 1))
    return (result.abs() + norm / (max(count, 1) if node.op == "mean" else 1)) * error_growth(count)


def _tree_growth(counts: Tensor) -> Tensor:
    """`error_growth` for each of `counts`."""
    return (counts**0.25 / 2).clamp(min=1)


def _of_scan(node: Node, x: Tensor, result: Tensor) -> Tensor:
    axis = node.attrs["axis"]
    counts = torch.arange(1, x.shape[axis] + 1, device=x.device, dtype=torch.float64)
    counts = broadcast(counts, shape=node.shape, axes=(axis,))
    if node.op == "cumprod":
        # The product of any run of the factors may be subnormal, and the others then magnify what it lost.
        logs = x.abs().log().cumsum(axis)
        deepest_fall = (logs.cummax(axis).values.clamp(min=0) - logs).cummax(axis).values
        return (result.abs() + torch.finfo(node.dtype).tiny * (logs + deepest_fall).exp()) * counts.sqrt()
    growth, drift = _tree_growth(counts), counts.clamp(max=_LONGEST_SERIAL_SCAN) * _SERIAL_DRIFT
    if node.op == "logcumsumexp":
        return (result.abs() + 1) * (growth + drift)
    largest = result.abs().cummax(axis).values
    return (largest + x.square().cumsum(axis).sqrt()) * growth + largest * drift


def _of_serial_sum(node: Node, operands: list[Tensor], result: Tensor, counts: Tensor) -> Tensor:
    norm = _applied_to(torch.square, node, operands).sqrt()
    return (result.abs() + norm) * _tree_growth(counts) + result.abs() * counts * _SERIAL_DRIFT


def _of_scatter(node: Node, operands: list[Tensor], result: Tensor) -> Tensor:
    """It is zero where no value goes, so the base must come through unchanged."""
    _, values, *indices = operands
    limits = torch.finfo(node.dtype)
    scatter = OPS["scatter"].aten
    assert scatter is not None
    ones = torch.ones_like(values, dtype=torch.float64)
    counts = scatter(torch.zeros_like(result), ones, *indices, **{**node.attrs, "combine": "add"})
    if node.attrs["combine"] == "mul":
        # In some order the small factors come first, and the large ones magnify what their product lost.
        large = _applied_to(lambda x: x.abs().clamp(min=1), node, operands)
        return (result.abs() + limits.tiny * large) * counts.sqrt()
    flushed = counts * limits.tiny / limits.eps  # The card's atomic addition flushes subnormals.
    return (_of_serial_sum(node, operands, result, counts) + flushed) * (counts > 0)
