"""Vector norms, cosine similarity, and the losses that compare two tensors element by element.

Thunder has no decomposition for these, so their symbols take torch's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import prims, utils
from thunder.core.proxies import TensorProxy

from ..layouts import PRESERVED, laid_out
from ..proxies import numel, shape_of
from .activations import logsigmoid, sigmoid_of_minus
from .table import Gradients, Traced, are_alike, cast, reshape, rule, spread, total, where, wide

Axes = int | Sequence[int] | None

_SYMBOLS = ltorch._torch_to_thunder_function_map


def _axes(a: TensorProxy, dim: Axes) -> tuple[int, ...]:
    dims = () if dim is None or a.ndim == 0 else utils.sequencify(dim)
    return tuple(sorted(axis % a.ndim for axis in dims)) or tuple(range(a.ndim))


def _length(x: TensorProxy, axes: Sequence[int]) -> TensorProxy:
    return prims.sqrt(total(x * x, axes))


def _per_length(rows: TensorProxy, length: TensorProxy) -> TensorProxy:
    """The zero vector's length has a gradient of zero."""
    return where(length == 0, 0.0, rows / length)


def _is_vector_norm(a: TensorProxy, ord: Any = 2, *rest: Any, **options: Any) -> bool:
    return are_alike(a) and ord in (1, 2)


