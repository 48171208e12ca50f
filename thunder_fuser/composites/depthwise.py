"""Short convolutions with one filter for each channel. They are bound by memory, so fusing them beats cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from ..indexing.sizes import lower
from .parsing import composite_of_parsed, per_axis
from .shaping import along, laid_out_like, summed
from .sliding import Sliding, added_back, broadcast_to_taps, sliding, tap_axes, taps, taps_in, windowed
from .table import Differentiable, Gradients, are_alike
from .values import Traced

# The backward may compute so short a filter again, for an activation's gradient. That squares the taps.
_MAX_RECOMPUTED_TAPS = 4


def is_worth_fusing(windows: Sequence[Sliding]) -> bool:
    """Each tap costs a few instructions for each element, and the weight's gradient a reduction."""
    return all(w.size <= (8 if len(windows) == 1 else 3) and w.stride <= 2 for w in windows)


def _depthwise(a: Traced, weight: Traced, bias: Traced | None, windows: Sequence[Sliding]) -> Differentiable:
    x, channels, count, axis = a.widened(), weight.shape[0], taps_in(windows), windows[0].axis - 1
    others = [other for other in range(a.ndim) if other != axis]
    filters = weight.widened().reshape((channels, *weight.shape[2:]))
    table = filters.reshape((channels, count))
    weights = [table.narrow(1, tap, 1).reshape((channels,)) for tap in range(count)]

    def filtered(values: Sequence[Traced]) -> Traced:
        return summed(value * along(factor, axis, value.shape) for value, factor in zip(values, weights, strict=True))

    if count <= _MAX_RECOMPUTED_TAPS:
        value = filtered(list(taps(x, windows)))
    else:  # The result of a reduction is saved.
        patches, within = windowed(x, windows), range(a.ndim, a.ndim + len(windows))
        value = (patches * filters.broadcast(patches.shape, (axis, *within))).sum(within)
    value = value if bias is None else value + along(bias.widened(), axis, value.shape)

    def backward(g: Traced) -> Gradients:
        dy = g.widened()
        if all(w.stride == 1 for w in windows):
            # Both gradients run over the input's positions and read the same shifts of `dy`, so they share a kernel.
            shifts = list(taps(dy, [w.transposed() for w in windows]))[::-1]
            dx, products = filtered(shifts), [x * shift for shift in shifts]
        else:
            each = broadcast_to_taps(dy, windows)
            dx = added_back(each * filters.broadcast(each.shape, (axis, *tap_axes(windows))), windows)
            products = [dy * tap for tap in taps(x, windows)]
        first, *rest = (product.sum(others).reshape((channels, 1)) for product in products)
        yield a, laid_out_like(dx.to(a.dtype), a)
        yield weight, (first.apply("cat", *rest, axis=1) if rest else first).reshape(weight.shape)
        if bias is not None:
            yield bias, summed(part.sum(others) for part in _cut_to_input(dy, windows[-1]))

    result = value.to(a.dtype)
    return laid_out_like(result, a) if a.ndim == 4 else result.laid_out(), backward


def _cut_to_input(dy: Traced, w: Sliding) -> list[Traced]:
    """A causal filter has more results than inputs. The sum of as many as there are inputs joins the others' kernel."""
    if lower(w.count - w.length) <= 0:
        return [dy]
    return [dy.narrow(w.axis, 0, w.length), dy.narrow(w.axis, w.length, w.count - w.length)]


def _windows(a: Traced, size: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Sliding] | None:
    rank = len(size)
    if padding != "same":
        return sliding(a.shape, rank, size, stride, 0 if padding == "valid" else padding, dilation)
    windows = sliding(a.shape, rank, size, stride, 0, 1) if per_axis(stride, rank) == (1,) * rank else None
    spacings = per_axis(dilation, rank)
    if not windows or not spacings or min(spacings) < 1:
        return None
    pairs = zip(windows, spacings, strict=True)
    return [replace(w, count=w.length, dilation=spacing, before=(w.size - 1) * spacing // 2) for w, spacing in pairs]


def _define(rank: int, function: Callable[..., Any]) -> None:
    def parsed(
        input: Traced,
        weight: Traced,
        bias: Traced | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> tuple[Traced, Traced, Traced | None, list[Sliding]] | None:
        if not are_alike(input, weight, bias) or input.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2:
            return None
        is_depthwise = weight.shape[1] == 1 and groups == weight.shape[0] == input.shape[-rank - 1]
        if not is_depthwise or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        windows = _windows(input, tuple(map(int, weight.shape[2:])), stride, padding, dilation)
        return (input, weight, bias, windows) if windows and is_worth_fusing(windows) else None

    composite_of_parsed(parsed, _depthwise, function)


_define(1, F.conv1d)
_define(2, F.conv2d)
