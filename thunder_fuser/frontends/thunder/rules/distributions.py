"""Distributions that are a function of a uniform. It is drawn in float32 at least, whatever the result's dtype."""

from __future__ import annotations

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from ..proxies import dtype_of, shape_of
from .activations import Curve, activation
from .table import Traced, cast, rule, where, wide


def _uniform(x: TensorProxy, low: float = 0.0, high: float = 1.0) -> TensorProxy:
    return prims.uniform(shape_of(x), float(low), float(high), device=x.device, dtype=x.dtype)


def _spacing(x: TensorProxy) -> float:
    """Between two values of a uniform in [0, 1), which has 24 random bits, or 48 in float64."""
    return 2.0**-48 if dtype_of(x) == torch.float64 else 2.0**-24


def _constant(a: TensorProxy, value: TensorProxy) -> Traced:
    return cast(value, a.dtype), lambda g: [(a, ltorch.zeros_like(g))]


@rule(ltorch.bernoulli)
def _bernoulli(a: TensorProxy, *, generator: None = None) -> Traced:
    p = wide(a)
    # Measured from the middle of its step, a uniform of 0 does not fire for every tiny probability.
    return _constant(a, _uniform(p) + _spacing(p) / 2 <= p)


@rule(ltorch.exponential)
def _exponential(a: TensorProxy, rate: float = 1, *, generator: None = None) -> Traced:
    """As in eager, it is neither infinite nor 0, since samplers divide by it."""
    x = wide(a)
    return _constant(a, prims.log1p(-prims.maximum(_uniform(x), _spacing(x))) * (-1 / rate))


@activation(ltorch.rrelu, inplace_at=3)
def _rrelu(x: TensorProxy, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Curve:
    middle = (lower + upper) / 2
    leak = _uniform(x, lower, upper) if training else prims.full((), middle, device=x.device, dtype=x.dtype)
    slope = where(x > 0, 1.0, leak)
    return x * slope, lambda: slope
