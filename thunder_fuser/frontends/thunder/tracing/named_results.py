"""Torch's named tuples of values and indices, whose names Thunder drops."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import torch

_NAMES = ("cummax", "cummin", "kthvalue", "max", "median", "min", "mode", "sort", "topk")
WITH_NAMED_RESULTS = frozenset(getattr(owner, name) for owner in (torch, torch.Tensor) for name in _NAMES)


class _Results(namedtuple("_Results", ("values", "indices"))):
    """A trace cannot return one of torch's own, so a jitted function's caller still gets a plain tuple."""

    def __new__(cls, *items: Any) -> Any:
        # Thunder rebuilds a tuple that is returned by calling its type with one list.
        return tuple(items[0]) if len(items) == 1 else super().__new__(cls, *items)


def with_names(trace: Callable[..., Any]) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        returned = trace(*args, **kwargs)
        return _Results(*returned) if isinstance(returned, tuple) else returned

    return named
