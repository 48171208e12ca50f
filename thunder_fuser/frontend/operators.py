"""Symbols of our own that run as plain Python calls, outside any region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.core.symbol import Symbol
from thunder.extend import OperatorExecutor

# Thunder leaves a symbol alone once it has an executor. This one is never listed or registered.
_OWNER = OperatorExecutor("thunder_fuser_operators")


def operator(name: str, meta: Callable[..., Any], run: Callable[..., Any]) -> Symbol:
    return _OWNER.register_operator(name, meta=meta, fn=run)
