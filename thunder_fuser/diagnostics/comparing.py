"""Compares and masks tensors of every dtype, and finds their NaNs. ATen has few ops for float8."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir.graph import FLOAT8S


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in FLOAT8S else x


def same(a: Tensor, b: Tensor) -> Tensor:
    """As `==`, but NaN equals NaN."""
    a, b = widened(a), widened(b)
    return (a == b) | (a.isnan() & b.isnan())


def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return widened(x).masked_fill(mask, value).to(x.dtype)


def has_nan(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool(value.detach().isnan().any())


def element_at(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index of the element at this row-major position."""
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def first_nan(tensor: Tensor) -> tuple[int, ...]:
    return element_at(int(tensor.isnan().reshape(-1).to(torch.uint8).argmax()), tensor.shape)
