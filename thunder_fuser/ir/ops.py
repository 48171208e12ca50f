"""The op table: each op's type rule, its meaning in ATen and its CUDA form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from . import aten, infer
from .graph import BITS, DTYPES, FLOATS, INTEGERS, NUMBERS, STORABLE, WIDE_FLOATS, WIDE_NUMBERS, Shape


class Kind(Enum):
    SOURCE = auto()  # It reads no tensor, except of rank 0.
    ELEMENTWISE = auto()  # Operands have the result's shape, or rank 0.
    REINDEX = auto()  # Each element is one element of the operand.
    SELECT = auto()  # Each element comes from one of several operands.
    INDIRECT = auto()  # Another tensor holds the positions to read.
    REDUCTION = auto()
    SCAN = auto()  # Each element joins all those up to it along one axis.
    SCATTER = auto()  # Other tensors hold the positions to write.
    SEGMENTED = auto()  # Each element joins a range of the operand's, whose bounds other tensors hold.
    SELECTION = auto()  # The best few elements along one axis.
    LIBRARY = auto()  # Only ATen evaluates it.


@dataclass(frozen=True)
class OpDefinition:
    """`infer(*nodes, **attrs)` is the type rule, and `aten(*tensors, **attrs)` the meaning.

    An elementwise op's `cuda` is a C++ expression of `{0}`, `{1}`, ..., where `{f}` is the suffix of a float math
    function. A reduction's names the reducer of the prelude that holds its state, and the method that reads it.
    That of a scan or a segmented op names only the reducer.
    """

    kind: Kind
    infer: Callable[..., tuple[Shape, torch.dtype]]
    aten: Callable[..., Any] | None = None
    cuda: str = ""
    cuda_integer: str = ""  # The form for integers and bool, where it differs.
    cuda_approx: str = ""  # A faster form, for float32 results that are then rounded to 16 bits.
    exact: bool = False  # The result needs no rounding to 16 bits if the operands need none.
    smooth: bool = True  # A tiny error in an operand stays tiny in the result.
    cost: int = 1  # Rough count of SASS instructions.


def elementwise(
    arity: int,
    meaning: Callable[..., Any],
    cuda: str,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    result: torch.dtype | None = None,
    **traits: Any,
) -> OpDefinition:
    return OpDefinition(Kind.ELEMENTWISE, partial(infer.elementwise, arity, dtypes, result), meaning, cuda, **traits)


def libm(name: str, meaning: Callable[..., Any], cost: int = 20, **traits: Any) -> OpDefinition:
    return elementwise(1, meaning, name + "{f}({0})", cost=cost, **traits)


def rounding(name: str, meaning: Callable[..., Any]) -> OpDefinition:
    return libm(name, meaning, 1, dtypes=NUMBERS, cuda_integer="{0}", exact=True, smooth=False)


def comparison(sign: str, meaning: Callable[..., Any]) -> OpDefinition:
    return elementwise(2, meaning, "{0} " + sign + " {1}", DTYPES, torch.bool, smooth=False)


def reduction(
    meaning: Callable[..., Any],
    cuda: str,
    dtypes: tuple[torch.dtype, ...] = DTYPES,
    result: torch.dtype | None = None,
    *,
    allows_empty: bool = True,
    **traits: Any,
) -> OpDefinition:
    rule = infer.variance if meaning is aten.var else infer.reduction
    return OpDefinition(Kind.REDUCTION, partial(rule, dtypes, result, allows_empty), meaning, cuda, **traits)


def scan(
    meaning: Callable[..., Any], cuda: str, dtypes: tuple[torch.dtype, ...] = WIDE_NUMBERS, **traits: Any
) -> OpDefinition:
    return OpDefinition(Kind.SCAN, partial(infer.scan, dtypes), meaning, cuda, **traits)


OPS: dict[str, OpDefinition] = {
    "input": OpDefinition(Kind.SOURCE, infer.tensor),
    "scalar": OpDefinition(Kind.SOURCE, infer.scalar),
    "constant": OpDefinition(Kind.SOURCE, infer.constant),
    "iota": OpDefinition(Kind.SOURCE, infer.iota),
    "uniform": OpDefinition(Kind.SOURCE, infer.uniform, aten.uniform, cost=14),
    "full": OpDefinition(Kind.SOURCE, infer.full, aten.full, cost=0),
    "cast": OpDefinition(Kind.ELEMENTWISE, infer.cast, aten.cast),
    "clone": elementwise(1, torch.clone, "{0}", STORABLE, exact=True, cost=0),
    "where": OpDefinition(Kind.ELEMENTWISE, infer.where, torch.where, "{0} ? {1} : {2}", exact=True),
    "abs": elementwise(1, aten.absolute, "fabs{f}({0})", DTYPES, cuda_integer="wrapping_abs({0})", exact=True),
    "neg": elementwise(1, torch.neg, "-{0}", NUMBERS, cuda_integer="wrapping_neg({0})", exact=True),
    "sign": elementwise(1, torch.sign, "sign({0})", DTYPES, exact=True, smooth=False),
    "signbit": elementwise(1, torch.signbit, "sign_bit({0})", DTYPES, torch.bool, smooth=False),
    "isfinite": elementwise(1, torch.isfinite, "is_finite({0})", DTYPES, torch.bool, cuda_integer="true"),
    "bitwise_not": elementwise(1, torch.bitwise_not, "invert({0})", BITS),
    "reciprocal": elementwise(1, torch.reciprocal, "1 / {0}", cuda_approx="approx_div(1.0f, {0})", cost=10),
    "ceil": rounding("ceil", torch.ceil),
    "floor": rounding("floor", torch.floor),
    "round": rounding("rint", torch.round),
    "trunc": rounding("trunc", torch.trunc),
    "acos": libm("acos", torch.acos),
    "acosh": libm("acosh", torch.acosh, 40),
    "asin": libm("asin", torch.asin),
    "asinh": libm("asinh", torch.asinh, 40),
    "atan": libm("atan", torch.atan),
    "atanh": libm("atanh", torch.atanh, 40),
    "cos": libm("cos", torch.cos, 30),
    "cosh": libm("cosh", torch.cosh),
    "digamma": elementwise(1, torch.digamma, "digamma({0})", cost=300),
    "erf": libm("erf", torch.erf, 30, cuda_approx="approx_erf({0})"),
    "erfc": libm("erfc", torch.erfc, 50),
    "erfcinv": libm("erfcinv", aten.erfcinv, 50),
    "erfinv": libm("erfinv", torch.erfinv, 40),
    "exp": libm("exp", torch.exp, 9, cuda_approx="approx_exp({0})"),
    "exp2": libm("exp2", torch.exp2, 4),
    "expm1": libm("expm1", torch.expm1),
    "lgamma": libm("lgamma", torch.lgamma, 100),
    "log": libm("log", torch.log),
    "log10": libm("log10", torch.log10),
    "log1p": libm("log1p", torch.log1p, 30, cuda_approx="approx_log1p({0})"),
    "log2": libm("log2", torch.log2),
    "ndtri": libm("normcdfinv", aten.ndtri, 50),
    "rsqrt": libm("rsqrt", torch.rsqrt, 4),
    "sin": libm("sin", torch.sin, 30),
    "sinh": libm("sinh", torch.sinh),
    "sqrt": libm("sqrt", torch.sqrt, 10),
    "tan": libm("tan", torch.tan, 40),
    "tanh": libm("tanh", torch.tanh, 17, cuda_approx="approx_tanh({0})"),
    "mantissa": elementwise(1, lambda x: torch.frexp(x)[0], "mantissa({0})", exact=True, smooth=False),
    "exponent": elementwise(1, lambda x: torch.frexp(x)[1], "exponent({0})", FLOATS, torch.int32, smooth=False),
    "add": elementwise(2, torch.add, "{0} + {1}", DTYPES, cuda_integer="wrapping_add({0}, {1})"),
    "sub": elementwise(2, torch.sub, "{0} - {1}", NUMBERS, cuda_integer="wrapping_sub({0}, {1})"),
    "mul": elementwise(2, torch.mul, "{0} * {1}", DTYPES, cuda_integer="wrapping_mul({0}, {1})"),
    "div": elementwise(
        2, aten.div, "{0} / {1}", NUMBERS, cuda_integer="truncating_div({0}, {1})",
        cuda_approx="approx_div({0}, {1})", cost=13,
    ),
    "fmod": elementwise(
        2, torch.fmod, "fmod{f}({0}, {1})", NUMBERS, cuda_integer="truncating_mod({0}, {1})", smooth=False, cost=40
    ),
    "remainder": elementwise(2, torch.remainder, "floor_mod({0}, {1})", NUMBERS, smooth=False, cost=40),
    "pow": elementwise(2, torch.pow, "pow{f}({0}, {1})", NUMBERS, cuda_integer="integer_pow({0}, {1})", cost=76),
    "atan2": elementwise(2, torch.atan2, "atan2{f}({0}, {1})", cost=40),
    "zeta": elementwise(2, aten.zeta, "zeta({0}, {1})", cost=2000),
    "nextafter": elementwise(2, torch.nextafter, "nextafter{f}({0}, {1})", WIDE_FLOATS, smooth=False, cost=10),
    "maximum": elementwise(2, torch.maximum, "maximum({0}, {1})", DTYPES, exact=True),
    "minimum": elementwise(2, torch.minimum, "minimum({0}, {1})", DTYPES, exact=True),
    "bitwise_and": elementwise(2, torch.bitwise_and, "{0} & {1}", BITS),
    "bitwise_or": elementwise(2, torch.bitwise_or, "{0} | {1}", BITS),
    "bitwise_xor": elementwise(2, torch.bitwise_xor, "{0} ^ {1}", BITS),
    "bitwise_left_shift": elementwise(2, torch.bitwise_left_shift, "shift_left({0}, {1})", INTEGERS),
    "bitwise_right_shift": elementwise(2, torch.bitwise_right_shift, "shift_right({0}, {1})", INTEGERS),
    "eq": comparison("==", torch.eq),
    "ne": comparison("!=", torch.ne),
    "lt": comparison("<", torch.lt),
    "le": comparison("<=", torch.le),
    "gt": comparison(">", torch.gt),
    "ge": comparison(">=", torch.ge),
    "lerp": elementwise(3, torch.lerp, "interpolate({0}, {1}, {2})", cost=5),
    "broadcast": OpDefinition(Kind.REINDEX, infer.broadcast, aten.broadcast, cost=0),
    "reshape": OpDefinition(Kind.REINDEX, infer.reshape, torch.reshape, cost=0),
    "permute": OpDefinition(Kind.REINDEX, infer.permute, aten.permute, cost=0),
    "slice": OpDefinition(Kind.REINDEX, infer.slice_, aten.slice_, cost=0),
    "flip": OpDefinition(Kind.REINDEX, infer.flip, aten.flip, cost=0),
    "window": OpDefinition(Kind.REINDEX, infer.window, aten.window, cost=0),
    "contiguous": OpDefinition(Kind.REINDEX, infer.contiguous, aten.contiguous, cost=0),
    "clone_like": OpDefinition(Kind.REINDEX, infer.clone_like, aten.clone_like, cost=0),
    "cat": OpDefinition(Kind.SELECT, infer.cat, aten.cat),
    "pad": OpDefinition(Kind.SELECT, infer.pad, aten.pad),
    "take": OpDefinition(Kind.INDIRECT, infer.take, aten.take),
    "gather": OpDefinition(Kind.INDIRECT, infer.gather, aten.gather),
    "scatter": OpDefinition(Kind.SCATTER, infer.scatter, aten.scatter),
    "segment_sum": OpDefinition(Kind.SEGMENTED, infer.segments, aten.segment_sum, "Sum", cost=100),
    "segment_prod": OpDefinition(Kind.SEGMENTED, infer.segments, aten.segment_prod, "Product", cost=100),
    "cumsum": scan(aten.cumsum, "Sum"),
    "cumprod": scan(aten.cumprod, "Product"),
    "cummax": scan(aten.cummax, "Max", exact=True),
    "cummin": scan(aten.cummin, "Min", exact=True),
    "logcumsumexp": scan(aten.logcumsumexp, "LogSum", WIDE_FLOATS),
    "topk": OpDefinition(Kind.SELECTION, partial(infer.topk, None), aten.topk, exact=True),
    "argtopk": OpDefinition(Kind.SELECTION, partial(infer.topk, torch.int64), aten.argtopk, smooth=False),
    "ranked": OpDefinition(Kind.REDUCTION, partial(infer.ranked, None), aten.ranked, "Top.value", exact=True),
    "argranked": OpDefinition(
        Kind.REDUCTION, partial(infer.ranked, torch.int64), aten.argranked, "Top.position", smooth=False
    ),
    "sum": reduction(aten.sum_, "Sum.value"),
    "prod": reduction(aten.prod, "Product.value"),
    "amax": reduction(aten.amax, "Max.value", allows_empty=False, exact=True),
    "amin": reduction(aten.amin, "Min.value", allows_empty=False, exact=True),
    "argmax": reduction(aten.argmax, "ArgMax.position", NUMBERS, torch.int64, allows_empty=False, smooth=False),
    "argmin": reduction(aten.argmin, "ArgMin.position", NUMBERS, torch.int64, allows_empty=False, smooth=False),
    "mean": reduction(aten.mean, "Moments.mean", FLOATS),
    "var": reduction(aten.var, "Moments.variance", FLOATS),
    "sum_exp": reduction(aten.sum_exp, "MaxSum.sum", WIDE_FLOATS, allows_empty=False),
    "argsort": OpDefinition(Kind.LIBRARY, infer.argsort, aten.argsort, smooth=False),
    "searchsorted": OpDefinition(Kind.LIBRARY, infer.searchsorted, torch.searchsorted, smooth=False),
    "matmul": OpDefinition(Kind.LIBRARY, infer.matmul, torch.matmul),
    "linear": OpDefinition(Kind.LIBRARY, infer.linear, torch.nn.functional.linear),
}  # fmt: skip
