"""Symbols of our own that run as plain Python calls, outside any region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.core.symbol import BoundSymbol, Symbol
from thunder.extend import OperatorExecutor

# Thunder leaves a symbol alone once it has an executor. This one is never listed or registered.
_OWNER = OperatorExecutor("thunder_fuser_operators")


def operator(name: str, meta: Callable[..., Any], run: Callable[..., Any]) -> Symbol:
    # The name becomes a global of the trace's code, where the user's variables are locals.
    return _OWNER.register_operator(f"thunder_fuser_{name}", meta=meta, fn=run)


def is_ours(bsym: BoundSymbol) -> bool:
    return bsym.sym.executor is _OWNER
