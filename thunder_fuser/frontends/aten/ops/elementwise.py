"""Elementwise ops. As in eager, each promotes its operands, computes 16-bit values in float32, and rounds once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from ....composites import Traced
from ....composites.activations import sigmoid_of_minus
from ....composites.values import elementwise, promoted, tensors, where
from ....indexing.sizes import is_count
from ....ir import OPS, Kind
from ....ir.graph import NARROW_FLOATS, Number
from ....ir.infer import require
from ..values import HostScalar
from .table import Function, aten, prims, translates

Operand = Traced | Number


def _converted(x: Any, dtype: torch.dtype) -> Any:
    """`x` as an operand of an op whose result has `dtype`. A scalar from the host is not rounded to 16 bits first."""
    if not isinstance(x, Traced):
        require(not isinstance(x, complex), "complex numbers are not supported")
        return x
    return x.to(torch.float32) if isinstance(x, HostScalar) and dtype in NARROW_FLOATS else x.to(dtype).widened()


def arithmetic(*ops: Any) -> Callable[[Function], Function]:
    """A translation from a formula on converted operands."""

    def register(formula: Function) -> Function:
        @translates(*ops, takes_numbers=True)
        @wraps(formula)
        def translate(out: Traced, *args: Any, **kwargs: Any) -> Traced:
            operands = [_converted(x, out.dtype) for x in args]
            options = {name: _converted(x, out.dtype) for name, x in kwargs.items()}
            require(tensors(operands), "it has no tensor operand")
            return formula(out, *operands, **options).to(out.dtype).broadcast(out.shape)

        return formula

    return register


def _same_op(op: str, out: Traced, *operands: Operand) -> Traced:
    return elementwise(op, *operands, dtype=tensors(operands)[0].dtype)


def _exact_op(op: str, out: Traced, *operands: Operand) -> Traced:
    """It needs no wider dtype, or it has steps that have to fall where eager's rounded operands put them."""
    require(tensors(operands), "it has no tensor operand")
    return elementwise(op, *operands, dtype=out.dtype)


def _comparison(op: str, out: Traced, a: Operand, b: Operand) -> Traced:
    typed = [x for x in tensors((a, b)) if not (isinstance(x, HostScalar) and x.is_number)]
    numbers = [_number_like(x) for x in (a, b) if not any(x is other for other in typed)]
    dtype = promoted([(x.dtype, x.ndim) for x in typed], numbers)
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        checked = (x for x in numbers if not (is_count(x) and dtype == torch.int64))
        require(all(limits.min <= x <= limits.max for x in checked), "the number does not fit the tensor's dtype")
    return elementwise(op, a, b, dtype=dtype)


def _number_like(x: Operand) -> Number:
    """For a number that is known only at run time, one that promotes alike."""
    if not isinstance(x, Traced):
        return x
    if x.dtype == torch.bool:
        return False
    return 0.0 if x.dtype.is_floating_point else 0


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OTHER_NAMES = {
    "ndtri": ["special_ndtri"],
    "zeta": ["special_zeta"],
    "sign": ["sgn"],
    "maximum": ["clamp_min"],
    "minimum": ["clamp_max"],
    "bitwise_left_shift": ["__lshift__"],
    "bitwise_right_shift": ["__rshift__"],
}
# These differ from ATen's op of the same name in their arguments, or ATen has no such op.
_NOT_BY_NAME = ("cast", "clone", "where", "add", "sub", "div", "signbit", "isfinite", "erfcinv", "mantissa", "exponent")

for _name, _definition in OPS.items():
    if _definition.kind is Kind.ELEMENTWISE and _name not in _NOT_BY_NAME:
        _ops = [getattr(aten, each) for each in (_name, *_OTHER_NAMES.get(_name, ())) if hasattr(aten, each)]
        if _name in _COMPARISONS:
            translates(*_ops, takes_numbers=True)(partial(_comparison, _name))
        elif _definition.exact or not _definition.smooth:
            translates(*_ops, takes_numbers=True)(partial(_exact_op, _name))
        else:
            arithmetic(*_ops)(partial(_same_op, _name))
translates(aten.max.other)(partial(_exact_op, "maximum"))
translates(aten.min.other)(partial(_exact_op, "minimum"))


def _scaled(x: Any, factor: Operand) -> Any:
    return x if not isinstance(factor, Traced) and factor == 1 else x * factor


@arithmetic(aten.add)
def add(out: Traced, a: Operand, b: Operand, /, alpha: Operand = 1) -> Traced:
    return _same_op("add", out, a, _scaled(b, alpha))


@arithmetic(aten.sub)
def sub(out: Traced, a: Operand, b: Operand, /, alpha: Operand = 1) -> Traced:
    return _same_op("sub", out, a, _scaled(b, alpha))


@arithmetic(aten.rsub)
def _rsub(out: Traced, a: Operand, b: Operand, /, alpha: Operand = 1) -> Traced:
    return sub(out, b, a, alpha)


