"""Gives a few patterns of terms a form that takes fewer instructions.

bf16(float(a) * float(b))   ->  a * b in bfloat16, which has the same bits, and is one instruction
x[j - 1] if j >= 1 else 0   ->  the load alone, which gives zero where its predicate fails
1 / (1 + exp(y))            ->  one term, if it may be approximate, since the sum spares both ops their range checks
bf16(tanh(x))               ->  the card's own tanh, since the rounding is far coarser
"""

from __future__ import annotations

import math
import struct

import torch

from ...indexing import Predicate
from .terms import Rounding, Term, Terms

NATIVE_IN_BFLOAT16 = ("add", "sub", "mul")


def cheaper(terms: Terms, term: Term, *, approx_math: bool) -> Term:
    (x, *_) = term.args
    if term.op == "cast" and (x.dtype, term.dtype) == (torch.float32, torch.bfloat16) and x.op in NATIVE_IN_BFLOAT16:
        a, b = (_in_bfloat16(terms, operand) for operand in x.args)
        if a and b:
            return terms.make(x.op, (a, b), term.dtype, Rounding.DEFAULT)
    # This ignores the other uses of the tanh, so that a backward that computes it again rounds it as the forward did.
    tanh = x if term.op == "cast" else term
    if approx_math and term.dtype == torch.bfloat16 and tanh.op == "tanh" and tanh.dtype != torch.float64:
        return terms.make("coarse_tanh", tanh.args, term.dtype, None)
    if term.op == "reciprocal" and term.detail is Rounding.APPROXIMATE and x.op == "add" and x.dtype == torch.float32:
        for one, power in (x.args, x.args[::-1]):
            if one.op == "constant" and one.detail == 1 and power.op == "exp":
                return terms.make("logistic", power.args, term.dtype, None)
    return term


def is_zero_outside(value: Term, inside: Predicate, fill: Term) -> bool:
    """Whether `value` is the zero `fill` wherever `inside` fails."""
    while value.op == "cast":
        value = value.args[0]
    is_zero = fill.op == "constant" and fill.detail == 0 and math.copysign(1, fill.detail) > 0
    return is_zero and value.op == "load" and {*inside} <= {*value.detail.predicate}


def _in_bfloat16(terms: Terms, term: Term) -> Term | None:
    if term.op == "cast" and term.args[0].dtype == torch.bfloat16:
        return term.args[0]
    is_exact = term.op == "constant" and abs(term.detail) < 2**127 and struct.pack("<f", term.detail)[:2] == bytes(2)
    return terms.constant(term.detail, torch.bfloat16) if is_exact else None
