"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..ir.graph import NARROW_FLOATS, Shape
from ..program.ops import CONTIGUOUS, PRESERVED, SUGGESTED
from .table import Differentiable, Gradients, composite, is_float
from .values import Traced

# The largest batch that eager gives to cuDNN's batch norm, by whether it is training.
_MAX_CUDNN_BATCH = {True: 880801, False: 65535}


def _has_axis(a: Traced, dim: object, *, dtype: object = None) -> bool:
    return is_float(a) and isinstance(dim, int) and -a.ndim <= dim < a.ndim


def shifted_exponentials(x: Traced, axis: int) -> tuple[Traced, Traced, Traced, Traced]:
    """The maximum along `axis`, `x` less it, the exponential of that, and its sum. One read of `x` gives them all."""
    peak = x.apply("amax", axes=(axis,))
    shifted = x - peak.broadcast_along((axis,), x.shape)
    exponentials = shifted.exp()
    return peak, shifted, exponentials, exponentials.sum((axis,))


@composite(torch.softmax, applies=_has_axis)
def _softmax(a: Traced, dim: int, *, dtype: Any = None) -> Differentiable:
    axes, x = (dim % a.ndim,), a.to(dtype or a.dtype)
    *_, exponentials, sums = shifted_exponentials(x.widened(), *axes)
    result = (exponentials * sums.reciprocal().broadcast_along(axes, a.shape)).to(x.dtype).laid_out()

    def backward(g: Traced) -> Gradients:
        y, dy = result.widened(), g.widened()
        return [(a, y * (dy - (y * dy).sum(axes).broadcast_along(axes, a.shape)))]

    return result, backward


@composite(torch.log_softmax, applies=_has_axis)
def _log_softmax(a: Traced, dim: int, *, dtype: Any = None) -> Differentiable:
    axes, x = (dim % a.ndim,), a.to(dtype or a.dtype)
    _, shifted, _, sums = shifted_exponentials(x.widened(), *axes)
    value = shifted - sums.log().broadcast_along(axes, a.shape)
    result = value.to(x.dtype).laid_out()
    value = result if result.dtype == value.dtype else value
    return result, lambda g: [(a, g.widened() - value.exp() * g.widened().sum(axes).broadcast_along(axes, a.shape))]


@dataclass(frozen=True)
class _Statistics:
    variance: Traced
    mean: Traced | None  # An RMS norm has none.
    are_constant: bool = False  # They do not depend on the input.


class _Norm:
    """A norm over `axes` of `a` seen as `shape`. Its weight and bias are broadcast along `broadcast_axes`."""

    def __init__(self, a: Traced, shape: Shape, axes: Shape, broadcast_axes: Shape, layout: str) -> None:
        self.a, self.shape, self.axes, self._broadcast_axes, self._layout = a, shape, axes, broadcast_axes, layout
        self.x = a.reshape(shape).widened()
        self.count = math.prod(shape[axis] for axis in axes)

    def moments(self) -> _Statistics:
        return _Statistics(self.x.apply("var", axes=self.axes, correction=0), self.x.apply("mean", axes=self.axes))

    def mean_square(self) -> _Statistics:
        return _Statistics((self.x * self.x).sum(self.axes) * (1 / self.count), None)

    def define(self, statistics: _Statistics, weight: Traced | None, bias: Traced | None, eps: float) -> Differentiable:
        a, x, mean = self.a, self.x, statistics.mean
        scale = (statistics.variance + eps).rsqrt().broadcast_along(self.axes, self.shape)
        normed = (x if mean is None else x - mean.broadcast_along(self.axes, self.shape)) * scale
        value = normed if weight is None else normed * self._broadcast(weight, x)
        value = value if bias is None else value + self._broadcast(bias, x)
        result = value.to(a.dtype).reshape(a.shape).laid_out(self._layout, a)
        if value is normed and a.dtype == x.dtype:  # Then the backward reads the result, and no second layout of it.
            normed = result.reshape(self.shape)
        return result, lambda g: self._gradients(g, statistics, normed, scale, weight, bias)

    def _gradients(
        self,
        g: Traced,
        statistics: _Statistics,
        normed: Traced,
        scale: Traced,
        weight: Traced | None,
        bias: Traced | None,
    ) -> Gradients:
        """With means over `axes`, and sums over `broadcast_axes`:

        dx = scale * (dy * weight - normed * mean(dy * weight * normed) - mean(dy * weight))
        dweight = sum(dy * normed)
        dbias = sum(dy)

        All four reductions start from the same two partial sums, over the axes that are of both kinds.
        """
        dy = g.reshape(self.shape).widened()
        summed_first = tuple(axis for axis in self.axes if axis in self._broadcast_axes)
        remaining = [axis for axis in range(len(self.shape)) if axis not in summed_first]
        sums, products = dy.sum(summed_first), (dy * normed).sum(summed_first)
        weighted = dy if weight is None else dy * self._broadcast(weight, self.x)

        def finish_sum(partial: Traced, axes: Shape) -> Traced:
            return partial.sum(remaining.index(axis) for axis in axes if axis in remaining)

        def mean(partial: Traced) -> Traced:
            if summed_first and weight is not None:
                partial = partial * self._broadcast(weight, partial, summed_first)
            return (finish_sum(partial, self.axes) * (1 / self.count)).broadcast_along(self.axes, self.shape)

        dx = weighted
        if not statistics.are_constant:
            dx = dx - normed * mean(products if summed_first else weighted * normed)
            if statistics.mean is not None:
                dx = dx - mean(sums if summed_first else weighted)
        yield self.a, (dx * scale).to(self.a.dtype).reshape(self.a.shape)
        for parameter, partial in ((weight, products), (bias, sums)):
            if parameter is not None:
                yield parameter, finish_sum(partial, self._broadcast_axes).reshape(parameter.shape)

    def _broadcast(self, parameter: Traced, like: Traced, without: Shape = ()) -> Traced:
        """The weight or the bias, broadcast to `shape` less the axes `without`."""
        kept = [axis for axis in range(len(self.shape)) if axis not in without]
        own_shape = [self.shape[axis] for axis in kept if axis not in self._broadcast_axes]
        new_axes = [place for place, axis in enumerate(kept) if axis in self._broadcast_axes]
        return parameter.to(like.dtype).reshape(own_shape).broadcast_along(new_axes, like.shape)


