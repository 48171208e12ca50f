"""The lines of the user's code behind a statement or a region."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch

from .fusion_graph import FusionGraph
from .ops import may_be_view
from .statements import Call, Op, Region, Source, Statement, Value

Line = tuple[str, int, str]  # The file, the number and the text.

_MOST_CALLS = 8
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@lru_cache(maxsize=1024)
def users_frame(stack_trace: str) -> Source | None:
    """The innermost frame of an FX node's stack trace that is not torch's own, if there is one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return next(
        (frame for frame in reversed(frames) if not frame[0].startswith(_TORCH)), frames[-1] if frames else None
    )


@dataclass(frozen=True)
class Producer:
    """What makes an input of a fusion. It has no name if the compiled code is given that input."""

    name: str | None = None
    line: Line | None = None
    is_fused: bool = False
    after: tuple[str, ...] = ()  # The library calls that feed it with no fusion in between.


@dataclass(frozen=True)
class Provenance:
    """Where a fusion comes from."""

    lines: Sequence[Line] = ()
    line_of: Mapping[int, Line] = field(default_factory=dict)  # By a node's position in the graph.
    producers: Sequence[Producer] = ()  # One for each input.
    only_saved: Sequence[int] = ()  # The positions of the outputs that only the backward needs.


def provenance_of(
    region: Region,
    lowered: FusionGraph,
    made_by: Mapping[Value, Statement],
    only_saved: Container[Value],
    locate: Callable[[Source], Source] = lambda source: source,
) -> Provenance:
    """`locate` leads from a line of generated code to the user's."""

    @cache
    def line_at(source: Source) -> Line:
        return with_text(locate(source))

    sources = {op.source for op in region.ops if op.source}
    lines = sorted(set(map(line_at, sources)))
    line_of = {at: line_at(lowered.sources[x]) for at, x in enumerate(lowered.graph.nodes) if x in lowered.sources}
    producers = [producer_of(value, made_by, line_at) for value in lowered.arguments]
    return Provenance(lines, line_of, producers, [at for at, x in enumerate(region.results) if x in only_saved])


def with_text(source: Source) -> Line:
    return *source, linecache.getline(*source).strip()


def producer_of(
    value: Value, made_by: Mapping[Value, Statement], line_at: Callable[[Source], Line] = with_text
) -> Producer:
    if (maker := _maker(value, made_by)) is None:
        return Producer()
    line = line_at(maker.source) if maker.source else None
    return Producer(maker.name, line, maker.fusible, () if maker.fusible else _calls_before(maker, made_by))


def _maker(value: Value, made_by: Mapping[Value, Statement]) -> Op | Call | None:
    """The statement that computes the elements which `value` shows."""
    maker: Any = made_by.get(value)
    while may_be_view(maker) or (isinstance(maker, Call) and maker.aliases and not maker.writes):
        maker = made_by.get(maker.inputs[maker.aliases[0][1] if isinstance(maker, Call) else 0])
    return maker


def _calls_before(call: Statement, made_by: Mapping[Value, Statement]) -> tuple[str, ...]:
    found: list[Op | Call] = []
    pending = list(call.inputs)
    while pending and len(found) < _MOST_CALLS:
        value = pending.pop()
        if value.is_float and (maker := _maker(value, made_by)) and not maker.fusible and maker not in found:
            found.append(maker)
            pending += maker.inputs
    return tuple(dict.fromkeys(maker.name for maker in found))
