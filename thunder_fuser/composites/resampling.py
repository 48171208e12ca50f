"""`F.interpolate`, one axis after another. Each gradient visits the few results that read an element."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.sizes import is_integer, is_static, known_equal
from ..program.ops import SUGGESTED
from .adaptive_pooling import adaptive_average
from .parsing import composite_of_parsed
from .shaping import along, laid_out_like, padded, resized, summed
from .sliding import Sliding, added_back, broadcast_to_taps, taps, windowed
from .table import Differentiable, Gradients, is_float
from .values import Traced, where

_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}  # By the rank of the input.
_CUBIC = -0.75  # The slope of the cubic filter at a distance of 1.
# Float32 finds any position along an axis of this length to within the slack.
_LONGEST, _SLACK = 2**18, 0.125
_MAX_WRITTEN_OUT = 8  # The terms of a gradient along one axis. Several axes multiply them.


def _weights(width: int, t: Any) -> list[Any]:
    """The weights of a filter's 2 or 4 taps, for a point at `t` from the tap before it. `t` may be a tensor."""
    if width == 2:
        return [1 - t, t]

    def near(distance: Any) -> Any:
        return 1 + distance * distance * (distance * (_CUBIC + 2) - (_CUBIC + 3))

    u = 1 - t
    return [t * u * u * _CUBIC, near(t), near(u), u * t * t * _CUBIC]


