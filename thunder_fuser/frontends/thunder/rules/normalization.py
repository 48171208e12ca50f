"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from ....ir.graph import NARROW_FLOATS, Shape
from ..layouts import CONTIGUOUS, PRESERVED, SUGGESTED, laid_out
from ..proxies import device_of, dtype_of, shape_of
from .table import Gradients, Traced, cast, is_float, reshape, rule, spread, total, wide

_MAX_CUDNN_BATCH = {True: 880801, False: 65535}  # In training, and otherwise.


def _has_axis(a: TensorProxy, dim: object, *, dtype: object = None) -> bool:
    return is_float(a) and a.ndim > 0 and isinstance(dim, int)


def shifted_exponentials(x: TensorProxy, axis: int) -> tuple[TensorProxy, TensorProxy, TensorProxy, TensorProxy]:
    """The maximum along `axis`, `x` less it, the exponential of that, and its sum. One read of `x` gives them all."""
    peak = prims.amax(x, (axis,))
    shifted = x - spread(peak, x.shape, (axis,))
    exponentials = prims.exp(shifted)
    return peak, shifted, exponentials, total(exponentials, (axis,))


@rule(ltorch._softmax, applies=_has_axis)
def _softmax(a: TensorProxy, dim: int, *, dtype: Any = None) -> Traced:
    axes, x = (dim % a.ndim,), cast(a, dtype or a.dtype)
    *_, exponentials, sums = shifted_exponentials(wide(x), *axes)
    result = laid_out(cast(exponentials * spread(prims.reciprocal(sums), a.shape, axes), x.dtype))

    def backward(g: TensorProxy) -> Gradients:
        y, dy = wide(result), wide(g)
        return [(a, y * (dy - spread(total(y * dy, axes), a.shape, axes)))]

    return result, backward


@rule(ltorch.log_softmax, applies=_has_axis)
def _log_softmax(a: TensorProxy, dim: int, *, dtype: Any = None) -> Traced:
    axes, x = (dim % a.ndim,), cast(a, dtype or a.dtype)
    _, shifted, _, sums = shifted_exponentials(wide(x), *axes)
    value = shifted - spread(prims.log(sums), a.shape, axes)
    result = laid_out(cast(value, x.dtype))
    value = result if result.dtype == value.dtype else value
    return result, lambda g: [(a, wide(g) - prims.exp(value) * spread(total(wide(g), axes), a.shape, axes))]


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

    def statistics(self, x: TensorProxy) -> tuple[TensorProxy, TensorProxy | None]:
        if self.centred:
            return prims.var_mean(x, self.axes, correction=0)
        return total(x * x, self.axes) * (1 / self.count), None

    def _parameter(self, parameter: TensorProxy, like: TensorProxy, without: Shape = ()) -> TensorProxy:
        """Broadcast to `shape`, less the axes `without`."""
        kept = [axis for axis in range(len(self.shape)) if axis not in without]
        own = reshape(cast(parameter, like.dtype), [self.shape[axis] for axis in kept if axis not in self.shared])
        return spread(own, like.shape, [place for place, axis in enumerate(kept) if axis in self.shared])

    def trace(
        self,
        a: TensorProxy,
        weight: TensorProxy | None,
        bias: TensorProxy | None,
        eps: float,
        statistics: Callable[[TensorProxy], tuple[TensorProxy, TensorProxy | None]] | None = None,
        *,
        constant_statistics: bool = False,
    ) -> Traced:
        x = wide(reshape(a, self.shape))
        variance, mean = (statistics or self.statistics)(x)
        scale = spread(prims.rsqrt(variance + eps), self.shape, self.axes)
        normed = (x if mean is None else x - spread(mean, self.shape, self.axes)) * scale
        value = normed if weight is None else normed * self._parameter(weight, x)
        value = value if bias is None else value + self._parameter(bias, x)
        result = laid_out(reshape(cast(value, a.dtype), a.shape), self.layout, a)
        if value is normed and a.dtype == x.dtype:  # Then the backward reads the result, and no second layout of it.
            normed = reshape(result, self.shape)

        def backward(g: TensorProxy) -> Gradients:
            dy = wide(reshape(g, self.shape))
            # Every sum starts with the axes that the statistics and the parameters have in common.
            common = tuple(axis for axis in self.axes if axis in self.shared)
            left = [axis for axis in range(len(self.shape)) if axis not in common]
            sums, products = total(dy, common), total(dy * normed, common)
            weighted = dy if weight is None else dy * self._parameter(weight, x)

            def average(partial: TensorProxy, whole: Callable[[], TensorProxy]) -> TensorProxy:
                if not common:
                    partial = whole()
                elif weight is not None:
                    partial = partial * self._parameter(weight, partial, common)
                row_sums = total(partial, [left.index(axis) for axis in self.axes if axis in left])
                return spread(row_sums * (1 / self.count), self.shape, self.axes)

            dx = weighted
            if not constant_statistics:
                dx = dx - normed * average(products, lambda: weighted * normed)
                dx = dx - average(sums, lambda: weighted) if self.centred else dx
            yield a, reshape(cast(dx * scale, a.dtype), a.shape)
            across = [left.index(axis) for axis in self.shared if axis in left]
            for parameter, partial in ((weight, products), (bias, sums)):
                if parameter is not None:
                    yield parameter, reshape(total(partial, across), parameter.shape)

        return result, backward


