"""The translations of ATen's ops, in groups that share one compilation. Each group also says what stays with torch."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.support import assert_matches_eager, backend, launches, left_to_torch, randn
from thunder_fuser import why_unfused

aten = torch.ops.aten


def arithmetic(x, y):
    return (
        torch.add(x, y, alpha=0.5) - torch.rsub(x, 2, alpha=3) + torch.sub(2.0, y),
        torch.addcmul(x, x, y, value=0.3) + torch.addcdiv(x, y, y.abs() + 1, value=-2),
        2**x + x.abs() ** y + x.abs() ** 0.5 + x / 3 + 3 / (y * y + 1),
        torch.lerp(x, y, 0.25) + torch.atan2(x, y) + torch.max(x, y) + x.clamp_min(y) + x.clamp_max(0.1),
        torch.where(x > y, x, 0.5).masked_fill(y < 0, -1.0) + x.sgn() + torch.copysign(x, y),
    )


def activations(x, y):
    functions = aten.gelu, aten.silu, aten.elu, aten.sigmoid, aten.relu, aten.hardtanh, aten.softplus, aten.leaky_relu
    return sum(f(x) * y for f in functions), F.softshrink(x) + F.tanhshrink(x) + F.prelu(x, y[:1]) + x.nan_to_num()


def reductions(x, y):
    return (
        x.sum(0) + x.mean(0) + x.amin(0) + x.var(0) + x.std(0, correction=0) + x.logsumexp(0),
        x.max() + x.min() + x.sum(dtype=torch.float64) + x.norm(3) + x.norm(0) + x.norm(-math.inf),
        *x.max(1),
        *x.min(0, keepdim=True),
        *torch.var_mean(x, 1),
        x.argmin() + (x > 0).sum() + (x > 2).any(1) + (x > -2).all(),
    )


def norms(x, y):
    """These are the ops behind functions that have composites."""
    return (
        aten._softmax(x, 0, False) + aten._log_softmax(x, 1, False) + aten._safe_softmax(x, 1),
        torch.layer_norm(x, (6,), y, y) + torch.group_norm(x, 2, y, y),
        torch.batch_norm(x, y, y, None, None, True, 0.1, 1e-5, False),
        F.cross_entropy(x, x.softmax(1)) + F.mse_loss(x, y.expand_as(x)),
    )


def views(x, y):
    first, second = x.split([2, 4], 1)
    return (
        x.t()[1::2].unsqueeze(0) * 2,
        first.sin()[:, -1] + second.cos().select(1, 0) + sum(x.unbind(1)),
        torch.cat([x, y[None], x.new_empty(0)]).flip(0) + x[-3:100].sum(),
        F.pad(x, (2, -1, 0, 1), value=0.5).tril(1),
        aten.repeat(y, [2, 2]) + aten.roll(x, [1], [0]).sum() + torch.stack([y, y], 1).flatten(),
    )


def writes_through_views(x, y):
    z = x * 2
    z[1::2] = y
    z[:, -1] = 0.5
    z[0, 2:2] = 7.0
    return z


@pytest.mark.parametrize("fn", [arithmetic, activations, reductions, norms, views, writes_through_views])
def test_a_group_is_fused_with_its_gradients(fn, device):
    unfused = None if fn is writes_through_views else ()
    assert_matches_eager(fn, randn(device, 5, 6), randn(device, 6), unfused=unfused, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_divisions_and_predicates_are_exact(dtype, device):
    def fn(a, b):
        quotients = a // b, a // -3, 7 // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b), a / b
        return *quotients, a.isnan(), a.isinf(), a.signbit(), torch.logical_xor(a, b), a.logical_not(), a >= 1.5

    values = [-7, -6, -1, 0, 1, 5, 6] + ([-0.0, 0.3, math.inf, math.nan] if dtype.is_floating_point else [])
    divisors = [-3, -1, 2] + ([0.0, 0.1, -math.inf] if dtype.is_floating_point else [])
    a, b = (torch.tensor(x, dtype=dtype, device=device) for x in (values, divisors))
    compiled = assert_matches_eager(fn, a[:, None], b)
    assert torch.equal(compiled(a[:, None], b)[0].nan_to_num().signbit(), fn(a[:, None], b)[0].nan_to_num().signbit())


def test_a_16_bit_op_rounds_where_eager_does(device):
    def fn(x, wide):
        return x * 1.001, x % 0.1, x == 0.1, x + wide, x.sum(), x > wide[0]

    x = torch.tensor([0.1, 5.0, -300.0, 0.37], device=device).bfloat16()
    assert_matches_eager(fn, x, randn(device, 4, grad=False), atol=0, rtol=0)


def test_factories(device):
    def fn(x):
        ranges = torch.arange(2, 14, 3, device=device) + torch.arange(0.5, 1.5, 0.25, device=device)
        filled = torch.full_like(x, 2.5) + x.new_ones(4) + torch.zeros(4, dtype=torch.int8, device=device)
        return x + ranges + filled + torch.eye(4, device=device) + torch.tensor([1.0, 2, 3, 4], device=device)

    assert_matches_eager(fn, randn(device, 4, 4))


def test_indexing_leaves_only_its_scatters_to_torch(device):
    def fn(x, rows):
        picked = x.log_softmax(1).gather(1, rows[:, None])
        return picked, x[rows, rows - 1].sin(), x.index_select(1, rows).sin(), F.embedding(rows, x).sin()

    x, rows = randn(device, 4, 4), torch.tensor([3, 0, 0, 2], device=device)
    assert_matches_eager(fn, x, rows)


DRAWS = {
    "rand": (torch.rand_like, 0.5, 12**-0.5),
    "randn": (torch.randn_like, 0.0, 1.0),
    "uniform": (lambda x: x.clone().uniform_(-1, 3), 1.0, 4 * 12**-0.5),
    "normal": (lambda x: x.clone().normal_(2, 3), 2.0, 3.0),
    "bernoulli": (lambda x: x.clone().bernoulli_(0.2), 0.2, 0.4),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.2, True)[0], 1.0, 0.5),
}


def test_draws_have_their_distributions_and_follow_the_seed(device):
    compiled = backend(lambda x: [draw(x) for draw, _, _ in DRAWS.values()], fullgraph=True)
    x = torch.ones(20000, device=device)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(0)
    for name, a, b, again in zip(DRAWS, first, second, compiled(x), strict=True):
        _, mean, deviation = DRAWS[name]
        assert abs(a.mean() - mean) < 0.04 * deviation and abs(a.std() - deviation) < 0.05 * deviation, name
        assert torch.equal(a, again) and not torch.equal(a, b), name
    assert launches(compiled) and not why_unfused(compiled)


def test_what_has_no_kernel_form_runs_in_aten(device):
    def fn(x):
        spectrum = torch.fft.rfft(x.i0().sin())
        return (spectrum * spectrum).abs() * 2, x.sort(1)[0].cos(), x.unfold(1, 2, 2).sin(), x.diagonal() + 1

    compiled = assert_matches_eager(fn, randn(device, 4, 6), unfused=None, rtol=1e-4, atol=1e-4)
    assert {"i0", "sort"} <= left_to_torch(compiled)
    assert "mul: torch.complex64 is not supported" in why_unfused(compiled)


def test_a_convolutions_bias_is_fused_both_ways(device):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias).relu()

    args = randn(device, 2, 3, 6, 6), randn(device, 4, 3, 3, 3), randn(device, 4)
    assert_matches_eager(fn, *args, unfused={"convolution", "convolution_backward"}, rtol=1e-4, atol=1e-4)


def test_regions_span_matmuls_when_asked_to(device):
    args = randn(device, 4, 8), randn(device, 3, 8), randn(device, 3)
    options = {"options": {"enable": "matmul"}}
    assert_matches_eager(lambda x, w, b: F.linear(x.sin(), w, b).tanh(), *args, options=options)
