"""The user's source line behind a symbol."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol, BoundSymbolTag
from torch import fx

from ...program.sources import users_frame, with_text
from ...program.statements import Source

_ASSIGNMENT = re.compile(r"\s*(\w+)\b")


@dataclass(frozen=True)
class SourceTag:
    """Autodiff puts all of the backward at the return statement, but a gradient inherits its op's tags."""

    source: Source
    depth: int  # The line inside an `autograd.Function` says more than the line that applies it.


def position_of(bsym: BoundSymbol) -> Source | None:
    line = bsym.source_positions and bsym.source_positions.lineno
    return (bsym.source_filename, line) if bsym.source_filename and line else None


def source_of(bsym: BoundSymbol) -> Source | None:
    if tags := [tag for tag in bsym.tags if isinstance(tag, SourceTag)]:
        return max(tags, key=lambda tag: (tag.depth, tag.source)).source
    return None if BoundSymbolTag.BACKWARD in bsym.tags else position_of(bsym)


def at_line(source: Source) -> str:
    """The end of a message's clause, as in " at net.py:7 (`y = f(x)`)"."""
    file, line, text = with_text(source)
    return f" at {file}:{line}" + (f" (`{text}`)" if text else "")


class GeneratedLines:
    """Under thunderfx, Thunder sees only code that FX generated, and the FX nodes know the user's lines."""

    def __init__(self, compiled: object) -> None:
        modules = compiled.modules() if isinstance(compiled, fx.GraphModule) else ()
        self._stacks = {
            (code.co_filename, node.name): node.meta.get("stack_trace") or ""
            for module in modules
            if isinstance(module, fx.GraphModule) and (code := getattr(module.forward, "__code__", None))
            for node in module.graph.nodes
        }

    def users_source(self, source: Source) -> Source:
        assigned = _ASSIGNMENT.match(linecache.getline(*source)) if self._stacks else None
        return (assigned and users_frame(self._stacks.get((source[0], assigned[1]), ""))) or source
