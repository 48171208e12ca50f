"""The parts of the key in `x[key]`."""

from __future__ import annotations

from typing import Any

import torch
from thunder.core.proxies import TensorProxy

from ..proxies import dtype_of


def has_scalar_tensor(key: object) -> bool:
    return any(map(_is_scalar_tensor, parts_of(key)))


def parts_of(key: object) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_scalar_tensor(part: object) -> bool:
    return isinstance(part, TensorProxy) and part.ndim == 0 and dtype_of(part) != torch.bool
