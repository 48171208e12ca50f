"""`F.pad` with copies of a tensor's own elements: reflected, replicated or from its other end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.sizes import divides, is_integer
from ..program.ops import CONTIGUOUS, SUGGESTED
from .parsing import composite_of_parsed
from .shaping import index_dtype, laid_out_like, padded, resized, summed
from .table import Differentiable, Gradients, is_float
from .values import Traced, where


@dataclass(frozen=True)
class _Border:
    """`before` and `after` new elements at the ends of an axis of `length`."""

    mode: str
    axis: int
    length: int
    before: int
    after: int

    @property
    def _total(self) -> int:
        return self.before + self.length + self.after

    def _sides(self) -> list[tuple[int, int, int]]:
        """For both ends, the start of the copy in the result, its width, and the start of what it copies."""
        length, before, after = self.length, self.before, self.after
        starts = {"reflect": (1, length - 1 - after), "replicate": (0, length - 1), "circular": (length - before, 0)}
        return list(zip((0, before + length), (before, after), starts[self.mode], strict=True))

    def forward(self, x: Traced) -> Traced:
        """One load at a computed index is the least work, unless the rows can be written in whole vectors."""
        if self.axis < x.ndim - 1 or not divides(4, self._total):
            return x.apply("take", self._sources(x), axis=self.axis)
        left, right = ([self._copy(x, width, source)] if width else [] for _, width, source in self._sides())
        pieces: list[Traced] = [*left, x, *right]
        first, *rest = pieces
        return first.apply("cat", *rest, axis=self.axis)

    def _sources(self, beside: Traced) -> Traced:
        at, last = beside.arange(self._total, index_dtype(self._total)) - self.before, self.length - 1
        if self.mode == "reflect":
            return last - (last - at.abs()).abs()
        if self.mode == "replicate":
            return at.maximum(0).minimum(last)
        return where(at < 0, at + self.length, where(at > last, at - self.length, at))

    def _copy(self, x: Traced, width: int, source: int) -> Traced:
        if self.mode == "replicate":
            return x.narrow(self.axis, source, 1).broadcast(resized(x.shape, self.axis, width))
        return self._mirrored(x.narrow(self.axis, source, width))

    def _mirrored(self, part: Traced) -> Traced:
        return part.apply("flip", axes=(self.axis,)) if self.mode == "reflect" else part

    def backward(self, g: Traced) -> Traced:
        axis, terms = self.axis, [g.narrow(self.axis, self.before, self.length)]
        for start, width, source in self._sides():
            if width:
                part = self._mirrored(g.narrow(axis, start, width))
                if self.mode == "replicate":
                    part = part.sum_to(resized(g.shape, axis, 1))
                terms.append(padded(part, {axis: (source, self.length - source - part.shape[axis])}))
        return summed(terms)


def _bordered(a: Traced, mode: str, ends: dict[int, tuple[int, int]]) -> Differentiable:
    """A negative width crops. Eager does that before it wraps around, but after it reflects or replicates."""
    crops = {axis: (min(before, 0), min(after, 0)) for axis, (before, after) in ends.items()}
    early, late = (crops, {}) if mode == "circular" else ({}, crops)
    x = padded(a, early)
    widths = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in sorted(ends.items())}
    borders = [_Border(mode, axis, x.shape[axis], *pair) for axis, pair in widths.items() if any(pair)]
    for border in reversed(borders):  # An index that is taken inside a branch of the `cat` would differ between lanes.
        x = border.forward(x)

    def uncropped(x: Traced, cuts: dict[int, tuple[int, int]]) -> Traced:
        return padded(x, {axis: (-before, -after) for axis, (before, after) in cuts.items()})

    def backward(g: Traced) -> Gradients:
        dx = uncropped(g.widened(), late)
        for border in borders:
            dx = border.backward(dx)
        return [(a, laid_out_like(uncropped(dx, early).to(a.dtype), g))]

    keeps_format = a.device.type == "cpu" and mode != "circular" and a.ndim == len(ends) + 2
    return padded(x, late).clone().laid_out(SUGGESTED if keeps_format else CONTIGUOUS, a), backward


def _fits(mode: str, length: int, before: int, after: int) -> bool:
    if mode == "replicate":
        return before + length + after > 0
    kept = length + min(before, 0) + min(after, 0)
    widest = kept if mode == "circular" else length - 1
    return kept > 0 and before <= widest and after <= widest


def _parsed(
    input: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> tuple[Traced, str, dict[int, tuple[int, int]]] | None:
    if mode not in ("reflect", "replicate", "circular") or not is_float(input) or value not in (None, 0):
        return None
    if not isinstance(pad, Sequence) or len(pad) not in (2, 4, 6) or input.ndim - len(pad) // 2 not in (1, 2):
        return None
    ends = {input.ndim - 1 - at // 2: (pad[at], pad[at + 1]) for at in range(0, len(pad), 2)}
    is_valid = all(map(is_integer, pad)) and all(_fits(mode, input.shape[axis], *pair) for axis, pair in ends.items())
    return (input, mode, ends) if is_valid else None


composite_of_parsed(_parsed, _bordered, F.pad, torch._C._nn.pad)  # Dynamo's graph calls the second.
