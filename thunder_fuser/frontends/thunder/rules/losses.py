"""Cross entropy: one read of the logits forward, and a pointwise backward on them and two numbers a row."""

from __future__ import annotations

from typing import Any

import thunder.torch as ltorch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy

from ..layouts import laid_out
from ..proxies import dtype_of, shape_of
from .normalization import shifted_exponentials
from .table import Gradients, Traced, cast, is_float, one_hot, reshape, rule, spread, total, where, wide

_IGNORE_INDEX = -100


class _Labels:
    """The class of each row of `x`, its weight, and the reduction of the rows."""

    def __init__(
        self, x: TensorProxy, target: TensorProxy, weight: TensorProxy | None, ignore_index: int, reduction: str
    ) -> None:
        self.axis = 1 if x.ndim > 1 else 0
        self._x, self._reduction = x, reduction
        self._rows = tuple(range(target.ndim))
        target = cast(target, dtypes.int64)
        self._counts = prims.ne(target, ignore_index)
        self._classes = prims.where(self._counts, target, 0)
        self.class_weights = None if weight is None else cast(weight, x.dtype)
        self._weights = None
        if self.class_weights is not None:
            self._weights = reshape(prims.take(self.class_weights, self._classes.reshape(-1), 0), target.shape)
        if reduction == "mean":
            counted = cast(self._counts, x.dtype) if self._weights is None else self._masked(self._weights)
            self._denominator = total(counted, self._rows)

    def _masked(self, rows: TensorProxy) -> TensorProxy:
        return where(self._counts, rows, 0.0)

    def weigh(self, rows: TensorProxy) -> TensorProxy:
        return rows if self._weights is None else rows * self._weights

    def pick(self, a: TensorProxy) -> TensorProxy:
        """Each row's element for its class. The gather reports a class that is out of range."""
        shape = tuple(1 if axis == self.axis else size for axis, size in enumerate(a.shape))
        return reshape(wide(prims.gather(a, reshape(self._classes, shape), self.axis)), self._classes.shape)

    def across_classes(self, rows: TensorProxy) -> TensorProxy:
        return spread(rows, self._x.shape, (self.axis,))

    def across_rows(self, classes: TensorProxy) -> TensorProxy:
        return prims.broadcast_in_dim(classes, self._x.shape, (self.axis,))

    def place(self, rows: TensorProxy) -> TensorProxy:
        """Each row's value at its class, and zero elsewhere."""
        return one_hot(self.across_classes(self._classes), self.across_classes(rows), self.axis)

    def reduce(self, rows: TensorProxy) -> TensorProxy:
        if self._reduction == "none":
            return self._masked(rows)
        summed = total(self._masked(rows), self._rows)
        return summed / self._denominator if self._reduction == "mean" else summed

    def row_gradients(self, g: TensorProxy) -> TensorProxy:
        return self._masked(wide(g) / self._denominator if self._reduction == "mean" else wide(g))


def _has_classes(a: TensorProxy, target: TensorProxy, *args: Any, **kwargs: Any) -> bool:
    return is_float(a) and a.ndim > 0 and not dtype_of(target).is_floating_point


@rule(ltorch.cross_entropy, applies=_has_classes)
def _cross_entropy(
    a: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None = None,
    size_average: None = None,
    ignore_index: int = _IGNORE_INDEX,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Traced:
    x = wide(a)
    labels = _Labels(x, target, weight, ignore_index, reduction)
    peak, shifted, _, sums = shifted_exponentials(x, labels.axis)
    log_sums = prims.log(sums)
    losses = labels.weigh(log_sums - (labels.pick(a) - peak))
    share = label_smoothing / shape_of(a)[labels.axis]  # What smoothing gives to each class.
    if label_smoothing:
        by_class = None if labels.class_weights is None else labels.across_rows(labels.class_weights)
        all_weights = shape_of(a)[labels.axis] if labels.class_weights is None else total(labels.class_weights, (0,))
        weighted_sums = total(x if by_class is None else x * by_class, (labels.axis,))
        losses = losses * (1.0 - label_smoothing) + ((log_sums + peak) * all_weights - weighted_sums) * share

    def backward(g: TensorProxy) -> Gradients:
        rows = labels.row_gradients(g)
        probabilities = prims.exp(shifted - labels.across_classes(log_sums))
        if not label_smoothing:
            rows = labels.weigh(rows)
            return [(a, probabilities * labels.across_classes(rows) - labels.place(rows))]
        hard, soft = labels.weigh(rows) * (1.0 - label_smoothing), rows * share
        everywhere = labels.across_classes(soft) if by_class is None else labels.across_classes(soft) * by_class
        return [(a, probabilities * labels.across_classes(hard + soft * all_weights) - labels.place(hard) - everywhere)]

    return laid_out(cast(labels.reduce(losses), a.dtype)), backward


@rule(ltorch.nll_loss, applies=_has_classes)
def _nll_loss(
    a: TensorProxy,
    target: TensorProxy,
    weight: TensorProxy | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Traced:
    labels = _Labels(wide(a), target, weight, _IGNORE_INDEX if ignore_index is None else ignore_index, reduction)
    result = laid_out(cast(labels.reduce(-labels.weigh(labels.pick(a))), a.dtype))
    return result, lambda g: [(a, labels.place(-labels.weigh(labels.row_gradients(g))))]
