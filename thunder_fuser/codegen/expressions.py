"""C++ for numbers, casts and elementwise ops."""

from __future__ import annotations

import ctypes
import math
import re
import struct
from collections.abc import Sequence

import torch

from ..ir import OPS
from ..ir.graph import NARROW_FLOATS, Number
from ..scheduling.loops.terms import Rounding, Term

STORED_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int",
    torch.int64: "int64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}
_INNERMOST_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_PLAIN = re.compile(r"[A-Za-z_]\w*(\[[^\[\]]*\])*|-?[\d.]+(e[-+]\d+)?(f|LL)?")


def computed_type(dtype: torch.dtype) -> str:
    return "float" if dtype in NARROW_FLOATS else STORED_TYPES[dtype]


def is_plain(code: str) -> bool:
    """Whether `code` is a name, an element or a literal, which costs nothing to repeat."""
    return _PLAIN.fullmatch(code) is not None


def grouped(code: str) -> str:
    """`code` as an operand of an operator."""
    outside, replaced = code, 1
    while replaced:
        outside, replaced = _INNERMOST_BRACKETS.subn("", outside)
    return f"({code})" if " " in outside or outside.startswith("-") else code


def rounded(value: float, dtype: torch.dtype) -> float:
    """As torch converts a Python float: to float32 first."""
    if dtype == torch.float64:
        return value
    value = ctypes.c_float(value).value
    if dtype == torch.float32 or not math.isfinite(value):
        return value
    if dtype == torch.float16:
        return struct.unpack("e", struct.pack("e", value))[0] if abs(value) < 65520 else value * math.inf
    (bits,) = struct.unpack("I", struct.pack("f", value))
    return struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]


def literal(value: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        suffix = "LL" if dtype == torch.int64 else ""
        if value and value == torch.iinfo(dtype).min:
            return f"lowest<{STORED_TYPES[dtype]}>()"
        return f"{value}{suffix}" if dtype.itemsize >= 4 else f"{STORED_TYPES[dtype]}({value})"
    value = rounded(value, dtype)
    if not math.isfinite(value):
        code = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
        return f"double({code})" if dtype == torch.float64 else code
    if dtype == torch.float64:
        return repr(value)
    shortest = next(v for digits in range(1, 10) if ctypes.c_float(v := float(f"{value:.{digits}g}")).value == value)
    return f"{shortest!r}f"


def cast(code: str, source: torch.dtype, target: torch.dtype) -> str:
    if target == torch.bool and source != target:
        return f"{grouped(code)} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        code = f"int64({code})"  # As in eager, a narrow integer wraps around where the conversion would saturate.
    if computed_type(source) != computed_type(target):
        code = f"{computed_type(target)}({code})"
    return code if source in (target, torch.bool) else _round(code, target)


def _round(code: str, dtype: torch.dtype) -> str:
    return f"round_{STORED_TYPES[dtype]}({code})" if dtype in NARROW_FLOATS else code


def elementwise(term: Term, operands: Sequence[str], *, literal_divisor: bool = True) -> str:
    if term.op == "cast":
        return cast(operands[0], term.args[0].dtype, term.dtype)
    op, dtype = OPS[term.op], term.args[-1].dtype
    approximate = term.detail is Rounding.APPROXIMATE and dtype != torch.float64
    template = op.cuda_approx if approximate else op.cuda if dtype.is_floating_point else op.cuda_integer or op.cuda
    if term.detail is Rounding.UNCONTRACTED:
        template = "rounded_mul({0}, {1})"
    if term.op == "div" and term.args[1].op == "constant" and dtype.is_floating_point and literal_divisor:
        divisor = rounded(term.args[1].detail, dtype)
        exact = abs(math.frexp(divisor)[0]) == 0.5
        if 1e-30 < abs(divisor) < 1e30 and (exact or approximate):
            template = "{0} * {1}" if exact else "rounded_mul({0}, {1})"
            operands = [operands[0], literal(1 / divisor, torch.promote_types(dtype, torch.float32))]
    is_call = template.endswith(")")
    code = template.format(*(operands if is_call else map(grouped, operands)), f="" if dtype == torch.float64 else "f")
    if not is_call and term.op.startswith("bitwise") and term.dtype.itemsize < 4:
        return f"{STORED_TYPES[term.dtype]}({code})"  # C++ would widen it to int.
    return code if op.exact else _round(code, term.dtype)