@dataclass(frozen=True)
class _Resampling:
    """Takes one axis from `length` to `count` elements, for any two sizes."""

    axis: int
    length: int
    count: int
    width: int  # How many elements each result reads.
    is_centred: bool  # An element stands for the middle of its cell, and not for its start.
    step: float  # The distance between two results, in elements.
    density: int  # How many results may read one element, at most.

    def forward(self, x: Traced) -> Traced:
        sources = self._sources(x.arange(self.count, torch.int32), x.dtype)
        return summed(_weighted(x.apply("take", index, axis=self.axis), weight, self.axis) for index, weight in sources)

    def backward(self, g: Traced) -> Traced:
        """Each element tries a run of results, and takes from those whose own sources name it."""
        table, axis = (self.length, self.density), self.axis
        elements = g.arange(self.length, torch.int32)
        results = along(self._first_reader(elements), 0, table) + g.arange(self.density, torch.int32)
        is_reader, weight = self._share(results, along(elements, 0, table), g.dtype)
        dy = _weighted(g.apply("take", results.minimum(self.count - 1), axis=axis), weight, axis)
        return where(along(is_reader & (results < self.count), axis, dy.shape), dy, 0.0).sum((axis + 1,))

    def _share(self, results: Traced, elements: Traced, dtype: torch.dtype) -> tuple[Traced, Traced | None]:
        """Whether each result reads its element, and with what weight."""
        if self.width == 2:
            weight = 1 - (self._points(results, dtype).minimum(self.length - 1) - elements.to(dtype)).abs()
            return weight > 0.0, weight
        sources = self._sources(results, dtype)
        if self.width == 1:
            return sources[0][0].eq(elements), None
        total = summed(where(index.eq(elements), weight, 0.0) for index, weight in sources)
        return total.ne(0.0), total

    def _points(self, results: Traced, dtype: torch.dtype) -> Traced:
        """Where the results lie among the elements. It rounds where eager does, and so finds the same elements."""
        at = results.to(torch.float32 if self.width == 1 else dtype)
        at = (at + 0.5 if self.is_centred else at) * self.step
        if self.width == 1 or not self.is_centred:
            return at
        return (at - 0.5).maximum(0.0) if self.width == 2 else at - 0.5

    def _sources(self, results: Traced, dtype: torch.dtype) -> list[tuple[Traced, Any]]:
        """The index and the weight of each tap."""
        at = self._points(results, dtype)
        if self.width == 1:
            return [(at.to(torch.int32).minimum(self.length - 1), None)]
        before = at.floor()
        first = before.to(torch.int32) - (self.width // 2 - 1)
        weights = _weights(self.width, at - before)
        return [((first + tap).maximum(0).minimum(self.length - 1), weight) for tap, weight in enumerate(weights)]

    def _first_reader(self, elements: Traced) -> Traced:
        if self.density >= self.count:
            return elements.zeros_like()
        half = 0.5 if self.is_centred else 0.0
        start = elements.to(torch.float32) + (0.0 if self.width == 1 else half - self.width / 2)
        return (start * (1 / self.step) - (half + _SLACK)).ceil().to(torch.int32).maximum(0)


def _weighted(x: Traced, weight: Traced | None, axis: int) -> Traced:
    return x if weight is None else x * along(weight, axis, x.shape)


@dataclass(frozen=True)
class _Enlargement(_Resampling):
    """Enlarges by a whole factor. Its taps are shifts, which load as vectors, and its weights are periodic."""

    factor: int

    def forward(self, x: Traced) -> Traced:
        axis, factor, lead = self.axis, self.factor, self.factor // 2
        if self.width > 1 and axis < x.ndim - 1:  # There one clamped index serves a whole vector.
            return super().forward(x)
        shape = resized(x.shape, axis, self.count)
        repeated = x.broadcast_along((axis + 1,), resized(x.shape, axis, self.length, factor)).reshape(shape)
        if self.width == 1:
            return repeated
        phases = x.arange(factor, torch.int32)
        offsets = (phases.to(x.dtype) + (0.5 - factor / 2)) * (1 / factor)  # From the middle of the element.
        fractions = where(phases < lead, offsets + 1.0, offsets)
        t = fractions.broadcast((self.length, factor)).reshape((self.count,))
        at, first = x.arange(self.count, torch.int32), 0
        if self.width == 2:  # Before the first element eager takes all of that, and still reads the second.
            t, first = where(at < lead, 1.0, t), min(1, self.length - 1)
        terms = []
        for tap, weight in enumerate(_weights(self.width, t), 1 - self.width // 2):
            shift = lead - tap * factor
            is_outside, edge = (at < shift, first) if shift > 0 else (at >= self.count + shift, self.length - 1)
            shifted = padded(repeated, {axis: (shift, -shift)})
            terms.append(where(is_outside, x.narrow(axis, edge, 1), shifted) * weight)
        return summed(terms)

    def backward(self, g: Traced) -> Traced:
        axis, factor = self.axis, self.factor
        before = 0 if self.width == 1 else self.width // 2 * factor - factor // 2
        windows = [Sliding(axis, self.count, self.length, self.width * factor, factor, before=before)]
        if windows[0].size > _MAX_WRITTEN_OUT:
            return windowed(g, windows).sum((g.ndim,)) if self.width == 1 else super().backward(g)
        if self.width == 1:
            return summed(taps(g, windows))
        elements, terms = g.arange(self.length, torch.int32), []
        is_first, is_last = elements.eq(0), elements.eq(self.length - 1)
        for offset, dy in enumerate(taps(g, windows), -before):
            # The weights with which this result reads the element, those before it, and those after it.
            at = (offset + 0.5) / factor - 0.5
            weights, own = _weights(self.width, at % 1), self.width // 2 - 1 - math.floor(at)
            weight = g.full(weights[own], elements.shape)
            for is_edge, clamped in ((is_first, weights[:own]), (is_last, weights[own + 1 :])):
                weight = where(is_edge, weight + sum(clamped), weight) if clamped else weight
            terms.append(dy * along(weight, axis, dy.shape))
        return summed(terms)


@dataclass(frozen=True)
class _Shrinking(_Resampling):
    """Shrinks by a whole factor, where each result is one element, or lies halfway between two."""

    factor: int

    @cached_property
    def _windows(self) -> list[Sliding]:
        skipped = (self.factor - self.width + 1) // 2 if self.is_centred else 0
        return [Sliding(self.axis, self.length, self.count, self.width, self.factor, before=-skipped)]

    def forward(self, x: Traced) -> Traced:
        return summed(tap if self.width == 1 else tap * 0.5 for tap in taps(x, self._windows))

    def backward(self, g: Traced) -> Traced:
        return added_back(broadcast_to_taps(g if self.width == 1 else g * 0.5, self._windows), self._windows)


def _whole_factor(small: int, large: int, scale: float | None) -> int | None:
    """`large // small`, if that is exact and the same in every call, and no `scale` says otherwise."""
    factor = large // small
    return factor if is_static(factor) and known_equal(small * factor, large) and scale in (None, factor) else None


def _repeats_exactly(factor: int, count: int) -> bool:
    """Whether float32 takes each multiple of `factor` to its own element, and not to just below that."""
    (step,) = struct.unpack("f", struct.pack("f", 1 / factor))
    return step * factor >= 1 - 2**-25 and count <= 2**22


def _resampling(
    axis: int, length: int, count: int, scale: float | None, mode: str, align_corners: bool
) -> _Resampling | None:
    width = {"nearest": 1, "nearest-exact": 1, "bicubic": 4}.get(mode, 2)
    if align_corners:
        cells, results = (length - 1, count - 1) if count > 1 else (0, 1)
    else:
        cells, results = length, count
    if scale is not None and not align_corners:
        step, density = 1 / scale, math.floor(width * scale + 2 * _SLACK) + 1
    else:
        step, density = cells / results, (4 * width * results + cells) // (4 * cells) + 1 if cells else count
    general = axis, length, count, width, mode != "nearest" and not align_corners, step, min(density, count)
    if not align_corners:
        if (factor := _whole_factor(length, count, scale)) and _repeats_exactly(factor, count):
            return _Enlargement(*general, factor)
        factor = _whole_factor(count, length, scale and 1 / scale)
        if factor and (width == 1 or (width == 2 and factor % 2 == 0)) and length <= 2**22:
            return _Shrinking(*general, factor)
    return _Resampling(*general) if length <= _LONGEST and count <= _LONGEST else None


def _resampled(a: Traced, steps: Sequence[_Resampling]) -> Differentiable:
    """The forward starts with the last axis, as in eager. The backward ends with it, so that lanes share the rest."""
    x = a if all(step.width == 1 for step in steps) else a.widened()
    for step in reversed(steps):
        x = step.forward(x)

    def backward(g: Traced) -> Gradients:
        dx = g.widened()
        for step in steps:
            dx = step.backward(dx)
        return [(a, laid_out_like(dx.to(a.dtype), g))]

    return x.to(a.dtype).clone().laid_out(SUGGESTED, a), backward


def _each(given: Any, rank: int) -> list[Any] | None:
    """Unlike `per_axis`, it takes floats too, and does not repeat a sequence of one number."""
    if not isinstance(given, Sequence):
        return [given] * rank
    return list(given) if len(given) == rank else None


def _scaled(length: int, scale: float) -> int:
    """A product with a factor such as 2 or 0.75 is exact, and so has a formula where `length` changes."""
    numerator, denominator = scale.as_integer_ratio()
    return length * numerator // denominator if denominator <= 1024 else math.floor(int(length) * scale)


def _counts_and_scales(lengths: Sequence[int], size: Any, scale_factor: Any) -> tuple[list[int], list[Any]] | None:
    if (size is None) == (scale_factor is None):
        return None
    if size is not None:
        counts = _each(size, len(lengths))
        return (counts, [None] * len(lengths)) if counts and all(map(is_integer, counts)) else None
    scales = _each(scale_factor, len(lengths))
    if not scales or not all(type(scale) in (int, float) and 0 < scale < math.inf for scale in scales):
        return None
    return list(map(_scaled, lengths, scales)), scales


def _parsed(
    input: Traced,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> tuple[Callable[..., Differentiable], Traced, Any] | None:
    is_mask = input.dtype == torch.uint8 and input.numel > 0 and mode in ("nearest", "nearest-exact")
    if not (is_float(input) or is_mask) or input.ndim not in _LINEAR_MODES or antialias:
        return None
    blends = mode == _LINEAR_MODES[input.ndim] or (mode == "bicubic" and input.ndim == 4)
    if not blends and (mode not in ("nearest", "nearest-exact", "area") or align_corners is not None):
        return None
    found = _counts_and_scales(input.shape[2:], size, scale_factor)
    if not found or any(count < 1 for count in found[0]) or (recompute_scale_factor and size is not None):
        return None
    if mode == "area":
        return adaptive_average, input, tuple(found[0])
    steps = []
    for axis, (count, given) in enumerate(zip(*found, strict=True), 2):
        length, scale = input.shape[axis], None if recompute_scale_factor else given
        # At these sizes some of eager's kernels ignore the scale, and others do not.
        factors = (1,) if blends else (1, 2)
        if scale and any(factor < scale < factor + 1 and count == factor * length for factor in factors):
            return None
        if not known_equal(count, length):
            steps.append(_resampling(axis, length, count, scale, mode, bool(align_corners)))
    return None if any(step is None for step in steps) else (_resampled, input, steps)


composite_of_parsed(_parsed, lambda define, *args: define(*args), F.interpolate)
