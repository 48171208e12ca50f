"""Under thunderfx a checkpoint is fused, with or without autocast, and keeps only its inputs."""

from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.prims import get_grad, put_grad
from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import assert_matches_eager, copies, error, fx, jit, observe, randn
from thunder_fuser import fuser_ex, fusions, why_unfused

pytestmark = pytest.mark.usefixtures("eager_for_inductor")
checkpointed = partial(checkpoint, use_reentrant=False)


def autocast(x, enabled=True):
    return torch.autocast(x.device.type, torch.bfloat16, enabled=enabled)


def under_autocast(fn):
    def call(x, *rest):
        with autocast(x):
            return fn(x, *rest)

    return call


def block(x, w):
    return F.linear(F.gelu(x @ w), w).sin()


def with_an_exempt_product(x, w):
    h = x @ w
    with autocast(x, enabled=False):
        exact = h.float() @ w
    return exact.sin(), torch.bmm(h[None], w[None])


def assert_all_fused(compiled):
    assert fusions(compiled) and not any("Inductor" in reason for reason in why_unfused(compiled))


# A function to compile, and what surrounds its call.
PLACES = {
    "outside": (lambda x, w: checkpointed(block, x, w), under_autocast),
    "inside": (under_autocast(lambda x, w: checkpointed(block, x, w)), lambda fn: fn),
    "in the body": (lambda x, w: checkpointed(under_autocast(block), x, w).float() @ w, lambda fn: fn),
    "off in the body": (lambda x, w: checkpointed(with_an_exempt_product, x, w), under_autocast),
    "nested": (lambda x, w: checkpointed(lambda x: checkpointed(block, x.cos(), w) @ w, x), under_autocast),
}


@pytest.mark.parametrize("place", PLACES)
def test_autocast_gives_eagers_dtypes_and_gradients(place, device):
    fn, around = PLACES[place]
    compiled, args = fx(fn), (randn(device, 16, 8), (randn(device, 8, 8) / 3))
    for ours, eager in zip(observe(around(compiled), copies(args)), observe(around(fn), copies(args)), strict=True):
        assert ours.dtype == eager.dtype and error(ours, eager) < 0.02
    assert_all_fused(compiled)


def test_only_the_inputs_are_saved_under_autocast(device):
    x, w, kept = randn(device, 16, 8), randn(device, 8, 8), []
    compiled = fx(lambda x, w: checkpointed(lambda x: F.layer_norm(block(x, w), (8,)), x))
    with autocast(x), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        compiled(x, w)
    assert {t.data_ptr() for t in kept if t.numel()} == {x.data_ptr(), w.data_ptr()}
    assert_all_fused(compiled)


def test_dropout_draws_the_same_mask_again_under_autocast(device):
    compiled = fx(lambda x, w: checkpointed(lambda x: (F.dropout(x @ w, 0.5) @ w).square() / 2, x))
    x = torch.ones(32, 8, device=device, requires_grad=True)
    result = under_autocast(compiled)(x, torch.eye(8, device=device))
    result.sum().backward()
    torch.testing.assert_close(x.grad, result.float() * 2)
    assert result.dtype == (torch.bfloat16 if device == "cpu" else torch.float32) and result.unique().tolist() == [0, 2]
    assert_all_fused(compiled)


def test_a_write_whose_result_nobody_names_is_kept(device):
    def body(x, w):
        h = x @ w
        h[:, 0] = 0
        h.mul_(3)
        h[1:] = h[1:] * 2
        return (h @ w).sin()

    args = randn(device, 4, 8), randn(device, 8, 8) / 8
    assert_all_fused(assert_matches_eager(lambda x, w: checkpointed(body, x, w), *args, wrap=fx))


def test_a_shape_from_outside_the_body(device):
    def fn(x):
        shape = x.shape
        return checkpointed(lambda h: h.sin().view(shape), x.flatten())

    assert_all_fused(assert_matches_eager(fn, randn(device, 3, 4), wrap=partial(fx, dynamic=True)))


def integers(x):
    return torch.randint(1, 2**10, x.shape, device=x.device)


def squared_in_a_checkpoint(draw, wrap, device):
    """The gradient of `(x * noise) ** 2` is twice the result at `x = 1`, if both have the same noise."""
    x = torch.ones(64, device=device, requires_grad=True)
    result = (compiled := wrap(lambda x: checkpointed(lambda x: draw(x).square(), x)))(x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * result)
    assert len(result.unique()) > 1 and fusions(compiled)


@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=pytest.mark.slow)])
@pytest.mark.parametrize("draw", [integers, lambda x: integers(x).add_(1), lambda x: integers(x) - integers(x)])
def test_a_draw_that_torch_runs_is_not_repeated(draw, wrap, device):
    squared_in_a_checkpoint(lambda x: x * draw(x), wrap, device)


def test_dropout_that_another_executor_runs_is_not_repeated(device):
    other = OperatorExecutor("other_dropout")
    mask = other.register_operator(
        "dropout_mask", meta=lambda a: TensorProxy(like=a), fn=lambda a: F.dropout(torch.ones_like(a))
    )

    def differentiated(a, *args, **kwargs):
        result = a * (kept := mask(a))
        put_grad(a, get_grad(result) * kept)
        return result

    other.register_implementation(
        thunder.torch.dropout, execution_transform=lambda a, *_, **__: a * mask(a), grad_transform=differentiated
    )
    squared_in_a_checkpoint(F.dropout, partial(thunder.jit, executors=[other, fuser_ex]), device)
