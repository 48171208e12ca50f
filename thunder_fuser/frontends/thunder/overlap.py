"""Finds the inputs that share memory with one that a trace writes, so that their reads and writes keep their order."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx

from ...indexing.strides import overlapping_runs, span
from .internals import cache_info

# A key in Thunder's cache info. A trace is used only for the value that it was made with.
CACHE_KEY = "thunder_fuser_overlap"
NO_OVERLAP = "[]"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_overlap_checked() -> bool:
    """Whether each call of the trace that is being made will have its inputs checked."""
    return CACHE_KEY in cache_info()


def overlapping_arguments(trace: TraceCtx) -> list[list[Proxy]]:
    groups = json.loads(cache_info().get(CACHE_KEY, NO_OVERLAP))
    return [[trace.args[position] for position in group] for group in groups]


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
