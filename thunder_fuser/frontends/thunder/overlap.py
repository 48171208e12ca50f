"""Finds the inputs that share memory with one that a trace writes, so that their reads and writes keep their order."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import thunder
import torch
from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx

# A key in Thunder's cache info. A trace is used only for the value that it was made with.
CACHE_KEY = "thunder_fuser_overlap"
NO_OVERLAP = "[]"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_overlap_checked() -> bool:
    """Whether each call of the trace that is being made will have its inputs checked."""
    return CACHE_KEY in thunder._cache_info_ctx.get({})


def overlapping_arguments(trace: TraceCtx) -> list[list[Proxy]]:
    groups = json.loads(thunder._cache_info_ctx.get({}).get(CACHE_KEY, NO_OVERLAP))
    return [[trace.args[position] for position in group] for group in groups]


def overlaps(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of each run of tensors whose ranges of addresses meet."""
    ranges = sorted(
        (x.data_ptr(), _extent(x), position)
        for position, x in enumerate(inputs)
        if type(x) in _PLAIN and x.layout is torch.strided and x.numel()
    )
    runs: list[list[int]] = []
    end = 0
    for start, extent, position in ranges:
        if start >= end:
            runs.append([])
        runs[-1].append(position)
        end = max(end, start + extent)
    return sorted(sorted(run) for run in runs if len(run) > 1)


def _extent(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize
