"""Gradients of single IR ops, for a frontend whose own autodiff lacks them or errs at a tie or a zero.

Each takes the cotangent, the result, and the op's operands and attributes. An operand may be a number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .table import Gradients
from .values import Traced, elementwise, where

Gradient = Callable[..., Gradients]

GRADIENTS: dict[str, Gradient] = {}


def gradient(*ops: str) -> Callable[[Gradient], Gradient]:
    def register(function: Gradient) -> Gradient:
        GRADIENTS.update(dict.fromkeys(ops, function))
        return function

    return register


@gradient("flip")
def _flip(g: Traced, result: Traced, a: Traced, *, axes: Sequence[int]) -> Gradients:
    return [(a, g.apply("flip", axes=axes))]


@gradient("minimum")
def _minimum(g: Traced, result: Traced, a: Any, b: Any) -> Gradients:
    shared = where(elementwise("eq", a, b), g / 2, g)
    return [(a, where(a > b, 0.0, shared)), (b, where(b > a, 0.0, shared))]


@gradient("ceil", "floor", "round", "trunc")
def _rounding(g: Traced, result: Traced, a: Traced) -> Gradients:
    return [(a, g.zeros_like())]


@gradient("remainder")
def _remainder(g: Traced, result: Traced, a: Any, b: Any) -> Gradients:
    if not isinstance(b, Traced):
        return [(a, g)]
    # `floor(a / b)` would be one too high where the quotient rounds up to an integer.
    divisor, rest = b.widened(), elementwise("fmod", a, b).widened()
    truncated = ((a - rest) / divisor).round()
    quotient = where(rest.ne(0) & (rest < 0).ne(divisor < 0), truncated - 1.0, truncated)
    return [(a, g), (b, -g * where(divisor.eq(0), elementwise("div", a, divisor), quotient))]


@gradient("lerp")
def _lerp(g: Traced, result: Traced, start: Traced, end: Traced, weight: Any) -> Gradients:
    return [(start, g * (1.0 - weight)), (end, g * weight), (weight, g * (end - start))]


@gradient("pow")
def _pow(g: Traced, result: Traced, base: Traced, exponent: Any) -> Gradients:
    """It never multiplies zero by infinity where the base is zero."""
    if not isinstance(exponent, Traced):
        return [(base, g.zeros_like() if exponent == 0 else g * exponent * base.pow(exponent - 1))]
    return [
        (base, where(exponent.eq(0), 0.0, g * exponent * base.pow(exponent - 1))),
        (exponent, g * where(base.eq(0) & (exponent >= 0), 0.0, result * base.log())),
    ]


@gradient("atan2")
def _atan2(g: Traced, result: Traced, y: Any, x: Any) -> Gradients:
    squares = y * y + x * x
    scale = where(squares.eq(0), 0.0, g / squares)
    return [(y, scale * x), (x, scale * -y)]


@gradient("amax", "amin")
def _extreme(g: Traced, result: Traced, a: Traced, *, axes: Sequence[int]) -> Gradients:
    """Ties share the gradient."""
    is_chosen = a.eq(result.broadcast_along(axes, a.shape)).to(a.dtype).widened()
    return [(a, (g.widened() / is_chosen.sum(axes)).broadcast_along(axes, a.shape) * is_chosen)]


@gradient("prod")
def _prod(g: Traced, result: Traced, a: Traced, *, axes: Sequence[int]) -> Gradients:
    """The product of the other elements, without a division by zero."""
    is_zero = a.eq(0)
    factors, zeros = where(is_zero, 1.0, a.widened()), is_zero.to(a.dtype).widened()
    others = (factors.apply("prod", axes=axes) * g.widened()).broadcast_along(axes, a.shape) / factors
    return [(a, where(zeros.sum(axes).broadcast_along(axes, a.shape) > zeros, 0.0, others))]


@gradient("mantissa")
def _mantissa(g: Traced, result: Traced, a: Traced) -> Gradients:
    dy = g.widened()
    return [(a, dy / a.exponent().to(dy.dtype).exp2())]
