"""Finds the inputs that share memory with one that a trace writes, so that their reads and writes keep their order."""

from __future__ import annotations

import json

from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx

from .internals import cache_info

# A key in Thunder's cache info. A trace is used only for the value that it was made with.
CACHE_KEY = "thunder_fuser_overlap"
NO_OVERLAP = "[]"


def is_overlap_checked() -> bool:
    """Whether each call of the trace that is being made will have its inputs checked."""
    return CACHE_KEY in cache_info()


def overlapping_arguments(trace: TraceCtx) -> list[list[Proxy]]:
    groups = json.loads(cache_info().get(CACHE_KEY, NO_OVERLAP))
    return [[trace.args[position] for position in group] for group in groups]
