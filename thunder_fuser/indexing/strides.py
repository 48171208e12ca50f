"""Strides, spans and the overlap of address ranges, as functions of sizes. Strides are never negative."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

Label = TypeVar("Label")


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor without gaps. `order` lists the axes from the outermost to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def same_layout(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the strides `a` and `b` put every element at the same offset."""
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last, gaps included. An empty tensor spans none."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False only if every element has an address of its own, as in an empty tensor.

    Axes that interleave count as overlapping even where no two elements collide.
    """
    last_offset = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= last_offset:
            return 0 not in shape
        last_offset += (size - 1) * stride
    return False


def ranges_meet(start_a: int, size_a: int, start_b: int, size_b: int) -> bool:
    """Whether two ranges share an address. An empty range meets nothing."""
    return size_a > 0 and size_b > 0 and -size_b < start_b - start_a < size_a


def overlapping_runs(ranges: Iterable[tuple[int, int, Label]]) -> list[list[Label]]:
    """Groups (start, size, label) triples into runs that meet directly or through other ranges.

    The runs, and the labels in each, come in order of address. A range that meets no other is a run of one, and an
    empty range is left out. Labels must be comparable, since they break ties.
    """
    runs: list[list[Label]] = []
    end = 0
    for start, size, label in sorted(ranges):
        if not size:
            continue
        if runs and start < end:
            runs[-1].append(label)
            end = max(end, start + size)
        else:
            runs.append([label])
            end = start + size
    return runs


def overlapping(ranges: Iterable[tuple[int, int, Label]]) -> set[Label]:
    """The labels of those (start, size, label) triples that meet another."""
    return {label for run in overlapping_runs(ranges) if len(run) > 1 for label in run}
