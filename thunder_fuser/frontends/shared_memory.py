"""Which of a call's arguments lie in the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ..indexing.strides import overlapping_runs, span

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def overlaps(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of each run of tensors whose ranges of addresses meet."""
    ranges = [
        (x.data_ptr(), x.nbytes if x.is_contiguous() else span(x.shape, x.stride()) * x.itemsize, position)
        for position, x in enumerate(inputs)
        if type(x) in _PLAIN and x.layout is torch.strided
    ]
    return _runs(tuple(ranges))


@lru_cache(maxsize=16)
def _runs(ranges: tuple[tuple[int, int, int], ...]) -> list[list[int]]:
    """An optimizer gives hundreds of tensors, which lie in the same place at each step."""
    return sorted(sorted(run) for run in overlapping_runs(ranges) if len(run) > 1)
