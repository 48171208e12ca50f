"""Tuples with named fields: torch's own, whose names Thunder drops, and any that a traced function returns."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from thunder.core.proxies import Proxy
from thunder.core.symbol import Symbol

from ..operators import operator

_numbers = itertools.count()


def with_names(function: Callable[..., Any], returned: Any) -> Any:
    """The results in torch's named tuple for the function, if it has one. An op of `torch.ops` has none."""
    may_have_names = type(returned) in (tuple, list) and inspect.isroutine(function)
    kind = getattr(torch.return_types, function.__name__, None) if may_have_names else None
    return kind(returned) if isinstance(kind, type) and kind.n_fields == len(returned) else returned  # type: ignore[attr-defined]


def has_names(value: object) -> bool:
    return isinstance(value, tuple) and (hasattr(value, "_fields") or hasattr(value, "n_fields"))


def rebuilt(kind: type, items: Sequence[Any]) -> Proxy:
    """A trace cannot print such a tuple, so a symbol makes it."""
    return _maker(kind)(*items)


@cache
def _maker(kind: type) -> Symbol:
    def make(*items: Any) -> Any:
        return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)

    return operator(f"named_tuple_{next(_numbers)}", lambda *items: Proxy(prefix="named"), make)