def _trailing(a: Traced, normalized_shape: Sequence[int], layout: str) -> _Norm:
    split = a.ndim - len(normalized_shape)
    return _Norm(a, a.shape, tuple(range(split, a.ndim)), tuple(range(split)), layout)


@composite(F.layer_norm)
def _layer_norm(
    a: Traced,
    normalized_shape: Sequence[int],
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
) -> Differentiable:
    norm = _trailing(a, normalized_shape, CONTIGUOUS)
    return norm.define(norm.moments(), weight, bias, eps)


@composite(F.rms_norm, torch.rms_norm)  # Dynamo's graph has the second.
def _rms_norm(
    a: Traced, normalized_shape: Sequence[int], weight: Traced | None = None, eps: float | None = None
) -> Differentiable:
    eps = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps if eps is None else eps
    norm = _trailing(a, normalized_shape, SUGGESTED)
    return norm.define(norm.mean_square(), weight, None, eps)


@composite(F.group_norm, applies=lambda a, *_, **__: isinstance(a, Traced) and a.dtype.is_floating_point and a.is_empty)
def _empty_group_norm(a: Traced, *options: Any, **keywords: Any) -> Differentiable:
    """For the weight's gradient, eager multiplies an empty sum by a mean of NaN."""
    return a.zeros_like(), lambda g: [(a, g)]


@composite(F.group_norm)
def _group_norm(
    a: Traced,
    num_groups: int,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
) -> Differentiable:
    batch, channels, *positions = a.shape
    shape = (batch, num_groups, channels // num_groups, *positions)
    inner = tuple(range(3, len(shape)))
    layout = SUGGESTED if a.device.type == "cpu" else CONTIGUOUS
    norm = _Norm(a, shape, (2, *inner), (0, *inner), layout)
    return norm.define(norm.moments(), weight, bias, eps)


def _is_for_cudnn(a: Traced, weight: Traced | None, bias: Traced | None, training: bool) -> bool:
    """Whether eager hands this batch norm to cuDNN, which lays its result out differently from torch's own kernel."""
    if weight is None or bias is None or a.ndim < 3 or not torch.backends.cudnn.enabled:
        return False
    has_dtypes = a.dtype != torch.bfloat16 and weight.dtype not in NARROW_FLOATS
    return has_dtypes and a.shape[0] <= _MAX_CUDNN_BATCH[bool(training)]


@composite(F.batch_norm)
def _batch_norm(
    a: Traced,
    running_mean: Traced | None = None,
    running_var: Traced | None = None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Differentiable:
    others = (0, *range(2, a.ndim))  # All axes but that of the channels.
    keeps_strides = a.device.type == "cuda" and not _is_for_cudnn(a, weight, bias, training)
    norm = _Norm(a, a.shape, others, others, PRESERVED if keeps_strides else SUGGESTED)
    return _with_running_statistics(norm, running_mean, running_var, weight, bias, training, momentum, eps)


@composite(F.instance_norm)
def _instance_norm(
    a: Traced,
    running_mean: Traced | None = None,
    running_var: Traced | None = None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Differentiable:
    others = (0, *range(2, a.ndim))  # All axes but that of the channels.
    norm = _Norm(a, a.shape, others[1:] if use_input_stats else others, others, CONTIGUOUS)
    return _with_running_statistics(norm, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _with_running_statistics(
    norm: _Norm,
    running_mean: Traced | None,
    running_var: Traced | None,
    weight: Traced | None,
    bias: Traced | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Differentiable:
    """A norm that updates its running statistics while training, and otherwise uses them."""
    if not training:
        assert running_var is not None and running_mean is not None
        running = _Statistics(running_var.to(norm.x.dtype), running_mean.to(norm.x.dtype), are_constant=True)
        return norm.define(running, weight, bias, eps)
    moments, updates = norm.moments(), []
    unbiased = norm.count / (norm.count - 1)
    for buffer, own, factor in ((running_mean, moments.mean, 1.0), (running_var, moments.variance, unbiased)):
        if buffer is not None and own is not None:
            batch = own if 0 in norm.axes else own.sum((0,)) * (1 / norm.shape[0])
            updates.append((buffer, buffer.widened() * (1.0 - momentum) + batch * (momentum * factor)))
    result, backward = norm.define(moments, weight, bias, eps)
    for buffer, value in updates:
        buffer.copy_(value, differentiable=False)
    return result, backward
