"""The lines of the user's code behind a statement or a region."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch

from .statements import Region, Source, Statement, Value

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@lru_cache(maxsize=1024)
def users_frame(stack_trace: str) -> Source | None:
    """The innermost frame of an FX node's stack trace that is not torch's own, if there is one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return next(
        (frame for frame in reversed(frames) if not frame[0].startswith(_TORCH)), frames[-1] if frames else None
    )


def sources_of(region: Region, made_by: Mapping[Value, Statement]) -> list[Source]:
    """The ops of a backward may have no line of their own, but the values that they read from the forward have."""
    origins = [*region.ops, *(made_by[value] for value in region.inputs if region.backward and value in made_by)]
    return sorted({statement.source for statement in origins if statement.source})


def with_text(sources: Iterable[Source]) -> list[tuple[str, int, str]]:
    return [(file, line, linecache.getline(file, line).strip()) for file, line in sources]
