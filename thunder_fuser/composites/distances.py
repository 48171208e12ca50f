"""Vector norms, cosine similarity, and the losses that compare two tensors element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..program.ops import PRESERVED
from .activations import logsigmoid, sigmoid_of_minus
from .parsing import Dims, reduced_axes
from .table import Differentiable, Gradients, are_alike, composite
from .values import Traced, broadcast_tensors, where


def _l2_norm(x: Traced, axes: Sequence[int]) -> Traced:
    return (x * x).sum(axes).sqrt()


def _per_length(rows: Traced, length: Traced) -> Traced:
    """The zero vector's length has a gradient of zero."""
    return where(length.eq(0), 0.0, rows / length)


def _is_vector_norm(a: Traced, ord: Any = 2, *rest: Any, **options: Any) -> bool:
    return are_alike(a) and not isinstance(ord, Traced) and ord in (1, 2)


@composite(torch.linalg.vector_norm, applies=_is_vector_norm)
def _vector_norm(
    a: Traced, /, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Differentiable:
    operand = a if dtype is None else a.to(dtype)
    x, axes = operand.widened(), reduced_axes(a, dim)
    norm = _l2_norm(x, axes) if ord == 2 else x.abs().sum(axes)

    def backward(g: Traced) -> Gradients:
        rows = g.widened().reshape(norm.shape)
        if ord == 2:
            return [(a, x * _per_length(rows, norm).broadcast_along(axes, x.shape))]
        return [(a, x.sign() * rows.broadcast_along(axes, x.shape))]

    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return (norm.reshape(kept) if keepdim else norm).to(operand.dtype), backward


def _is_norm(a: Traced, p: Any = "fro", *rest: Any, **options: Any) -> bool:
    return are_alike(a) and not isinstance(p, Traced) and p in (1, 2, "fro", None)


@composite(torch.norm, applies=_is_norm)
def _norm(
    a: Traced, /, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, out: None = None, dtype: Any = None
) -> Differentiable:
    return _vector_norm(a, 1 if p == 1 else 2, dim, keepdim, dtype=dtype)


def _is_linalg_norm(a: Traced, ord: Any = None, dim: Dims = None, *rest: Any, **options: Any) -> bool:
    """Over two axes, the orders 1 and 2 are those of a matrix."""
    return _is_norm(a, ord) and (ord in (None, "fro") or len(reduced_axes(a, dim)) == 1)


@composite(torch.linalg.norm, applies=_is_linalg_norm)
def _linalg_norm(
    a: Traced, /, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Differentiable:
    return _norm(a, ord, dim, keepdim, dtype=dtype)


def _broadcast(*operands: Traced) -> Sequence[Traced]:
    return broadcast_tensors(*(x.widened() for x in operands))


@composite(F.cosine_similarity, applies=are_alike)
def _cosine_similarity(x1: Traced, x2: Traced, dim: int = 1, eps: float = 1e-8) -> Differentiable:
    a, b = _broadcast(x1, x2)
    axes = reduced_axes(a, dim)
    a_length, b_length = _l2_norm(a, axes), _l2_norm(b, axes)
    a_scale, b_scale = (length.maximum(float(eps)).reciprocal() for length in (a_length, b_length))
    cosine = (a * b).sum(axes) * a_scale * b_scale

    def backward(g: Traced) -> Gradients:
        towards = (g.widened() * a_scale * b_scale).broadcast_along(axes, a.shape)
        for operand, x, other, length, scale in ((x1, a, b, a_length, a_scale), (x2, b, a, b_length, b_scale)):
            yield (
                operand,
                other * towards - x * _per_length(g.widened() * cosine * scale, length).broadcast_along(axes, a.shape),
            )

    return cosine.to(x1.dtype), backward


def _reduced(input: Traced, losses: Traced, reduction: str, slopes: Callable[[], Gradients]) -> Differentiable:
    """`slopes` traces the derivatives of each element's loss."""
    axes = () if reduction == "none" else tuple(range(losses.ndim))
    count = {"mean": losses.numel, "batchmean": (*input.shape, 1)[0]}.get(reduction, 1)

    def shared(x: Traced) -> Traced:
        return x if count == 1 else x / count

    def backward(g: Traced) -> Gradients:
        each = shared(g.widened()).broadcast_along(axes, losses.shape)
        return [(operand, slope * each) for operand, slope in slopes() if slope is not None]

    return shared(losses.sum(axes)).to(input.dtype), backward


def _is_plain_loss(*operands: Any, **options: Any) -> bool:
    """The tensors are alike, and the call uses none of the deprecated ways to name a reduction."""
    if options.get("reduction") == "elementwise_mean":
        return False
    return are_alike(*operands, **options) and options.get("size_average") is None and options.get("reduce") is None


@composite(F.kl_div, applies=_is_plain_loss)
def _kl_div(
    input: Traced,
    target: Traced,
    *,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Differentiable:
    x, t = _broadcast(input, target)
    if log_target:
        p = t.exp()
        return _reduced(input, p * (t - x), reduction, lambda: [(input, -p), (target, p * (t - x + 1.0))])
    logs = t.log()
    losses = where(t.eq(0), 0.0, t * logs) - t * x
    return _reduced(input, losses, reduction, lambda: [(input, -t), (target, logs + t / t - x)])


@composite(F.binary_cross_entropy_with_logits, applies=_is_plain_loss)
def _binary_cross_entropy_with_logits(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    *,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Traced | None = None,
) -> Differentiable:
    x, t = input.widened(), target.widened()
    logs, _ = logsigmoid(x)
    extra = None if pos_weight is None else pos_weight.widened() - 1.0  # What a positive weighs beyond a negative.
    losses = (1.0 - t) * x - (logs if extra is None else logs * (extra * t + 1.0))

    def weighed(a: Traced) -> Traced:
        return a if weight is None else a * weight.widened()

    def slopes() -> Gradients:
        p = sigmoid_of_minus(-x)
        if extra is None:
            return [(input, weighed(p - t)), (target, weighed(-x)), (weight, losses)]
        by_input, by_target = p - t + extra * t * (p - 1.0), -x - extra * logs
        unweighed = (input, by_input), (target, by_target), (pos_weight, -t * logs)
        return [*((operand, weighed(slope)) for operand, slope in unweighed), (weight, losses)]

    return _reduced(input, weighed(losses), reduction, slopes)


def _huber_like(input: Traced, target: Traced, reduction: str, width: float, scale: float) -> Differentiable:
    """`scale` times the absolute difference, with a parabola where that is under `width`."""
    x, t = _broadcast(input, target)
    difference = x - t
    distance = difference.abs()
    losses = distance
    if width:
        losses = where(distance < width, difference * difference * (0.5 / width), distance - 0.5 * width)

    def slopes() -> Gradients:
        slope = (difference / width).maximum(-1.0).minimum(1.0) if width else difference.sign()
        return [(input, slope * scale), (target, slope * -scale)]

    return _reduced(input, losses if scale == 1 else losses * scale, reduction, slopes)


def _is_unweighted(*operands: Any, **options: Any) -> bool:
    return _is_plain_loss(*operands, **options) and options.get("weight") is None


@composite(F.l1_loss, applies=_is_unweighted)
def _l1_loss(input: Traced, target: Traced, *, reduction: str = "mean", **unused: None) -> Differentiable:
    return _huber_like(input, target, reduction, 0.0, 1.0)


@composite(F.smooth_l1_loss, applies=_is_unweighted)
def _smooth_l1_loss(
    input: Traced, target: Traced, *, reduction: str = "mean", beta: float = 1.0, **unused: None
) -> Differentiable:
    return _huber_like(input, target, reduction, beta, 1.0)


@composite(F.huber_loss, applies=_is_unweighted)
def _huber_loss(
    input: Traced, target: Traced, *, reduction: str = "mean", delta: float = 1.0, **unused: None
) -> Differentiable:
    result, backward = _huber_like(input, target, reduction, delta, delta)
    return (result.laid_out(PRESERVED, input) if result.shape == input.shape else result), backward
