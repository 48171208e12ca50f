"""Activations, dropout and other pointwise composites."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims, utils
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from ....ir.graph import FLOATS, NARROW_FLOATS
from ..proxies import dtype_of, numel, shape_of, tensors
from .bounds import gradient_within_numbers, gradients_within_tensors
from .table import Gradients, Traced, cast, is_float, rule, where, wide

Curve = tuple[TensorProxy, Callable[[], TensorProxy]]  # The value, and a function that traces the slope.

_MAX_POLYGAMMA_ORDER = 12  # Beyond it, zeta may underflow in float32 where its product with the factorial would not.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _finish(a: TensorProxy, value: TensorProxy, inplace: bool) -> TensorProxy:
    return ltorch._copy_(a, value) if inplace else cast(value, a.dtype)


def activation(symbol: Symbol, inplace_at: int | None = None) -> Callable[[Callable[..., Curve]], Any]:
    """Registers a function of a float32 or float64 tensor and the symbol's other arguments, without `inplace`."""

    def register(curve: Callable[..., Curve]) -> Callable[..., Curve]:
        @rule(symbol)
        def trace(a: TensorProxy, *args: Any, inplace: bool = False, **kwargs: Any) -> Traced:
            if inplace_at is not None and len(args) > inplace_at:
                args, inplace = args[:inplace_at], args[inplace_at]
            value, slope = curve(wide(a), *args, **kwargs)
            return _finish(a, value, inplace), lambda g: [(a, wide(g) * slope())]

        return curve

    return register


def sigmoid_of_minus(x: TensorProxy) -> TensorProxy:
    return prims.reciprocal(prims.exp(x) + 1.0)


@activation(ltorch.gelu)
def _gelu(x: TensorProxy, *, approximate: str = "none") -> Curve:
    if approximate == "none":
        cdf = prims.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
        return x * cdf, lambda: x * prims.exp(x * x * -0.5) * math.tau**-0.5 + cdf
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is shorter and does not cancel in the negative tail.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    gate = sigmoid_of_minus(x * (square * -cubic - linear))
    value = x * gate
    return value, lambda: value * (1.0 - gate) * (square * (3 * cubic) + linear) + gate


@activation(ltorch.silu, inplace_at=0)
def _silu(x: TensorProxy) -> Curve:
    gate = sigmoid_of_minus(-x)
    value = x * gate
    return value, lambda: value * (1.0 - gate) + gate


@activation(ltorch.leaky_relu, inplace_at=1)
def _leaky_relu(x: TensorProxy, negative_slope: float = 0.01) -> Curve:
    slope = where(x > 0, 1.0, prims.full((), float(negative_slope), device=x.device, dtype=x.dtype))
    return x * slope, lambda: slope


def _exponential_unit(x: TensorProxy, alpha: float, scale: float, rate: float) -> Curve:
    scaled = x if rate == 1 else x * rate
    value = where(x > 0, x if scale == 1 else x * scale, prims.expm1(scaled) * (alpha * scale))
    return value, lambda: where(x <= 0, prims.exp(scaled) * (alpha * scale * rate), scale)


@activation(ltorch.elu, inplace_at=1)
def _elu(x: TensorProxy, alpha: float = 1.0) -> Curve:
    return _exponential_unit(x, alpha, 1.0, 1.0)


@activation(ltorch.celu, inplace_at=1)
def _celu(x: TensorProxy, alpha: float = 1.0) -> Curve:
    return _exponential_unit(x, alpha, 1.0, 1 / alpha)


@activation(ltorch.selu, inplace_at=0)
def _selu(x: TensorProxy) -> Curve:
    return _exponential_unit(x, _SELU_ALPHA, _SELU_SCALE, 1.0)


