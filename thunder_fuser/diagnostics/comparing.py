"""Compares and masks tensors of every dtype. ATen has few ops for float8."""

from __future__ import annotations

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
