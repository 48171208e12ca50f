"""The keys of `x[key]` that Thunder's decomposition reads otherwise than eager."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from thunder import clang
from thunder.core.proxies import TensorProxy

from .executor_list import is_listed
from .proxies import dtype_of


def install() -> None:
    clang.getitem = _as_in_eager(clang.getitem)


def has_scalar_tensor(key: object) -> bool:
    return any(map(_is_scalar_tensor, _parts(key)))


def _parts(key: object) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_scalar_tensor(part: object) -> bool:
    return isinstance(part, TensorProxy) and part.ndim == 0 and dtype_of(part) != torch.bool


def _is_mask(part: object) -> bool:
    """Of those that Thunder would take for positions."""
    if isinstance(part, list | tuple):
        return bool(part) and all(type(item) is bool for item in part)
    return type(part) is bool or (isinstance(part, TensorProxy) and dtype_of(part) == torch.uint8)


def _as_in_eager(getitem: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    @wraps(getitem)
    def index(a: TensorProxy, key: Any) -> TensorProxy:
        if not is_listed():
            return getitem(a, key)
        parts = _parts(key)
        if any(map(_is_mask, parts)):
            raise NotImplementedError("Thunder cannot index with a bool, a list of bools or a uint8 mask")
        if sum(isinstance(part, TensorProxy | list | tuple) for part in parts) > 1 and has_scalar_tensor(key):
            # To eager it is a number, so it has no say in where the other indices' axes go.
            at = next(at for at, part in enumerate(parts) if _is_scalar_tensor(part))
            skeleton = [
                part if n == at or part is ... else slice(None) for n, part in enumerate(parts) if part is not None
            ]
            return index(getitem(a, tuple(skeleton)), parts[:at] + parts[at + 1 :])
        return getitem(a, key)

    return index