@arithmetic(aten.div)
def _div(out: Traced, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        # On a GPU, eager multiplies by the reciprocal of a number. The host must not compute that of zero.
        is_product = out.device.type == "cuda" and not isinstance(b, Traced) and not is_count(b) and b != 0
        return _same_op("mul", out, a, 1 / b) if is_product else _same_op("div", out, a, b)
    require(out.dtype not in NARROW_FLOATS, "its rounding of 16-bit quotients differs between devices")
    like = tensors((a, b))[0]
    dividend, divisor = (x if isinstance(x, Traced) else like.full(x) for x in (a, b))
    quotient = dividend.div(divisor)
    if rounding_mode == "trunc":
        return quotient.trunc()
    rest = dividend.fmod(divisor)
    is_rounded_up = rest.ne(0) & (rest < 0).ne(divisor < 0)
    if not out.dtype.is_floating_point:
        return where(is_rounded_up, quotient - 1, quotient)
    # Without its remainder the dividend is a multiple of the divisor, so that quotient is an integer, up to rounding.
    whole = ((dividend - rest) / divisor).round()
    floor = where(is_rounded_up, whole - 1.0, whole)
    return where(divisor.eq(0), quotient, where(floor.eq(0), where(quotient.signbit(), -0.0, 0.0, floor.dtype), floor))


@translates(aten.floor_divide, takes_numbers=True)
def _floor_divide(out: Traced, a: Operand, b: Operand) -> Traced:
    return _div(out, _converted(a, out.dtype), _converted(b, out.dtype), rounding_mode="floor")


@arithmetic(aten.addcmul)
def _addcmul(out: Traced, a: Traced, b: Traced, c: Traced, /, value: Operand = 1) -> Traced:
    if isinstance(value, float) and not out.dtype.is_floating_point:
        value = int(value)  # Eager gives it the result's dtype.
    return a + _scaled(b * c, value)


@arithmetic(aten.addcdiv)
def _addcdiv(out: Traced, a: Traced, b: Traced, c: Traced, /, value: Operand = 1) -> Traced:
    return a + _scaled(b / c, value)


@arithmetic(aten.copysign)
def _copysign(out: Traced, a: Traced, b: Operand) -> Traced:
    return where((b if isinstance(b, Traced) else a.full(b)).signbit(), -a.abs(), a.abs())


@arithmetic(aten.sigmoid)
def _sigmoid(out: Traced, a: Traced) -> Traced:
    return sigmoid_of_minus(-a)


@translates(aten.relu)
def _relu(out: Traced, a: Traced) -> Traced:
    return a.maximum(0)


@translates(aten.threshold.default)
def _threshold(out: Traced, a: Traced, threshold: Number, value: Number) -> Traced:
    """Eager converts both numbers to a tensor's integer dtype, and torch's decomposition does not."""
    if not out.dtype.is_floating_point:
        threshold, value = int(threshold), int(value)
    return where(_comparison("le", out, a.widened(), threshold), value, a, out.dtype)


@translates(aten.clamp, takes_numbers=True)
def _clamp(out: Traced, a: Traced, min: Operand | None = None, max: Operand | None = None) -> Traced:
    value = a if min is None else _exact_op("maximum", out, a, min)
    return value if max is None else _exact_op("minimum", out, value, max)


@translates(aten.where.self, takes_numbers=True)
def _where(out: Traced, condition: Traced, a: Operand, b: Operand) -> Traced:
    return where(condition.to(torch.bool), a, b, out.dtype)


@translates(aten.masked_fill, takes_numbers=True)
def _masked_fill(out: Traced, a: Traced, mask: Traced, value: Operand) -> Traced:
    return where(mask, value, a, out.dtype)


@translates(aten.isnan)
def _isnan(out: Traced, a: Traced) -> Traced:
    return a.ne(a)


@translates(aten.isinf)
def _isinf(out: Traced, a: Traced) -> Traced:
    return a.abs().eq(math.inf) if a.dtype.is_floating_point else out.full(False, out.shape)


@translates(aten.signbit)
def _signbit(out: Traced, a: Traced) -> Traced:
    return a.signbit()


@translates(aten.frexp.Tensor)
def _frexp(out: Any, a: Traced) -> tuple[Traced, Traced]:
    return a.mantissa(), a.exponent()


for _name in ("and", "or", "xor", "not"):
    translates(getattr(aten, f"logical_{_name}"))(partial(_exact_op, f"bitwise_{_name}"))


@translates(aten.clone, aten.lift_fresh_copy, prims.convert_element_type)
def _copy_of(out: Traced, a: Traced, dtype: torch.dtype | None = None, *, memory_format: Any = None) -> Traced:
    """The translator adds the copy, and lays it out, wherever that can be seen."""
    return a.to(out.dtype)


@translates(aten._to_copy)
def _to_copy(out: Traced, a: Traced, *, pin_memory: bool | None = None, **options: Any) -> Traced:
    require(not pin_memory, "its result is pinned")
    return a.to(out.dtype)


@translates(aten.copy, aten.fill, takes_numbers=True)
def _copy(out: Traced, target: Traced, source: Operand, non_blocking: bool = False) -> Traced:
    if not isinstance(source, Traced):
        return out.full(source, out.shape)
    return source.reshape(source.shape[max(source.ndim - out.ndim, 0) :]).to(out.dtype).broadcast(out.shape)
