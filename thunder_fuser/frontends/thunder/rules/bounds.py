"""The gradients of `clamp`, which differ between versions of torch where the operand meets a bound.

They follow the installed torch, which is asked once for each kind of bound.
"""

from __future__ import annotations

import operator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from .table import Gradients, where


@cache
def slope_at_bound(*, is_tensor: bool) -> float:
    """Eager's gradient of `x.clamp(bound)` at `x == bound`. It was 1, and became 0 for a number, 0.5 for a tensor."""

    def measure() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(x.clamp(x.detach() if is_tensor else 0.0), x)[0].item()

    # A new thread has none of the caller's modes, such as fake tensors, inference or a checkpoint's hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()


def gradient_within_numbers(
    g: TensorProxy, a: TensorProxy, low: TensorProxy | float | None, high: TensorProxy | float | None
) -> TensorProxy:
    is_above, is_below = (operator.ge, operator.le) if slope_at_bound(is_tensor=False) else (operator.gt, operator.lt)
    sides = [compare(a, _like(a, bound)) for compare, bound in ((is_above, low), (is_below, high)) if bound is not None]
    return where(reduce(operator.and_, sides), g, 0.0)


def _like(a: TensorProxy, bound: TensorProxy | float) -> TensorProxy:
    """Eager rounds a number to the operand's dtype before it compares."""
    if isinstance(bound, TensorProxy):
        return prims.convert_element_type(bound, a.dtype)
    return prims.full((), float(bound), device=a.device, dtype=a.dtype)


def gradients_within_tensors(
    g: TensorProxy, a: TensorProxy, low: TensorProxy | None, high: TensorProxy | None
) -> Gradients:
    """Each formula also gives eager's answer where a value is NaN, and where the bounds are equal or crossed."""
    shares_ties = slope_at_bound(is_tensor=True) < 1
    if low is None or high is None:
        bound: TensorProxy = high if low is None else low
        is_beyond = operator.gt if low is None else operator.lt
        if shares_ties:
            shared = where(a == bound, g / 2, g)
            return (a, where(is_beyond(a, bound), 0.0, shared)), (bound, where(is_beyond(bound, a), 0.0, shared))
        return (a, where(is_beyond(bound, a) | (a == bound), g, 0.0)), (bound, where(is_beyond(a, bound), g, 0.0))
    if not shares_ties:
        return (
            (a, where((a >= low) & (a <= high), g, 0.0)),
            (low, where((a < low) & (low < high), g, 0.0)),
            (high, where((a > high) | (high < low), g, 0.0)),
        )
    ties_low, ties_high = (a == low) & (low < high), (a == high) & (low < high)
    shared = where(ties_low | ties_high, g / 2, g)
    return (
        (a, where((a < low) | (a > high), 0.0, shared)),
        (low, where(ties_low | ((a < low) & (low <= high)), shared, 0.0)),
        (high, where(ties_high | ((a > high) & (low <= high)) | (high < low), shared, 0.0)),
    )
