"""`check_nans` at the two ends of compiled code: it says which NaNs were given to it, and which a library call made."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..debug_options import debug_entries
from ..program.sources import Line, Producer
from ..runtime.errors import FusionError
from .comparing import first_nan, has_nan

_entry = threading.local()


def checks_nans(own: Any) -> bool:
    """`own` is the function's `DebugOptions`."""
    return (debug := debug_entries(own)) is not None and debug.check_nans


def note_inputs(inputs: Iterable[Any]) -> bool:
    """Called as a compiled forward or backward begins. Returns whether it is given a NaN."""
    _entry.nan = next((f"{x.dtype} of shape {list(x.shape)}" for _, x in _with_nans(inputs)), None)
    return _entry.nan is not None


def check_results(subject: str, results: Iterable[Any], cause: Callable[[int], str]) -> None:
    """Raises for a NaN that no fusion has met. `cause` takes the result's position."""
    for position, x in _with_nans(results):
        where = f"element {list(first_nan(x))} of shape {list(x.shape)}"
        raise FusionError(f"{subject} returns a NaN, at {where}. It {cause(position)}")


def cause_of(producer: Producer) -> str:
    if producer.is_fused:
        return "comes from an earlier op that ran unchecked." + quoted(producer.line)
    if producer.name is None:
        return "came from outside the compiled code."
    if outside := getattr(_entry, "nan", None):
        cause = f"came through the library call {producer.name}, most likely from outside the compiled code"
        return f"{cause}: a {outside} had a NaN on entry.{quoted(producer.line)}"
    earlier = f", or from {' or '.join(producer.after)} before it" if producer.after else ""
    return f"came from the library call {producer.name}{earlier}.{quoted(producer.line)}"


def quoted(line: Line | None) -> str:
    return "\n  {}:{}: {}".format(*line) if line else ""


def _with_nans(values: Iterable[Any]) -> Iterator[tuple[int, Tensor]]:
    return ((position, x) for position, x in enumerate(values) if _is_readable(x) and has_nan(x))


def _is_readable(x: Any) -> bool:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return False
    if x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    try:  # FSDP frees the memory of parameters that are not in use.
        return x.untyped_storage().nbytes() > 0
    except RuntimeError:  # It is a wrapper of `torch.func`.
        return False
