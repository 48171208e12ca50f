"""Elementwise functions that need more than one op, or a gradient of their own."""

from __future__ import annotations

import math

import torch

from ..ir.graph import FLOATS, NARROW_FLOATS
from .table import Differentiable, composite, is_float
from .values import Traced, elementwise, result_type, where

_MAX_POLYGAMMA_ORDER = 12  # Beyond it, zeta may underflow in float32 where its product with the factorial would not.


def _scales_in_another_dtype(a: object, b: object, *, alpha: object = 1) -> bool:
    """Eager multiplies by `alpha` after it has promoted and widened. Where that changes nothing, two ops will do."""
    if not (isinstance(a, Traced) and isinstance(b, Traced) and isinstance(alpha, int | float)) or alpha == 1:
        return False
    dtype = result_type(a, b)
    return b.dtype in FLOATS if dtype in NARROW_FLOATS else b.dtype != dtype


@composite(torch.add, applies=_scales_in_another_dtype)
def _add(a: Traced, b: Traced, *, alpha: float) -> Differentiable:
    dtype = result_type(a, b)
    result = (a.to(dtype).widened() + b.to(dtype).widened() * alpha).to(dtype)
    return result, lambda g: [(a, g), (b, g.widened() * alpha)]


@composite(torch.sub, applies=_scales_in_another_dtype)
def _sub(a: Traced, b: Traced, *, alpha: float) -> Differentiable:
    return _add(a, b, alpha=-alpha)


@composite(torch.nextafter, applies=lambda a, b: is_float(a) and is_float(b) and result_type(a, b).itemsize > 2)
def _nextafter(a: Traced, b: Traced) -> Differentiable:
    """The gradient is that of recent versions of torch. Older ones raise."""
    return a.nextafter(b), lambda g: [(a, where(a.ne(b), g, 0.0)), (b, g.zeros_like())]


def _has_small_order(n: object, a: object) -> bool:
    return type(n) is int and 0 < n <= _MAX_POLYGAMMA_ORDER and isinstance(a, Traced) and a.numel > 0


@composite(torch.polygamma, applies=_has_small_order)
def _polygamma(n: int, a: Traced) -> Differentiable:
    floating = a if is_float(a) else a.to(torch.get_default_dtype())

    def derivative(order: int) -> Traced:
        return elementwise("zeta", order + 1.0, floating.widened()) * float((-1) ** (order + 1) * math.factorial(order))

    return derivative(n).to(floating.dtype), lambda g: [(a, g.widened() * derivative(n + 1))]