@activation(ltorch.softplus)
def _softplus(x: TensorProxy, beta: float = 1.0, threshold: float = 20.0) -> Curve:
    scaled = x * beta
    is_linear = scaled > threshold
    value = where(is_linear, x, prims.log1p(prims.exp(scaled)) / beta)
    return value, lambda: where(is_linear, 1.0, sigmoid_of_minus(-scaled))


@activation(ltorch.mish, inplace_at=0)
def _mish(x: TensorProxy) -> Curve:
    gate = prims.tanh(prims.log1p(prims.exp(x)))
    return x * gate, lambda: x * sigmoid_of_minus(-x) * (1.0 - gate * gate) + gate


@activation(ltorch.logsigmoid)
def logsigmoid(x: TensorProxy) -> Curve:
    return prims.minimum(x, 0.0) - prims.log1p(prims.exp(-prims.abs(x))), lambda: sigmoid_of_minus(x)


def _hard_gate(x: TensorProxy) -> TensorProxy:
    return prims.minimum(prims.maximum(x + 3.0, 0.0), 6.0) * (1 / 6)


@activation(ltorch.hardsigmoid, inplace_at=0)
def _hardsigmoid(x: TensorProxy) -> Curve:
    return _hard_gate(x), lambda: cast(prims.abs(x) < 3.0, x.dtype) * (1 / 6)


@activation(ltorch.hardswish, inplace_at=0)
def _hardswish(x: TensorProxy) -> Curve:
    return x * _hard_gate(x), lambda: where(x <= -3.0, 0.0, where(x < 3.0, x * (1 / 3) + 0.5, 1.0))


# The gradients of these two read the result, as eager's do: the next layer usually keeps it anyway.
@rule(ltorch.sigmoid)
def _sigmoid(a: TensorProxy) -> Traced:
    result = cast(sigmoid_of_minus(-wide(a)), a.dtype)
    return result, lambda g: [(a, wide(g) * (1.0 - wide(result)) * wide(result))]


@rule(ltorch.relu)
def _relu(a: TensorProxy, inplace: bool = False) -> Traced:
    value = prims.maximum(a, 0.0)
    return _finish(a, value, inplace), lambda g: [(a, prims.where(prims.le(value, 0.0), 0.0, g))]


def _has_usable_bounds(a: TensorProxy, min: Any = None, max: Any = None) -> bool:
    if not _are_tensors(min, max):
        return is_float(a)
    operands = tensors((a, min, max))
    return all(map(numel, operands)) and any(map(is_float, operands))


def _are_tensors(*bounds: Any) -> bool:
    """Beside a number, eager reads a tensor of rank 0 as a number too."""
    return all(bound is None or isinstance(bound, TensorProxy) for bound in bounds)


@rule(ltorch.clamp, applies=_has_usable_bounds)
def _clamp(a: TensorProxy, min: Any = None, max: Any = None) -> Traced:
    """Thunder would give the whole gradient to a bound that the operand only touches."""

    def backward(g: TensorProxy) -> Gradients:
        if _are_tensors(min, max):
            return [pair for pair in gradients_within_tensors(g, a, min, max) if is_float(pair[0])]
        return [(a, gradient_within_numbers(g, a, min, max))]

    if tensors((min, max)):
        return ltorch.clamp.meta(a, min, max), backward
    value = a if min is None else prims.maximum(a, float(min))
    return value if max is None else prims.minimum(value, float(max)), backward


@rule(ltorch.nextafter, applies=lambda a, b: is_float(a) and is_float(b))
def _nextafter(a: TensorProxy, b: TensorProxy) -> Traced:
    """Thunder has no gradient for it. This is that of recent versions of torch; older ones raise."""
    return ltorch.nextafter.meta(a, b), lambda g: [(a, where(a != b, g, 0.0)), (b, ltorch.zeros_like(g))]


