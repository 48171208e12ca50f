"""Cross entropy: one read of the logits forward, and a pointwise backward on them and two numbers a row."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from .normalization import shifted_exponentials
from .table import Differentiable, Gradients, composite, is_float
from .values import Traced, one_hot, where

_IGNORE_INDEX = -100


class _Labels:
    """The class of each row of `x`, its weight, and the reduction of the rows."""

    def __init__(self, x: Traced, target: Traced, weight: Traced | None, ignore_index: int, reduction: str) -> None:
        self.axis = 1 if x.ndim > 1 else 0
        self._x, self._reduction = x, reduction
        self._rows = tuple(range(target.ndim))
        target = target.to(torch.int64)
        self._is_counted = target.ne(ignore_index)
        self._classes = where(self._is_counted, target, 0)
        self.class_weights = None if weight is None else weight.to(x.dtype)
        self._weights = None if self.class_weights is None else self.class_weights.apply("take", self._classes, axis=0)
        counted = self._is_counted.to(x.dtype) if self._weights is None else self._masked(self._weights)
        self._denominator = counted.sum(self._rows)  # A mean divides by it.

    def _masked(self, rows: Traced) -> Traced:
        return where(self._is_counted, rows, 0.0)

    def weigh(self, rows: Traced) -> Traced:
        return rows if self._weights is None else rows * self._weights

    def pick(self, a: Traced) -> Traced:
        """Each row's element for its class. The gather reports a class that is out of range."""
        shape = tuple(1 if axis == self.axis else size for axis, size in enumerate(a.shape))
        return a.apply("gather", self._classes.reshape(shape), axis=self.axis).widened().reshape(self._classes.shape)

    def across_classes(self, rows: Traced) -> Traced:
        return rows.broadcast_along((self.axis,), self._x.shape)

    def across_rows(self, classes: Traced) -> Traced:
        return classes.broadcast(self._x.shape, (self.axis,))

    def place(self, rows: Traced) -> Traced:
        """Each row's value at its class, and zero elsewhere."""
        return one_hot(self.across_classes(self._classes), self.across_classes(rows), self.axis)

    def reduce(self, rows: Traced) -> Traced:
        if self._reduction == "none":
            return self._masked(rows)
        summed = self._masked(rows).sum(self._rows)
        return summed / self._denominator if self._reduction == "mean" else summed

    def row_gradients(self, g: Traced) -> Traced:
        return self._masked(g.widened() / self._denominator if self._reduction == "mean" else g.widened())


def _has_classes(a: Traced, target: Traced, *args: Any, **kwargs: Any) -> bool:
    is_deprecated = "elementwise_mean" in (arg for arg in (*args, *kwargs.values()) if isinstance(arg, str))
    return is_float(a) and a.ndim > 0 and not target.dtype.is_floating_point and not is_deprecated


@composite(F.cross_entropy, applies=_has_classes)
def _cross_entropy(
    a: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: None = None,
    ignore_index: int = _IGNORE_INDEX,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Differentiable:
    x = a.widened()
    labels = _Labels(x, target, weight, ignore_index, reduction)
    peak, shifted, _, sums = shifted_exponentials(x, labels.axis)
    log_sums = sums.log()
    losses = labels.weigh(log_sums - (labels.pick(a) - peak))
    share = label_smoothing / a.shape[labels.axis]  # What smoothing gives to each class.
    if label_smoothing:
        by_class = None if labels.class_weights is None else labels.across_rows(labels.class_weights)
        all_weights = a.shape[labels.axis] if labels.class_weights is None else labels.class_weights.sum((0,))
        weighted_sums = (x if by_class is None else x * by_class).sum((labels.axis,))
        losses = losses * (1.0 - label_smoothing) + ((log_sums + peak) * all_weights - weighted_sums) * share

    def backward(g: Traced) -> Gradients:
        rows = labels.row_gradients(g)
        probabilities = (shifted - labels.across_classes(log_sums)).exp()
        if not label_smoothing:
            rows = labels.weigh(rows)
            return [(a, probabilities * labels.across_classes(rows) - labels.place(rows))]
        hard, soft = labels.weigh(rows) * (1.0 - label_smoothing), rows * share
        everywhere = labels.across_classes(soft) if by_class is None else labels.across_classes(soft) * by_class
        return [(a, probabilities * labels.across_classes(hard + soft * all_weights) - labels.place(hard) - everywhere)]

    return labels.reduce(losses).to(a.dtype).laid_out(), backward


@composite(F.nll_loss, applies=_has_classes)
def _nll_loss(
    a: Traced,
    target: Traced,
    weight: Traced | None = None,
    size_average: None = None,
    ignore_index: int = _IGNORE_INDEX,
    reduce: None = None,
    reduction: str = "mean",
) -> Differentiable:
    labels = _Labels(a.widened(), target, weight, ignore_index, reduction)
    result = labels.reduce(-labels.weigh(labels.pick(a))).to(a.dtype).laid_out()
    return result, lambda g: [(a, labels.place(-labels.weigh(labels.row_gradients(g))))]
