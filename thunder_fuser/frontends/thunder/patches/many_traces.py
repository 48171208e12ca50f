"""A function that has many traces: finding the right one at once, and telling the user what they cost."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx

from . import lookup
from .lookup import Lookup, on_lookup
from .registry import Patch

WARN_AT = 8  # Dynamo gives up on a function after as many compilations.
_MOST_SIGNATURES = 4096
_REMEDIES = (
    'Sizes share our kernels, but each trace takes time and memory. torch.compile(backend="thunder_fuser") '
    "traces once for all sizes. Under Thunder, pad to a few sizes, and pass a number that changes as a tensor."
)

_likely = threading.local()  # Its `entries` are those that the lookup in this thread should try first.
_warned_of_pieces: list[bool] = []  # It has an entry once a piece of thunderfx has had the warning.


class _Traces(list[Any]):
    """Thunder tries its entries in reverse, until the checks of one pass. So any order gives a right answer."""

    def __init__(self, entries: list[Any]) -> None:
        super().__init__(entries)
        self.by_signature: dict[Hashable, list[Any]] = {}
        self.has_warned = False

    def __reversed__(self) -> Iterator[Any]:
        return chain(vars(_likely).pop("entries", ()), super().__reversed__())


def _signature(argument: Any) -> Hashable:
    """What mostly tells the calls of one function apart."""
    if isinstance(argument, Tensor):
        return argument.shape if not argument.is_nested else None
    if type(argument) in (tuple, list):
        return tuple(map(_signature, argument))
    if type(argument) is dict:
        return tuple(map(_signature, argument.values()))
    return argument if type(argument) in (int, float, bool) else None


def _remembering(look_up: Lookup) -> Lookup:
    statistics, data = lookup.statistics_of(look_up), lookup.compile_data_of(look_up)

    def look_up_by_signature(*args: Any, **kwargs: Any) -> Any:
        traces = statistics().interpreter_cache
        if len(traces) < 2:
            return look_up(*args, **kwargs)
        if type(traces) is not _Traces:
            traces = statistics().interpreter_cache = _Traces(traces)
        signature = tuple(map(_signature, args)), _signature(kwargs)
        _likely.entries = known = traces.by_signature.get(signature, [])
        try:
            found = look_up(*args, **kwargs)
        finally:
            _likely.entries = ()
        if not known or known[0] is not found[0]:
            if len(traces.by_signature) < _MOST_SIGNATURES or known:
                traces.by_signature[signature] = [found[0], *(entry for entry in known if entry is not found[0])]
            if len(traces) >= WARN_AT and not traces.has_warned:
                traces.has_warned = True
                _warn(data().fn, traces)
        return found

    return look_up_by_signature


def _warn(function: Any, traces: _Traces) -> None:
    if isinstance(function, fx.GraphModule):  # Under thunderfx, all pieces of a model would say the same.
        if _warned_of_pieces:
            return
        _warned_of_pieces.append(True)
    name = getattr(function, "__name__", type(function).__name__)
    *_, before, now = None, *traces.by_signature
    cause = _difference(before, now) if before else None
    cause = cause or "its dtypes, attributes or other constants keep changing"
    warnings.warn(
        f"Thunder has traced {name} {len(traces)} times, since {cause}. {_REMEDIES}", RuntimeWarning, stacklevel=6
    )


def _difference(before: Any, now: Any) -> str | None:
    if type(before) is type(now) is tuple:
        return next(filter(None, map(_difference, before, now)), None)
    if before == now:
        return None
    if isinstance(before, torch.Size) and isinstance(now, torch.Size):
        return f"the shape of an argument keeps changing, as from {list(before)} to {list(now)}"
    return f"an argument keeps changing, as from {before} to {now}"


PATCHES = (
    Patch(
        "many_traces",
        fault="A call runs the checks of every newer trace before its own, and nothing says that traces pile up.",
        remedy="tries first the trace that last served such shapes and numbers, and warns at the eighth trace",
        hooks=(on_lookup(_remembering),),
        relies_on=lookup.RELIES_ON,
        essential=False,
    ),
)