@rule(ltorch.hardtanh)
def _hardtanh(a: TensorProxy, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Traced:
    value, _ = _clamp(a, min_val, max_val)

    def backward(g: TensorProxy) -> Gradients:
        # The result tells as much as the operand, if every dtype holds the bounds exactly.
        is_exact = all(float(bound).is_integer() and abs(bound) <= 256 for bound in (min_val, max_val))
        x = value if is_exact else wide(a)
        is_flat = prims.bitwise_or(prims.le(x, float(min_val)), prims.ge(x, float(max_val)))
        return [(a, prims.where(is_flat, 0.0, g))]

    return _finish(a, value, inplace), backward


@rule(ltorch.relu6)
def _relu6(a: TensorProxy, inplace: bool = False) -> Traced:
    return _hardtanh(a, 0.0, 6.0, inplace)


def _drops(a: TensorProxy, p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return is_float(a) and bool(training) and 0 < p < 1


@rule(ltorch.dropout, applies=_drops)
def _dropout(a: TensorProxy, p: float = 0.5, training: bool = True, inplace: bool = False) -> Traced:
    x = wide(a)
    is_kept = prims.lt(prims.uniform(shape_of(a), 0.0, 1.0, device=a.device, dtype=dtypes.float32), 1.0 - p)
    factor = where(is_kept, prims.full((), 1 / (1 - p), device=a.device, dtype=x.dtype), 0.0)
    return cast(x * factor, a.dtype), lambda g: [(a, wide(g) * factor)]


def _sum_dtype(a: TensorProxy, b: TensorProxy) -> Any:
    _, dtype = utils.elementwise_type_promotion(a, b, type_promotion_kind=utils.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    return dtypes.to_torch_dtype(dtypes.to_strong_dtype(dtype))


def _scales_too_narrowly(a: object, b: object, *, alpha: object = 1) -> bool:
    """Thunder multiplies by `alpha` in the second operand's dtype."""
    if not (isinstance(a, TensorProxy) and isinstance(b, TensorProxy) and isinstance(alpha, int | float)) or alpha == 1:
        return False
    dtype = _sum_dtype(a, b)
    return dtype_of(b) in FLOATS if dtype in NARROW_FLOATS else dtype_of(b) != dtype


@rule(ltorch.add, applies=_scales_too_narrowly)
def _add(a: TensorProxy, b: TensorProxy, *, alpha: float) -> Traced:
    dtype = _sum_dtype(a, b)
    result = cast(wide(cast(a, dtype)) + wide(cast(b, dtype)) * alpha, dtype)
    return result, lambda g: [pair for pair in ((a, g), (b, wide(g) * alpha)) if dtype_of(pair[0]) in FLOATS]


@rule(ltorch.sub, applies=_scales_too_narrowly)
def _sub(a: TensorProxy, b: TensorProxy, *, alpha: float) -> Traced:
    return _add(a, b, alpha=-alpha)


def _has_small_order(n: object, a: object) -> bool:
    return type(n) is int and 0 < n <= _MAX_POLYGAMMA_ORDER and isinstance(a, TensorProxy) and numel(a) > 0


@rule(ltorch.polygamma, applies=_has_small_order)
def _polygamma(n: int, a: TensorProxy) -> Traced:
    floating = a if is_float(a) else cast(a, torch.get_default_dtype())

    def derivative(order: int) -> TensorProxy:
        return prims.zeta(order + 1.0, wide(floating)) * float((-1) ** (order + 1) * math.factorial(order))

    return cast(derivative(n), floating.dtype), lambda g: [(a, wide(g) * derivative(n + 1))]


@rule(ltorch.glu)
def _glu(a: TensorProxy, dim: int = -1) -> Traced:
    linear, gated = map(wide, ltorch.chunk(a, 2, dim))
    gate = sigmoid_of_minus(-gated)
    value = linear * gate

    def backward(g: TensorProxy) -> Gradients:
        halves = wide(g) * gate, wide(g) * value * (1.0 - gate)
        return [(a, prims.cat([cast(half, a.dtype) for half in halves], dim % a.ndim))]

    return cast(value, a.dtype), backward
