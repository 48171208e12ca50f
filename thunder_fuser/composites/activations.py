"""Activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .table import Differentiable, Gradients, composite
from .values import Traced, where

ValueAndSlope = tuple[Traced, Callable[[], Traced]]  # The value, and a function that traces the slope.

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def activation_result(a: Traced, value: Traced, inplace: bool) -> Traced:
    """`value` as the result of an activation of `a`."""
    return a.copy_(value) if inplace else value.to(a.dtype)


def activation(
    function: Callable[..., Any], inplace_at: int | None = None
) -> Callable[[Callable[..., ValueAndSlope]], Callable[..., ValueAndSlope]]:
    """A composite from a formula, which takes a float32 or float64 tensor and the other arguments but `inplace`.

    `inplace_at` is the position of `inplace` among those other arguments.
    """

    def register(formula: Callable[..., ValueAndSlope]) -> Callable[..., ValueAndSlope]:
        @composite(function)
        def define(a: Traced, *args: Any, inplace: bool = False, **kwargs: Any) -> Differentiable:
            if inplace_at is not None and len(args) > inplace_at:
                args, inplace = args[:inplace_at], args[inplace_at]
            value, slope = formula(a.widened(), *args, **kwargs)
            return activation_result(a, value, inplace), lambda g: [(a, g.widened() * slope())]

        return formula

    return register


def sigmoid_of_minus(x: Traced) -> Traced:
    return (x.exp() + 1.0).reciprocal()


@activation(F.gelu)
def _gelu(x: Traced, *, approximate: str = "none") -> ValueAndSlope:
    if approximate == "none":
        cdf = (x * math.sqrt(0.5)).erf() * 0.5 + 0.5
        return x * cdf, lambda: x * (x * x * -0.5).exp() * math.tau**-0.5 + cdf
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is shorter and does not cancel in the negative tail.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    gate = sigmoid_of_minus(x * (square * -cubic - linear))
    value = x * gate
    return value, lambda: value * (1.0 - gate) * (square * (3 * cubic) + linear) + gate


@activation(F.silu, inplace_at=0)
def _silu(x: Traced) -> ValueAndSlope:
    gate = sigmoid_of_minus(-x)
    value = x * gate
    return value, lambda: value * (1.0 - gate) + gate


@activation(F.leaky_relu, inplace_at=1)
def _leaky_relu(x: Traced, negative_slope: float = 0.01) -> ValueAndSlope:
    slope = where(x > 0, 1.0, negative_slope, x.dtype)
    return x * slope, lambda: slope


def _exponential_unit(x: Traced, alpha: float, scale: float, rate: float) -> ValueAndSlope:
    scaled = x if rate == 1 else x * rate
    value = where(x > 0, x if scale == 1 else x * scale, scaled.expm1() * (alpha * scale))
    return value, lambda: where(x <= 0, scaled.exp() * (alpha * scale * rate), scale)


@activation(F.elu, inplace_at=1)
def _elu(x: Traced, alpha: float = 1.0) -> ValueAndSlope:
    return _exponential_unit(x, alpha, 1.0, 1.0)


@activation(F.celu, inplace_at=1)
def _celu(x: Traced, alpha: float = 1.0) -> ValueAndSlope:
    return _exponential_unit(x, alpha, 1.0, 1 / alpha)


@activation(F.selu, inplace_at=0)
def _selu(x: Traced) -> ValueAndSlope:
    return _exponential_unit(x, _SELU_ALPHA, _SELU_SCALE, 1.0)


@activation(F.softplus)
def _softplus(x: Traced, beta: float = 1.0, threshold: float = 20.0) -> ValueAndSlope:
    scaled = x * beta
    is_linear = scaled > threshold
    value = where(is_linear, x, scaled.exp().log1p() / beta)
    return value, lambda: where(is_linear, 1.0, sigmoid_of_minus(-scaled))


@activation(F.mish, inplace_at=0)
def _mish(x: Traced) -> ValueAndSlope:
    gate = x.exp().log1p().tanh()
    return x * gate, lambda: x * sigmoid_of_minus(-x) * (1.0 - gate * gate) + gate


@activation(F.logsigmoid)
def logsigmoid(x: Traced) -> ValueAndSlope:
    return x.minimum(0.0) - (-x.abs()).exp().log1p(), lambda: sigmoid_of_minus(x)


def _hard_gate(x: Traced) -> Traced:
    return (x + 3.0).maximum(0.0).minimum(6.0) * (1 / 6)


@activation(F.hardsigmoid, inplace_at=0)
def _hardsigmoid(x: Traced) -> ValueAndSlope:
    return _hard_gate(x), lambda: (x.abs() < 3.0).to(x.dtype) * (1 / 6)


@activation(F.hardswish, inplace_at=0)
def _hardswish(x: Traced) -> ValueAndSlope:
    return x * _hard_gate(x), lambda: where(x <= -3.0, 0.0, where(x < 3.0, x * (1 / 3) + 0.5, 1.0))


# The gradients of the next two read the result, as eager's do, since the next layer usually saves it anyway.
@composite(torch.sigmoid)
def _sigmoid(a: Traced) -> Differentiable:
    result = sigmoid_of_minus(-a.widened()).to(a.dtype)
    return result, lambda g: [(a, g.widened() * (1.0 - result.widened()) * result.widened())]


@composite(F.relu)
def _relu(a: Traced, inplace: bool = False) -> Differentiable:
    value = a.maximum(0.0)
    return activation_result(a, value, inplace), lambda g: [(a, where(value <= 0.0, 0.0, g))]


@composite(F.hardtanh)
def _hardtanh(a: Traced, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Differentiable:
    value = a.maximum(min_val).minimum(max_val)

    def backward(g: Traced) -> Gradients:
        # The result tells as much as the operand, if every dtype holds the bounds exactly.
        is_exact = all(float(bound).is_integer() and abs(bound) <= 256 for bound in (min_val, max_val))
        x = value if is_exact else a.widened()
        return [(a, where((x <= min_val) | (x >= max_val), 0.0, g))]

    return activation_result(a, value, inplace), backward


@composite(F.relu6)
def _relu6(a: Traced, inplace: bool = False) -> Differentiable:
    return _hardtanh(a, 0.0, 6.0, inplace)


@composite(F.glu)
def _glu(a: Traced, dim: int = -1) -> Differentiable:
    axis = dim % a.ndim
    half = a.shape[axis] // 2
    linear, gated = (a.narrow(axis, start, half).widened() for start in (0, half))
    gate = sigmoid_of_minus(-gated)
    value = linear * gate

    def backward(g: Traced) -> Gradients:
        first, second = g.widened() * gate, g.widened() * value * (1.0 - gate)
        return [(a, first.to(a.dtype).apply("cat", second.to(a.dtype), axis=axis))]

    return value.to(a.dtype), backward
