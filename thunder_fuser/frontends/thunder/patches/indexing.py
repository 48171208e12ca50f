"""The keys of `x[key]` that Thunder reads otherwise than eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder.core.proxies import TensorProxy

from ..proxies import dtype_of
from ..tracing.keys import parts_of
from .registry import Hook, Patch


def _is_mask(part: object) -> bool:
    """Only the masks that Thunder would take for positions count."""
    if isinstance(part, list | tuple):
        return bool(part) and all(type(item) is bool for item in part)
    return type(part) is bool or (isinstance(part, TensorProxy) and dtype_of(part) == torch.uint8)


def _refuse_masks(getitem: Callable[..., TensorProxy], a: TensorProxy, key: Any) -> TensorProxy:
    if any(map(_is_mask, parts_of(key))):
        raise NotImplementedError("Thunder cannot index with a bool, a list of bools or a uint8 mask")
    return getitem(a, key)


PATCHES = (
    Patch(
        "mask_indices",
        fault="A bool, a list of bools or a `uint8` mask as an index is taken for positions.",
        remedy="has Thunder's form raise, so that torch's definition is taken",
        hooks=(Hook("thunder.clang:getitem", _refuse_masks),),
        relies_on=("clang/__init__.py:getitem", "torch/__init__.py:getitem"),
    ),
)
