"""Expressions for numbers, casts and elementwise ops, with eager PyTorch's rounding."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

import torch

from ..ir import OPS
from ..ir.graph import FLOAT8S, Number
from ..scheduling.loops.peepholes import NATIVE_IN_BFLOAT16
from ..scheduling.loops.terms import Rounding, Term
from . import intrinsics
from .kernel_ir.expressions import Cast, Expression, Literal, Unary, binary
from .kernel_ir.types import BOOL, DOUBLE, FLOAT, INT32, INT64, ScalarKind, computed_type, stored_type
from .op_templates import instantiate

_FLOAT16_OVERFLOW = 65520  # The least number that rounds to infinity.
_UNCONTRACTED_PRODUCT = "rounded_mul({0}, {1})"


def rounded(value: float, dtype: torch.dtype) -> float:
    """`value` as torch converts a Python float to `dtype`, which is by way of float32."""
    if dtype == torch.float64:
        return value
    value = ctypes.c_float(value).value
    if dtype in FLOAT8S:
        return torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype).item()
    if dtype == torch.float32 or not math.isfinite(value):
        return value
    if dtype == torch.float16:
        return struct.unpack("e", struct.pack("e", value))[0] if abs(value) < _FLOAT16_OVERFLOW else value * math.inf
    # A bfloat16 is the upper half of a float32, rounded to the nearest even value.
    (bits,) = struct.unpack("I", struct.pack("f", value))
    return struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]


def literal(value: Number, dtype: torch.dtype) -> Expression:
    type = computed_type(dtype)
    if type is BOOL:
        return Literal(BOOL, bool(value))
    if type.kind is ScalarKind.INTEGER:
        if value and value == torch.iinfo(dtype).min:
            return intrinsics.lowest(type)  # C++ has no literal for it, since the minus sign is an operator.
        return Literal(type, value) if type in (INT32, INT64) else Cast(type, Literal(INT32, value))
    value = rounded(value, dtype)
    if math.isfinite(value):
        return Literal(type, value)
    special: Expression = intrinsics.not_a_number() if math.isnan(value) else intrinsics.infinity()
    if value < 0:
        special = Unary(FLOAT, "-", special)
    return Cast(DOUBLE, special) if type is DOUBLE else special


def cast(value: Expression, source: torch.dtype, target: torch.dtype) -> Expression:
    if source == target:
        return value
    if target == torch.bool:
        return binary("!=", value, Literal(INT32, 0))
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        value = Cast(INT64, value)  # As in eager, a narrow integer wraps around where the conversion would saturate.
    if value.type != computed_type(target):
        value = Cast(computed_type(target), value)
    return value if source == torch.bool else _rounded_to(target, value)


def apply(term: Term, operands: Sequence[Expression]) -> Expression:
    """The elementwise op of `term` on `operands`."""
    if term.op == "cast":
        return cast(operands[0], term.args[0].dtype, term.dtype)
    dtype = term.args[-1].dtype  # The last operand is never the condition of a `where`.
    if dtype == torch.bfloat16 and term.op in NATIVE_IN_BFLOAT16:
        return intrinsics.in_bfloat16(term.op, *operands)
    template = _template(term, dtype)
    if term.op == "div" and dtype.is_floating_point and isinstance(operands[1], Literal):
        template, operands = _division_by_literal(term, template, *operands)
    value = instantiate(template, operands, computed_type(term.dtype), "" if dtype == torch.float64 else "f")
    return value if OPS[term.op].exact else _rounded_to(term.dtype, value)


def _is_approximate(term: Term) -> bool:
    return term.detail is Rounding.APPROXIMATE and term.args[-1].dtype != torch.float64


def _template(term: Term, dtype: torch.dtype) -> str:
    op = OPS[term.op]
    if term.detail is Rounding.UNCONTRACTED:
        return _UNCONTRACTED_PRODUCT
    if _is_approximate(term):
        return op.cuda_approx
    return op.cuda_integer if op.cuda_integer and not dtype.is_floating_point else op.cuda


def _division_by_literal(
    term: Term, template: str, dividend: Expression, divisor: Expression
) -> tuple[str, Sequence[Expression]]:
    """Multiplies by the reciprocal if that is exact, as for a power of two, or if the result may be approximate."""
    assert isinstance(divisor, Literal)
    is_exact = abs(math.frexp(divisor.value)[0]) == 0.5
    has_safe_reciprocal = 1e-30 < abs(divisor.value) < 1e30
    if not (has_safe_reciprocal and (is_exact or _is_approximate(term))):
        return template, (dividend, divisor)
    reciprocal = literal(1 / divisor.value, torch.promote_types(term.dtype, torch.float32))
    return "{0} * {1}" if is_exact else _UNCONTRACTED_PRODUCT, (dividend, reciprocal)


def _rounded_to(dtype: torch.dtype, value: Expression) -> Expression:
    stored = stored_type(dtype)
    return intrinsics.round_to(stored, value) if stored.kind is ScalarKind.STORAGE else value