def _trailing(a: TensorProxy, normalized_shape: Sequence[int], layout: str, *, centred: bool) -> _Norm:
    split = a.ndim - len(normalized_shape)
    return _Norm(shape_of(a), tuple(range(split, a.ndim)), tuple(range(split)), layout, centred)


@rule(ltorch.layer_norm)
def _layer_norm(
    a: TensorProxy,
    normalized_shape: Sequence[int],
    weight: TensorProxy | None = None,
    bias: TensorProxy | None = None,
    eps: float = 1e-5,
) -> Traced:
    return _trailing(a, normalized_shape, CONTIGUOUS, centred=True).trace(a, weight, bias, eps)


@rule(ltorch.rms_norm)
def _rms_norm(
    a: TensorProxy, normalized_shape: Sequence[int], weight: TensorProxy | None = None, eps: float | None = None
) -> Traced:
    eps = torch.finfo(torch.promote_types(dtype_of(a), torch.float32)).eps if eps is None else eps
    return _trailing(a, normalized_shape, SUGGESTED, centred=False).trace(a, weight, None, eps)


@rule(ltorch.group_norm)
def _group_norm(
    a: TensorProxy,
    num_groups: int,
    weight: TensorProxy | None = None,
    bias: TensorProxy | None = None,
    eps: float = 1e-5,
) -> Traced:
    batch, channels, *positions = shape_of(a)
    shape = (batch, num_groups, channels // num_groups, *positions)
    inner = tuple(range(3, len(shape)))
    layout = SUGGESTED if device_of(a).type == "cpu" else CONTIGUOUS
    return _Norm(shape, (2, *inner), (0, *inner), layout).trace(a, weight, bias, eps)


def _with_updates(result: TensorProxy, updates: Sequence[tuple[TensorProxy, TensorProxy]]) -> TensorProxy:
    for target, value in updates:
        prims.copy_(cast(value, target.dtype), target, grad_enabled=False)
    return prims.shallow_copy(result)


# Autodiff moves to the backward whatever a rule's result does not depend on, so the writes ride along with it.
with_updates = Symbol("with_updates", meta=_with_updates, id="thunder_fuser.with_updates")


def _is_for_cudnn(a: TensorProxy, weight: TensorProxy | None, bias: TensorProxy | None, training: bool) -> bool:
    """Whether eager hands this batch norm to cuDNN, which lays its result out differently from torch's own kernel."""
    if weight is None or bias is None or a.ndim < 3 or not torch.backends.cudnn.enabled:
        return False
    has_dtypes = dtype_of(a) != torch.bfloat16 and dtype_of(weight) not in NARROW_FLOATS
    return has_dtypes and a.shape[0] <= _MAX_CUDNN_BATCH[bool(training)]


@rule(ltorch.batch_norm)
def _batch_norm(
    a: TensorProxy,
    running_mean: TensorProxy | None = None,
    running_var: TensorProxy | None = None,
    weight: TensorProxy | None = None,
    bias: TensorProxy | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    shared = (0, *range(2, a.ndim))
    keeps_strides = device_of(a).type == "cuda" and not _is_for_cudnn(a, weight, bias, training)
    norm = _Norm(shape_of(a), shared, shared, PRESERVED if keeps_strides else SUGGESTED)
    return _tracking(norm, a, running_mean, running_var, weight, bias, training, momentum, eps)


@rule(ltorch.instance_norm)
def _instance_norm(
    a: TensorProxy,
    running_mean: TensorProxy | None = None,
    running_var: TensorProxy | None = None,
    weight: TensorProxy | None = None,
    bias: TensorProxy | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    shared = (0, *range(2, a.ndim))
    norm = _Norm(shape_of(a), shared[1:] if use_input_stats else shared, shared, CONTIGUOUS)
    return _tracking(norm, a, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _tracking(
    norm: _Norm,
    a: TensorProxy,
    running_mean: TensorProxy | None,
    running_var: TensorProxy | None,
    weight: TensorProxy | None,
    bias: TensorProxy | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Traced:
    """A norm that updates its running statistics while training, and otherwise uses them."""
    updates = []

    def own_statistics(x: TensorProxy) -> tuple[TensorProxy, TensorProxy | None]:
        variance, mean = norm.statistics(x)
        unbiased = norm.count / (norm.count - 1)
        for running, own, factor in ((running_mean, mean, 1.0), (running_var, variance, unbiased)):
            if running is not None and own is not None:
                batch = own if 0 in norm.axes else total(own, (0,)) * (1 / norm.shape[0])
                updates.append((running, wide(running) * (1.0 - momentum) + batch * (momentum * factor)))
        return variance, mean

    def running_statistics(x: TensorProxy) -> tuple[TensorProxy, TensorProxy]:
        return cast(running_var, x.dtype), cast(running_mean, x.dtype)

    statistics = own_statistics if training else running_statistics
    result, backward = norm.trace(a, weight, bias, eps, statistics, constant_statistics=not training)
    return (with_updates(result, updates) if updates else result), backward
