"""The keys of `x[key]` that Thunder reads otherwise than eager, and its empty range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder import clang
from thunder.core.proxies import IntegerProxy, TensorProxy

from ..proxies import dtype_of, is_static
from ..tracing.keys import has_scalar_tensor, is_scalar_tensor, parts_of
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


def _index_with_scalars_first(getitem: Callable[..., TensorProxy], a: TensorProxy, key: Any) -> TensorProxy:
    """To eager a tensor of rank 0 is a number, so it has no say in where the other indices' axes go."""
    parts = parts_of(key)
    if sum(isinstance(part, TensorProxy | list | tuple) for part in parts) < 2 or not has_scalar_tensor(key):
        return getitem(a, key)
    at = next(at for at, part in enumerate(parts) if is_scalar_tensor(part))
    skeleton = [part if n == at or part is ... else slice(None) for n, part in enumerate(parts) if part is not None]
    return _index_with_scalars_first(getitem, getitem(a, tuple(skeleton)), parts[:at] + parts[at + 1 :])


def _clamp_slices(getitem: Callable[..., TensorProxy], a: TensorProxy, key: Any) -> TensorProxy:
    parts = list(parts_of(key))
    axis, named = 0, sum(part is not None and part is not ... for part in parts)
    for at, part in enumerate(parts):
        if isinstance(part, slice) and 0 <= axis < a.ndim and is_static(a):
            start, stop = (0 if _is_before(bound, a.shape[axis]) else bound for bound in (part.start, part.stop))
            parts[at] = slice(start, stop, part.step)
        axis += a.ndim - named if part is ... else part is not None
    return getitem(a, tuple(parts) if isinstance(key, tuple) else parts[0])


def _is_before(bound: object, size: int) -> bool:
    return isinstance(bound, int | IntegerProxy) and bound < -size


def _arange_of_rank_one(arange: Callable[..., TensorProxy], *args: Any, **kwargs: Any) -> TensorProxy:
    result = arange(*args, **kwargs)
    return result if result.ndim else clang.full((0,), 0, device=result.device, dtype=result.dtype)


_GETITEM = ("clang/__init__.py:getitem", "torch/__init__.py:getitem")

PATCHES = (
    Patch(
        "scalar_indices",
        fault="A tensor of rank 0 among other indices moves their axes.",
        remedy="treats it as a number, as eager does",
        hooks=(Hook("thunder.clang:getitem", _index_with_scalars_first),),
        relies_on=_GETITEM,
    ),
    Patch(
        "mask_indices",
        fault="A bool, a list of bools or a `uint8` mask as an index is taken for positions.",
        remedy="raises under `thunder.jit`; thunderfx gives the op to Inductor",
        hooks=(Hook("thunder.clang:getitem", _refuse_masks),),
        relies_on=_GETITEM,
    ),
    Patch(
        "long_slices",
        fault="A negative bound before the start of its axis, as in `x[-8:]` of 5 elements, is an error.",
        remedy="clamps it, as eager does",
        hooks=(Hook("thunder.clang:getitem", _clamp_slices),),
        relies_on=_GETITEM,
    ),
    Patch(
        "empty_arange",
        fault="`arange(0)` has rank 0.",
        remedy="gives it one empty axis",
        hooks=(Hook("thunder.clang:arange", _arange_of_rank_one),),
        relies_on=("clang/__init__.py:arange", "torch/__init__.py:arange"),
    ),
)
