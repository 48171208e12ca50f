"""Which of a call's arguments lie in the same memory."""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import lru_cache
from typing import Any

import torch

from ..indexing.strides import overlapping_runs, span
from ..runtime.unwrapping import PLAIN_TYPES


def written_overlaps(inputs: Sequence[Any], written: Set[int]) -> list[list[int]]:
    """The positions of each run of tensors whose ranges of addresses meet, if one of them is `written`."""
    ranges = [
        (x.data_ptr(), x.nbytes if x.is_contiguous() else span(x.shape, x.stride()) * x.itemsize, position)
        for position, x in enumerate(inputs)
        if type(x) in PLAIN_TYPES and x.layout is torch.strided
    ]
    return [run for run in _runs(tuple(ranges)) if not written.isdisjoint(run)]


@lru_cache(maxsize=16)
def _runs(ranges: tuple[tuple[int, int, int], ...]) -> list[list[int]]:
    """An optimizer gives hundreds of tensors, which lie in the same place at each step."""
    return sorted(sorted(run) for run in overlapping_runs(ranges) if len(run) > 1)
