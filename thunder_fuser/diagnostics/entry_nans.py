"""For `check_nans`: whether the compiled code that runs in this thread was given a NaN."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..debug_options import debug_entries

_entry = threading.local()


def note_inputs(own: Any, inputs: Iterable[Any]) -> None:
    """Called as a compiled forward or backward begins, with the function's `DebugOptions`.

    It tells a NaN that a library call made from one that the call was given.
    """
    if (debug := debug_entries(own)) is None or not debug.check_nans:
        return
    tensors = (
        x for x in inputs if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    )
    readable = (x for x in tensors if x.is_floating_point() and _is_readable(x))
    _entry.nan = next((f"{x.dtype} of shape {list(x.shape)}" for x in readable if x.isnan().any()), None)


def given_nan() -> str | None:
    """The type of the first input that had one."""
    return getattr(_entry, "nan", None)


def _is_readable(tensor: Tensor) -> bool:
    if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    try:  # FSDP frees the memory of parameters that are not in use.
        return tensor.untyped_storage().nbytes() > 0
    except RuntimeError:  # It is a wrapper of `torch.func`.
        return False
