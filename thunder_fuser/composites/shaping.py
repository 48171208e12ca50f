"""Small steps that the composites on images and sequences share, whether or not they have windows."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce

import torch

from ..indexing.sizes import known_equal
from ..ir.graph import Number, Shape
from ..program.ops import SUGGESTED
from .values import Traced


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(line: Traced, axis: int, shape: Shape) -> Traced:
    """Broadcasts `line` to `shape`, in which its own axes start at `axis`."""
    return line.broadcast(shape, range(axis, axis + line.ndim))


def padded(x: Traced, ends: dict[int, tuple[int, int]], fill: Number = 0) -> Traced:
    """`ends` has the widths before and after some axes. A negative one crops."""
    if all(known_equal(pair, (0, 0)) for pair in ends.values()):
        return x
    return x.apply("pad", fill, widths=[(*ends.get(axis, (0, 0)), 0) for axis in range(x.ndim)])


def summed(terms: Iterable[Traced]) -> Traced:
    return reduce(operator.add, terms)


def laid_out_like(x: Traced, image: Traced) -> Traced:
    """Channels-last if `image` is. Unlike `laid_out`, this holds in the backward too, where it saves a transpose."""
    return x.apply("clone_like", image, layout=SUGGESTED) if x.ndim == image.ndim in (4, 5) else x