@rule(_SYMBOLS[torch.linalg.vector_norm], applies=_is_vector_norm)
def _vector_norm(
    a: TensorProxy, /, ord: Any = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    operand = a if dtype is None else cast(a, dtype)
    x, axes = wide(operand), _axes(a, dim)
    norm = _length(x, axes) if ord == 2 else total(prims.abs(x), axes)

    def backward(g: TensorProxy) -> Gradients:
        rows = reshape(wide(g), norm.shape)
        if ord == 2:
            return [(a, x * spread(_per_length(rows, norm), x.shape, axes))]
        return [(a, prims.sign(x) * spread(rows, x.shape, axes))]

    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return cast(reshape(norm, kept) if keepdim else norm, operand.dtype), backward


def _is_norm(a: TensorProxy, p: Any = "fro", *rest: Any, **options: Any) -> bool:
    return are_alike(a) and p in (1, 2, "fro", None)


@rule(_SYMBOLS[torch.norm], applies=_is_norm)
def _norm(
    a: TensorProxy, /, p: Any = "fro", dim: Axes = None, keepdim: bool = False, *, out: None = None, dtype: Any = None
) -> Traced:
    return _vector_norm(a, 1 if p == 1 else 2, dim, keepdim, dtype=dtype)


def _is_linalg_norm(a: TensorProxy, ord: Any = None, dim: Axes = None, *rest: Any, **options: Any) -> bool:
    """Over two axes, the orders 1 and 2 are those of a matrix."""
    return are_alike(a) and (ord in (None, "fro") or (ord in (1, 2) and len(_axes(a, dim)) == 1))


@rule(_SYMBOLS[torch.linalg.norm], applies=_is_linalg_norm)
def _linalg_norm(
    a: TensorProxy, /, ord: Any = None, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Traced:
    return _norm(a, ord, dim, keepdim, dtype=dtype)


def _broadcast(*operands: TensorProxy) -> Sequence[TensorProxy]:
    return clang.maybe_broadcast(*map(wide, operands), treat_cpu_scalar_tensors_as_numbers=False)


@rule(_SYMBOLS[F.cosine_similarity], applies=are_alike)
def _cosine_similarity(x1: TensorProxy, x2: TensorProxy, dim: int = 1, eps: float = 1e-8) -> Traced:
    a, b = _broadcast(x1, x2)
    axes = _axes(a, dim)
    a_length, b_length = _length(a, axes), _length(b, axes)
    a_scale, b_scale = (prims.reciprocal(prims.maximum(length, float(eps))) for length in (a_length, b_length))
    cosine = total(a * b, axes) * a_scale * b_scale

    def backward(g: TensorProxy) -> Gradients:
        towards = spread(wide(g) * a_scale * b_scale, a.shape, axes)
        for operand, x, other, length, scale in ((x1, a, b, a_length, a_scale), (x2, b, a, b_length, b_scale)):
            yield operand, other * towards - x * spread(_per_length(wide(g) * cosine * scale, length), a.shape, axes)

    return cast(cosine, x1.dtype), backward


def _reduced(input: TensorProxy, losses: TensorProxy, reduction: str, slopes: Callable[[], Gradients]) -> Traced:
    """`slopes` traces the derivatives of each element's loss."""
    axes = () if reduction == "none" else tuple(range(losses.ndim))
    count = {"mean": numel(losses), "batchmean": (*input.shape, 1)[0]}.get(reduction, 1)

    def shared(x: TensorProxy) -> TensorProxy:
        return x if count == 1 else x / count

    def backward(g: TensorProxy) -> Gradients:
        each = spread(shared(wide(g)), losses.shape, axes)
        return [(operand, slope * each) for operand, slope in slopes() if slope is not None]

    return cast(shared(total(losses, axes)), input.dtype), backward


def _is_plain_loss(*operands: Any, **options: Any) -> bool:
    """Without the deprecated ways to name a reduction."""
    if options.get("reduction") == "elementwise_mean":
        return False
    return are_alike(*operands, **options) and options.get("size_average") is None and options.get("reduce") is None


@rule(_SYMBOLS[F.kl_div], applies=_is_plain_loss)
def _kl_div(
    input: TensorProxy,
    target: TensorProxy,
    *,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Traced:
    x, t = _broadcast(input, target)
    if log_target:
        p = prims.exp(t)
        return _reduced(input, p * (t - x), reduction, lambda: [(input, -p), (target, p * (t - x + 1.0))])
    logs = prims.log(t)
    losses = where(t == 0, 0.0, t * logs) - t * x
    return _reduced(input, losses, reduction, lambda: [(input, -t), (target, logs + t / t - x)])


@rule(_SYMBOLS[F.binary_cross_entropy_with_logits], applies=_is_plain_loss)
def _binary_cross_entropy_with_logits(
    input: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None = None,
    *,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: TensorProxy | None = None,
) -> Traced:
    x, t = wide(input), wide(target)
    logs, _ = logsigmoid(x)
    extra = None if pos_weight is None else wide(pos_weight) - 1.0  # What a positive weighs beyond a negative.
    losses = (1.0 - t) * x - (logs if extra is None else logs * (extra * t + 1.0))

    def weighed(a: TensorProxy) -> TensorProxy:
        return a if weight is None else a * wide(weight)

    def slopes() -> Gradients:
        p = sigmoid_of_minus(-x)
        if extra is None:
            return [(input, weighed(p - t)), (target, weighed(-x)), (weight, losses)]
        by_input, by_target = p - t + extra * t * (p - 1.0), -x - extra * logs
        unweighed = (input, by_input), (target, by_target), (pos_weight, -t * logs)
        return [*((operand, weighed(slope)) for operand, slope in unweighed), (weight, losses)]

    return _reduced(input, weighed(losses), reduction, slopes)


def _rounded_corner(input: TensorProxy, target: TensorProxy, reduction: str, width: float, scale: float) -> Traced:
    """`scale` times the absolute difference, with a parabola where that is under `width`."""
    x, t = _broadcast(input, target)
    difference = x - t
    distance = prims.abs(difference)
    losses = distance
    if width:
        losses = where(distance < width, difference * difference * (0.5 / width), distance - 0.5 * width)

    def slopes() -> Gradients:
        slope = prims.minimum(prims.maximum(difference / width, -1.0), 1.0) if width else prims.sign(difference)
        return [(input, slope * scale), (target, slope * -scale)]

    return _reduced(input, losses if scale == 1 else losses * scale, reduction, slopes)


def _is_unweighted(*operands: Any, **options: Any) -> bool:
    return _is_plain_loss(*operands, **options) and options.get("weight") is None


@rule(_SYMBOLS[F.l1_loss], applies=_is_unweighted)
def _l1_loss(input: TensorProxy, target: TensorProxy, *, reduction: str = "mean", **unused: None) -> Traced:
    return _rounded_corner(input, target, reduction, 0.0, 1.0)


@rule(_SYMBOLS[F.smooth_l1_loss], applies=_is_unweighted)
def _smooth_l1_loss(
    input: TensorProxy, target: TensorProxy, *, reduction: str = "mean", beta: float = 1.0, **unused: None
) -> Traced:
    return _rounded_corner(input, target, reduction, beta, 1.0)


@rule(_SYMBOLS[F.huber_loss], applies=_is_unweighted)
def _huber_loss(
    input: TensorProxy, target: TensorProxy, *, reduction: str = "mean", delta: float = 1.0, **unused: None
) -> Traced:
    result, backward = _rounded_corner(input, target, reduction, delta, delta)
    return (laid_out(result, PRESERVED, input) if shape_of(result) == shape_of(input) else result), backward
