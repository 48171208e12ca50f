"""Torch's executor runs an op whole, and a kernel runs Thunder's decomposition of it. Here the two must agree:
on special values, and on the dtype that mixed operands promote to."""

import itertools
import math
from functools import partial

import pytest
import thunder
import torch

from thunder_fuser import fuser_ex, fusions

from .judge import function_of

FLOAT_VALUES = [0.0, -0.0, 0.1, 0.5, -0.5, 1, -1, 2.5, 3, -3, 6, 25, 100, -100, math.inf, -math.inf, math.nan]
INTEGER_VALUES = [0, 1, -1, 2, -2, 3, 7, -7, 2**24 + 1, -(2**31), 2**53 + 1]


def each(form, names):
    return [form.format(name) for name in names.split()]


EITHER = [
    *each("torch.{}(a)", "abs ceil floor round trunc sign signbit isfinite isinf isnan logical_not"),
    *each("torch.{}(a)", "square sigmoid sqrt reciprocal nan_to_num relu neg"),
    *each("torch.{}(a, b)", "maximum minimum copysign true_divide logical_and logical_xor logical_or"),
    *each("torch.{}(a, c)", "floor_divide remainder fmod"),
    *(f"torch.div(a, {by}, rounding_mode={mode!r})" for by in ("c", "3", "-2") for mode in ("floor", "trunc")),
    "a.clamp(-1, 2)", "a.clamp(min=0)", "a.clamp(max=b)", "a.clamp(b, c)", "a.clamp(3, 1)", "a.clamp_min(1)", "a ** 2",
    "a ** 0", "2 - a", "2 / a", "a // 3", "torch.add(a, b, alpha=2)", "torch.addcmul(a, b, c, value=2)", "a == 0.5",
    "a.masked_fill(a > b, 7)", "torch.where(a > b, a, 0)", "a.bool()", "a > 2.5", "a * True", "torch.copysign(a, -0.0)",
]  # fmt: skip
FLOAT_ONLY = [
    *each("F.{}(a)", "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6"),
    *each("F.{}(a)", "selu silu softplus softshrink softsign tanhshrink"),
    "F.gelu(a, approximate='tanh')", "F.threshold(a, 0.5, 9.0)", "F.softplus(a, 2.0, 5.0)", "F.prelu(a, c[1:2])",
    "F.leaky_relu(a, 0.0)", "a ** 0.5", "a ** -1", "a ** 3", "2 ** a", "a // 0.1", "a.nan_to_num(1.0, 2.0, 3.0)",
    "torch.addcdiv(a, b, c, value=0.5)", "torch.lerp(a, b, 0.25)", "F.mse_loss(a, b, reduction='none')",
]  # fmt: skip
PAIRS = "torch.stack([a, b], 1)"
REDUCED = each(PAIRS + ".{}", "sum(1) amax(1) argmin(1) any(1) all(1) prod(1) max(1)[0] max(1)[1]")
NORMALIZED = each(PAIRS + ".{}(1)", "logsumexp softmax log_softmax mean var std")
NORMALIZED += [f"F.softmin({PAIRS}, 1)", f"F.normalize({PAIRS})"]


def differences(expressions, args):
    function = function_of(f"def program(a, b, c):\n    return {', '.join(expressions)},\n")
    compiled = thunder.jit(function, executors=[fuser_ex])
    exact = function(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    found = []
    for expression, actual, expected, wide in zip(expressions, compiled(*args), function(*args), exact, strict=True):
        if actual.dtype != expected.dtype:
            found.append(f"{expression} is {actual.dtype}, not {expected.dtype}")
            continue
        if expected.is_floating_point():
            eps = torch.finfo(expected.dtype).eps * (1 if expected.itemsize == 2 else 16)
            is_close = partial(torch.isclose, actual, rtol=eps, atol=1e-6, equal_nan=True)
            right = is_close(expected) | is_close(wide.to(expected.dtype))
        else:
            right = actual == expected
        for at in (~right).nonzero().tolist()[:2]:
            operands = [arg.flatten()[at[0] % arg.numel()].item() for arg in args]
            found.append(f"{expression} of {operands} is {actual[tuple(at)].item()}, not {expected[tuple(at)].item()}")
    assert fusions(compiled)
    return "\n".join(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_special_values(dtype, device):
    values = torch.tensor(FLOAT_VALUES if dtype.is_floating_point else INTEGER_VALUES, dtype=dtype, device=device)
    a, b = (grid.flatten() for grid in torch.meshgrid(values, values, indexing="ij"))
    divisor = b.clone() if dtype.is_floating_point else b.where(b != 0, 5)
    expressions = EITHER + REDUCED + (FLOAT_ONLY + NORMALIZED) * dtype.is_floating_point
    found = differences(expressions, [a, b, divisor])
    assert not found, found


@pytest.mark.parametrize("form", ["{} * {}", "torch.where(c > 1, {}, {})"])
def test_type_promotion(form, device):
    tensors = ["(a > 1)", "b.byte()", "b", "a.bfloat16()", "(b / 3)", "torch.where(a > 1, 1.5, 0.1)", "((a > 1) * 100)"]
    others = ["100", "0.1", "b.sum()", "a.double().sum()", "a.half()", "b.to(torch.int16)"]
    a = torch.tensor([0.5, 1.0, 2.0], device=device)
    expressions = [form.format(*pair) for pair in itertools.product(tensors, others)]
    found = differences(expressions, [a, (a * 2).int(), a.flip(0)])
    assert not found, found
