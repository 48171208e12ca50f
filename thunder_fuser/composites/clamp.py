"""`clamp`. Where the operand meets a bound, its gradient differs between versions of torch.

It follows the installed torch, which is asked once for each kind of bound.
"""

from __future__ import annotations

import operator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any

import torch

from .table import Differentiable, Gradients, composite, is_float
from .values import Traced, elementwise, result_type, tensors, where


def _are_tensors(*bounds: Any) -> bool:
    """Beside a number, eager reads a tensor of rank 0 as a number too."""
    return all(bound is None or isinstance(bound, Traced) for bound in bounds)


def _has_usable_bounds(a: Traced, min: Any = None, max: Any = None) -> bool:
    if not _are_tensors(min, max):
        return is_float(a)
    operands = tensors((a, min, max))
    return all(x.numel for x in operands) and any(map(is_float, operands))


@composite(torch.clamp, applies=_has_usable_bounds)
def _clamp(a: Traced, min: Any = None, max: Any = None) -> Differentiable:
    are_tensors = _are_tensors(min, max)
    dtype = result_type(*tensors((a, min, max))) if are_tensors else a.dtype
    value = a if min is None else elementwise("maximum", a, min, dtype=dtype)
    value = value if max is None else elementwise("minimum", value, max, dtype=dtype)
    if are_tensors:
        return value, lambda g: _gradients_within_tensors(g, a, min, max)
    return value, lambda g: [(a, _gradient_within_numbers(g, a, min, max))]


@cache
def slope_at_bound(*, is_tensor: bool) -> float:
    """Eager's gradient of `x.clamp(bound)` at `x == bound`. It was 1, and became 0 for a number, 0.5 for a tensor."""

    def measure() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(x.clamp(x.detach() if is_tensor else 0.0), x)[0].item()

    # A new thread has none of the caller's modes, such as fake tensors, inference or a checkpoint's hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()


def _gradient_within_numbers(g: Traced, a: Traced, low: Traced | float | None, high: Traced | float | None) -> Traced:
    is_above, is_below = (operator.ge, operator.le) if slope_at_bound(is_tensor=False) else (operator.gt, operator.lt)
    sides = [compare(a, _like(a, bound)) for compare, bound in ((is_above, low), (is_below, high)) if bound is not None]
    return where(reduce(operator.and_, sides), g, 0.0)


def _like(a: Traced, bound: Traced | float) -> Traced:
    """Eager rounds a number to the operand's dtype before it compares."""
    return bound.to(a.dtype) if isinstance(bound, Traced) else a.full(float(bound))


def _gradients_within_tensors(g: Traced, a: Traced, low: Any, high: Any) -> Gradients:
    """Each formula also gives eager's answer where a value is NaN, and where the bounds are equal or crossed."""
    shares_ties = slope_at_bound(is_tensor=True) < 1
    if low is None or high is None:
        bound: Traced = high if low is None else low
        is_beyond = operator.gt if low is None else operator.lt
        if shares_ties:
            shared = where(a.eq(bound), g / 2, g)
            return (a, where(is_beyond(a, bound), 0.0, shared)), (bound, where(is_beyond(bound, a), 0.0, shared))
        return (a, where(is_beyond(bound, a) | a.eq(bound), g, 0.0)), (bound, where(is_beyond(a, bound), g, 0.0))
    if not shares_ties:
        return (
            (a, where((a >= low) & (a <= high), g, 0.0)),
            (low, where((a < low) & (low < high), g, 0.0)),
            (high, where((a > high) | (high < low), g, 0.0)),
        )
    ties_low, ties_high = a.eq(low) & (low < high), a.eq(high) & (low < high)
    shared = where(ties_low | ties_high, g / 2, g)
    return (
        (a, where((a < low) | (a > high), 0.0, shared)),
        (low, where(ties_low | ((a < low) & (low <= high)), shared, 0.0)),
        (high, where(ties_high | ((a > high) & (low <= high)) | (high < low), shared, 0.0)),
    )
