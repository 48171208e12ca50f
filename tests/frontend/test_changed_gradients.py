"""The gradients that eager has changed since torch 2.11. The installed torch is the judge."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.frontend.support import assert_matches_eager, jit
from tests.frontend.test_undecomposed import separately
from thunder_fuser import fusions, why_unfused
from thunder_fuser.composites.clamp import slope_at_bound

FINITE = [-1.0, 0.0, 0.1, 0.7, 1.0, 6.0]
NOT_FINITE = [math.inf, -math.inf, math.nan]
NUMBER_BOUNDS = [
    "a.clamp(0, 1)", "a.clamp(0.1, 0.7)", "a.clamp(1, 1)", "a.clamp(1, 0)", "a.clamp(min=0)", "a.clamp(max=0.7)",
    "a.clamp(-torch.inf, torch.inf)", "a.clip(-1, 6)", "a.clamp_min(0.1)", "torch.clamp_max(a, 1)",
    "(a * 1).clamp_(0, 1)", "a.clamp(0, torch.ones((), device=a.device))",
]  # fmt: skip
TENSOR_BOUNDS = [
    "a.clamp(b, c)", "a.clamp(min=b)", "a.clamp(max=c)", "a.clip(b, c)", "a.clamp_min(b)", "torch.clamp_max(a, c)",
    "(a * 1).clamp_(b, c)", "a.clamp(min=torch.ones((), device=a.device))", "(a > 0).int().clamp(b, c)",
]  # fmt: skip
# Their own gradient at a bound has not changed, though they are made of `clamp`.
BUILT_ON_CLAMP = [
    "F.hardtanh(a)",
    "F.relu6(a)",
    "F.hardtanh(a * 1, 0.0, 1.0, True)",
    "F.normalize(a[:, None], eps=1.0)",
]
LEFT_TO_TORCH = [
    "torch.fmax(a, b) * 2", "a.fmin(b)", "F.margin_ranking_loss(a, b, torch.ones_like(a), reduction='none')",
    "F.hinge_embedding_loss(a, -torch.ones_like(a), reduction='none')",
]  # fmt: skip


def at_every_triple(expressions, values, dtype, device):
    values = torch.tensor(values, dtype=dtype, device=device)
    columns = torch.cartesian_prod(values, values, values).T
    args = [column.contiguous().requires_grad_() for _ in expressions for column in columns]
    return assert_matches_eager(separately(expressions), *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("expressions", [NUMBER_BOUNDS, TENSOR_BOUNDS], ids=["numbers", "tensors"])
def test_clamp_follows_eager_at_its_bounds(expressions, dtype, device):
    assert not why_unfused(at_every_triple(expressions, FINITE + NOT_FINITE, dtype, device))


def test_the_ops_around_clamp_follow_eager_at_ties(device):
    at_every_triple(BUILT_ON_CLAMP + LEFT_TO_TORCH, FINITE, torch.float32, device)


@pytest.mark.parametrize("expression", ["torch.nextafter(a, b)", "a.view(6, -1).aminmax(dim=0)[1] * 2"])
def test_a_new_gradient_is_eagers(expression, device):
    x = torch.ones(6, device=device, requires_grad=True)
    try:
        separately([expression])(x, x, x)[0].sum().backward()
    except RuntimeError as error:
        assert "not implemented" in str(error)
        pytest.skip("this torch has no such gradient")
    at_every_triple([expression], FINITE, torch.float32, device)


def test_nextafter_has_a_gradient_with_any_torch(device):
    a, b = (torch.tensor(values, device=device, requires_grad=True) for values in ([0.0, 1.0, 2.0], [1.0]))
    jitted = jit(lambda a, b: torch.nextafter(a, b))
    result = jitted(a, b)
    assert torch.equal(result, torch.nextafter(a, b)) and fusions(jitted)
    assert [gradient.tolist() for gradient in torch.autograd.grad(result.sum(), (a, b))] == [[1, 0, 1], [0]]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, FakeTensorMode, lambda: torch.device("meta")])
def test_torch_can_be_asked_under_any_mode(mode):
    x = torch.zeros(2, requires_grad=True)
    (x[0].clamp(0.0) + x[1].clamp(torch.zeros(()))).backward()
    slope_at_bound.cache_clear()
    with mode():
        slopes = [slope_at_bound(is_tensor=False), slope_at_bound(is_tensor=True)]
    assert slopes == x.grad.tolist()
