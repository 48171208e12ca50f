"""The user's source lines behind a region."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable

import torch

from ...program.sources import users_frame, with_text
from ...program.statements import Source

_ASSIGNMENT = re.compile(r"\s*(\w+)\b")


class SourceLines:
    """Under thunderfx, Thunder sees only code that FX generated, and the FX nodes know the user's lines."""

    def __init__(self, compiled: object) -> None:
        nodes = compiled.graph.nodes if isinstance(compiled, torch.fx.GraphModule) else ()
        self._stacks = {node.name: node.meta.get("stack_trace") or "" for node in nodes}

    def __call__(self, sources: Iterable[Source]) -> list[tuple[str, int, str]]:
        return with_text(dict.fromkeys(map(self._user_source, sources)))

    def _user_source(self, source: Source) -> Source:
        assigned = _ASSIGNMENT.match(linecache.getline(*source)) if self._stacks else None
        return (assigned and users_frame(self._stacks.get(assigned[1], ""))) or source
