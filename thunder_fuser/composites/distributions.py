"""Random numbers, as functions of draws. They start from float32 uniforms at least, whatever the result's dtype."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from .activations import ValueAndSlope, activation, activation_result
from .table import Differentiable, composite, is_float
from .values import Traced, where


def unit_uniform(like: Traced) -> Traced:
    """Uniforms in [0, 1) shaped like `like`: float32 with 24 random bits, or float64 with 48."""
    if like.dtype != torch.float64:
        return like.draw()
    return like.draw().to(torch.float64) + like.draw().to(torch.float64) * 2.0**-24


def _spacing(like: Traced) -> float:
    """The distance between two neighbouring values of `unit_uniform`."""
    return 2.0**-48 if like.dtype == torch.float64 else 2.0**-24


def uniform(like: Traced, low: Traced | float = 0.0, high: Traced | float = 1.0) -> Traced:
    """Uniforms in [low, high), with the shape and dtype of `like`."""
    value = unit_uniform(like)
    is_unit = not isinstance(low, Traced) and not isinstance(high, Traced) and (low, high) == (0, 1)
    if is_unit and value.dtype == like.dtype:
        return value
    value = (value if is_unit else value * (high - low) + low).to(like.dtype)
    return where(value.eq(high), low, value, like.dtype)  # Rounding may reach the upper bound.


def normal(like: Traced) -> Traced:
    """Standard normal numbers, by the Box-Muller transform."""
    radius = ((1.0 - unit_uniform(like)).log() * -2.0).sqrt()
    return (radius * (unit_uniform(like) * math.tau).cos()).to(like.dtype)


def _with_no_gradient(a: Traced, value: Traced) -> Differentiable:
    return value.to(a.dtype), lambda g: [(a, g.zeros_like())]


@composite(torch.bernoulli)
def _bernoulli(a: Traced, *, generator: None = None) -> Differentiable:
    p = a.widened()
    # Half a step is added, so that a uniform of exactly 0 is not below every tiny `p`.
    return _with_no_gradient(a, unit_uniform(p) + _spacing(p) / 2 <= p)


@composite(torch.ops.aten.exponential.default)
def _exponential(a: Traced, rate: float = 1, *, generator: None = None) -> Differentiable:
    """As in eager, it is neither infinite nor 0, since samplers divide by it."""
    return _with_no_gradient(a, (-unit_uniform(a).maximum(_spacing(a))).log1p() * (-1 / rate))


@activation(F.rrelu, inplace_at=3)
def _rrelu(x: Traced, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> ValueAndSlope:
    slope = where(x > 0, 1.0, uniform(x, lower, upper) if training else (lower + upper) / 2, x.dtype)
    return x * slope, lambda: slope


def _drops(a: Traced, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return is_float(a) and bool(training) and 0 < p < 1


@composite(F.dropout, applies=_drops)
def _dropout(a: Traced, p: float = 0.5, training: bool = True, inplace: bool = False) -> Differentiable:
    x = a.widened()
    factor = where(a.draw() < 1.0 - p, 1 / (1 - p), 0.0, x.dtype)
    return activation_result(a, x * factor, inplace), lambda g: [(a, g.widened() * factor)]
