"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..ir.graph import NARROW_FLOATS, Shape
from ..program.ops import CONTIGUOUS, PRESERVED, SUGGESTED
from .table import Differentiable, Gradients, composite, is_float
from .values import Traced

_MAX_CUDNN_BATCH = {True: 880801, False: 65535}  # In training, and otherwise.


def _has_axis(a: Traced, dim: object, *, dtype: object = None) -> bool:
    return is_float(a) and a.ndim > 0 and isinstance(dim, int)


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
class _Norm:
    """A norm over `axes` of its input seen as `shape`, whose weight and bias are the same along `shared`."""

    shape: Shape
    axes: Shape
    shared: Shape
    layout: str
    centred: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def statistics(self, x: Traced) -> tuple[Traced, Traced | None]:
        if self.centred:
            return x.apply("var", axes=self.axes, correction=0), x.apply("mean", axes=self.axes)
        return (x * x).sum(self.axes) * (1 / self.count), None

    def _parameter(self, parameter: Traced, like: Traced, without: Shape = ()) -> Traced:
        """Broadcast to `shape`, less the axes `without`."""
        kept = [axis for axis in range(len(self.shape)) if axis not in without]
        own = parameter.to(like.dtype).reshape([self.shape[axis] for axis in kept if axis not in self.shared])
        return own.broadcast_along([place for place, axis in enumerate(kept) if axis in self.shared], like.shape)

    def define(
        self,
        a: Traced,
        weight: Traced | None,
        bias: Traced | None,
        eps: float,
        statistics: Callable[[Traced], tuple[Traced, Traced | None]] | None = None,
        *,
        constant_statistics: bool = False,
    ) -> Differentiable:
        x = a.reshape(self.shape).widened()
        variance, mean = (statistics or self.statistics)(x)
        scale = (variance + eps).rsqrt().broadcast_along(self.axes, self.shape)
        normed = (x if mean is None else x - mean.broadcast_along(self.axes, self.shape)) * scale
        value = normed if weight is None else normed * self._parameter(weight, x)
        value = value if bias is None else value + self._parameter(bias, x)
        result = value.to(a.dtype).reshape(a.shape).laid_out(self.layout, a)
        if value is normed and a.dtype == x.dtype:  # Then the backward reads the result, and no second layout of it.
            normed = result.reshape(self.shape)

        def backward(g: Traced) -> Gradients:
            dy = g.reshape(self.shape).widened()
            # Every sum starts with the axes that the statistics and the parameters have in common.
            common = tuple(axis for axis in self.axes if axis in self.shared)
            left = [axis for axis in range(len(self.shape)) if axis not in common]
            sums, products = dy.sum(common), (dy * normed).sum(common)
            weighted = dy if weight is None else dy * self._parameter(weight, x)

            def average(partial: Traced, whole: Callable[[], Traced]) -> Traced:
                if not common:
                    partial = whole()
                elif weight is not None:
                    partial = partial * self._parameter(weight, partial, common)
                row_sums = partial.sum([left.index(axis) for axis in self.axes if axis in left])
                return (row_sums * (1 / self.count)).broadcast_along(self.axes, self.shape)

            dx = weighted
            if not constant_statistics:
                dx = dx - normed * average(products, lambda: weighted * normed)
                dx = dx - average(sums, lambda: weighted) if self.centred else dx
            yield a, (dx * scale).to(a.dtype).reshape(a.shape)
            across = [left.index(axis) for axis in self.shared if axis in left]
            for parameter, partial in ((weight, products), (bias, sums)):
                if parameter is not None:
                    yield parameter, partial.sum(across).reshape(parameter.shape)

        return result, backward


def _trailing(a: Traced, normalized_shape: Sequence[int], layout: str, *, centred: bool) -> _Norm:
    split = a.ndim - len(normalized_shape)
    return _Norm(a.shape, tuple(range(split, a.ndim)), tuple(range(split)), layout, centred)


@composite(F.layer_norm)
def _layer_norm(
    a: Traced,
    normalized_shape: Sequence[int],
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
) -> Differentiable:
    return _trailing(a, normalized_shape, CONTIGUOUS, centred=True).define(a, weight, bias, eps)


@composite(F.rms_norm)
def _rms_norm(
    a: Traced, normalized_shape: Sequence[int], weight: Traced | None = None, eps: float | None = None
) -> Differentiable:
    eps = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps if eps is None else eps
    return _trailing(a, normalized_shape, SUGGESTED, centred=False).define(a, weight, None, eps)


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
    return _Norm(shape, (2, *inner), (0, *inner), layout).define(a, weight, bias, eps)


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
    shared = (0, *range(2, a.ndim))
    keeps_strides = a.device.type == "cuda" and not _is_for_cudnn(a, weight, bias, training)
    norm = _Norm(a.shape, shared, shared, PRESERVED if keeps_strides else SUGGESTED)
    return _tracking(norm, a, running_mean, running_var, weight, bias, training, momentum, eps)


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
    shared = (0, *range(2, a.ndim))
    norm = _Norm(a.shape, shared[1:] if use_input_stats else shared, shared, CONTIGUOUS)
    return _tracking(norm, a, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _tracking(
    norm: _Norm,
    a: Traced,
    running_mean: Traced | None,
    running_var: Traced | None,
    weight: Traced | None,
    bias: Traced | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Differentiable:
    """A norm that updates its running statistics while training, and otherwise uses them."""
    updates = []

    def own_statistics(x: Traced) -> tuple[Traced, Traced | None]:
        variance, mean = norm.statistics(x)
        unbiased = norm.count / (norm.count - 1)
        for running, own, factor in ((running_mean, mean, 1.0), (running_var, variance, unbiased)):
            if running is not None and own is not None:
                batch = own if 0 in norm.axes else own.sum((0,)) * (1 / norm.shape[0])
                updates.append((running, running.widened() * (1.0 - momentum) + batch * (momentum * factor)))
        return variance, mean

    def running_statistics(x: Traced) -> tuple[Traced, Traced]:
        assert running_var is not None and running_mean is not None
        return running_var.to(x.dtype), running_mean.to(x.dtype)

    statistics = own_statistics if training else running_statistics
    result, backward = norm.define(a, weight, bias, eps, statistics, constant_statistics=not training)
    for running, value in updates:
        running.copy_(value, differentiable=False)
    return result, backward
