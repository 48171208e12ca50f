"""How compiled calls meet torch's autograd."""

import gc
import math
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from thunder.core.transforms import grad
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import assert_matches_eager, fx, jit, randn
from thunder_fuser import fusions

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
both_ways = pytest.mark.parametrize("wrap", [jit, fx])


def score(x, w):
    return (x * w).tanh().sum()


def shifted(x, w):
    return (x + w).sum()


@both_ways
@pytest.mark.parametrize("fn", [score, shifted])
@pytest.mark.parametrize("target", ["input", "other input", "upstream", "cotangent"])
def test_differentiating_a_gradient_raises(target, fn, wrap, device):
    leaf, w, cotangent, compiled = randn(device, 4), randn(device, 4), randn(device), wrap(fn)
    upstream = leaf * 2
    x = upstream + 1
    (slope,) = torch.autograd.grad(compiled(x, w), x, cotangent, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(fn(x, w), x, cotangent)[0])
    wanted = {"input": x, "other input": w, "upstream": upstream, "cotangent": cotangent}[target]
    # The other term keeps autograd from noticing that a gradient has no graph.
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(slope.square().sum() + wanted.sum(), wanted)
    assert fusions(compiled)


@both_ways
def test_a_gradient_penalty_raises_under_a_checkpoint_too(wrap, device):
    x, w = randn(device, 4), randn(device, 4)
    result = checkpoint(wrap(score), x, w, use_reentrant=False)
    (slope,) = torch.autograd.grad(result, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (result + slope.square().sum()).backward()


@both_ways
def test_a_second_order_term_that_avoids_the_compiled_code_is_right(wrap, device):
    def penalised(fn, x, w):
        features = fn(x)
        result = (features * w).tanh().sum()
        _, slope = torch.autograd.grad(result, (x, w), create_graph=True)
        return torch.autograd.grad(result + slope.square().sum(), (x, w))

    args = randn(device, 4), randn(device, 4)
    torch.testing.assert_close(penalised(wrap(lambda x: x.sin()), *args), penalised(torch.sin, *args))


@both_ways
@pytest.mark.parametrize("grad", [False, True])
def test_a_tangent_raises_and_a_plain_input_does_not(grad, wrap, device):
    compiled, x, w = wrap(score), randn(device, 4, grad=grad), randn(device, 4, grad=False)
    compiled(x, w)
    with forward_ad.dual_level():
        torch.testing.assert_close(compiled(x, w), score(x, w))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            compiled(x, forward_ad.make_dual(w, w))


@both_ways
def test_a_tangent_that_reaches_no_result_is_let_through(wrap, device):
    def fn(x, y):
        return x.detach().sin() * y, (x > 0) * y.sin(), x.argmax() + y

    compiled, x, y = wrap(fn), randn(device, 4, grad=False), randn(device, 4, grad=False)
    compiled(x, y)  # A newer dynamo does not compile a call that has a tangent.
    with forward_ad.dual_level():
        torch.testing.assert_close(compiled(forward_ad.make_dual(x, y), y), fn(x, y))
    assert fusions(compiled)


@pytest.mark.parametrize("fn", [lambda x, y: y.add_(x.sin()), lambda x, y: x.copy_(y.sin())], ids=["source", "target"])
def test_a_tangent_in_a_write_raises(fn, device):
    x, y = randn(device, 4, grad=False), randn(device, 4, grad=False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        jit(lambda x, y: fn(x, y) is None)(forward_ad.make_dual(x, x), y)


@pytest.mark.parametrize("inductor", ["stand-in", pytest.param("real", marks=pytest.mark.slow)])
def test_a_gradient_penalty_raises_where_inductor_has_the_whole_graph(inductor, device, request):
    if inductor == "stand-in":
        request.getfixturevalue("eager_for_inductor")
    x = randn(device, 4)
    result = fx(lambda x: torch.special.i0e(x))(x).sum()
    (slope,) = torch.autograd.grad(result, x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(torch.special.i0e(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        (result + slope.square().sum()).backward()


def test_a_cotangent_with_a_tangent_raises(device):
    x, one = randn(device, 4), torch.ones(4, device=device)
    result = jit(torch.sin)(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(result, x, forward_ad.make_dual(one, one))


@both_ways
def test_functional_jvp_gives_no_result_without_its_tangent(wrap, device):
    """Thunder refuses functorch's wrappers, and dynamo leaves their frames to eager."""
    x = torch.ones(4, device=device)
    with pytest.raises((NotImplementedError, RuntimeError)) if wrap is jit else nullcontext():
        torch.testing.assert_close(torch.func.jvp(wrap(lambda x: x.sin()), (x,), (x,))[1], x.cos())


@both_ways
def test_a_call_is_freed_without_the_garbage_collector(wrap, device):
    def fn(x):
        y = x.exp()
        return y, y.view(2, 2) * 2

    compiled, x = wrap(fn), randn(device, 4)
    compiled(x)
    gc.disable()
    try:
        results = [weakref.ref(result.untyped_storage()) for result in compiled(x)]
        assert [result() for result in results] == [None, None]
    finally:
        gc.enable()


def test_a_cotangent_is_freed_before_the_backward_ends(device):
    x, w, alive = randn(device, 4, 4), randn(device, 4, 4), []
    result = jit(lambda x, w: ((x @ w).sin() @ w).sin())(x, w)
    cotangents = []
    result.register_hook(lambda cotangent: cotangents.append(weakref.ref(cotangent.untyped_storage())))

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default:
                alive.append(cotangents[0]() is not None)
            return op(*args, **kwargs or {})

    with Watcher():
        (result * x.detach()).sum().backward()
    assert alive and not any(alive)


def rare_op_under_no_grad(x):
    early = x.cos()
    with torch.no_grad():
        window = torch.special.i0e(x * 2) + 1
    return early * window + x


def block_ends_at_the_rare_op(x):
    early = x.cos()
    with torch.no_grad():
        window = torch.special.i0e(x * 2)
    return early, torch.special.i1e(x) * window


def gradients_on_again_inside(x):
    with torch.no_grad():
        constant = x.sin()
        with torch.enable_grad():
            tracked = torch.special.i0e(x.cos()) * x
        constant = torch.special.i0e(constant) + tracked
    return constant * tracked


def rare_op_under_inference_mode(x):
    with torch.inference_mode():
        window = torch.special.i0e(x * 2)
        with torch.no_grad():
            window = window + x
        window = window + x.sin()
    return x.cos() + window


def nested_blocks(x):
    with torch.no_grad():
        with torch.no_grad():
            inner = x.sin()
        outer = torch.special.i0e(x) * torch.is_grad_enabled() + x.cos()
    return x * (inner + outer)


@torch.inference_mode()
def doubled(x):
    return torch.special.i0e(x) * 2


def decorated_helper(x):
    return doubled(x) + x.sin()


BLOCKS = [
    rare_op_under_no_grad,
    block_ends_at_the_rare_op,
    gradients_on_again_inside,
    rare_op_under_inference_mode,
    nested_blocks,
    decorated_helper,
]


@pytest.mark.parametrize("fn", BLOCKS)
def test_a_block_that_turns_gradients_off_under_jit(fn, device):
    assert_matches_eager(fn, randn(device, 4))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def check_grad_mode(fn, device):
    compiled, x = assert_matches_eager(fn, randn(device, 4), wrap=fx), randn(device, 4)
    assert compiled._backend.subgraph_infos[0].split_reasons
    for mode in (True, True, False, False, True):
        with torch.set_grad_enabled(mode):
            results = compiled(x), fn(x)
            assert torch.is_grad_enabled() == mode
        ours, eager = (torch.utils._pytree.tree_leaves(result) for result in results)
        torch.testing.assert_close(ours, eager)
        assert [y.requires_grad for y in ours] == [y.requires_grad for y in eager]
        if mode:
            torch.testing.assert_close(*(torch.autograd.grad(sum(ys).sum(), x) for ys in (ours, eager)))


@pytest.mark.usefixtures("eager_for_inductor")
@pytest.mark.parametrize("fn", BLOCKS)
def test_a_no_grad_block_that_thunderfx_cuts(fn, device):
    check_grad_mode(fn, device)


@pytest.mark.slow
@pytest.mark.parametrize("fn", BLOCKS)
def test_a_no_grad_block_with_a_piece_that_inductor_compiles(fn, device):
    check_grad_mode(fn, device)


def test_a_grad_mode_that_the_function_leaves_behind_holds_at_every_call(device):
    def fn(x):
        y = x.sin()
        torch.set_grad_enabled(False)
        return y

    compiled, x = fx(fn), randn(device, 4)
    for _ in range(2):
        with torch.enable_grad():
            assert compiled(x).requires_grad and not torch.is_grad_enabled()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.layer_norm(F.elu(x), (8,), bias=x[0]).softmax(-1),
        lambda x: x.flip(0).amax(1),
        lambda x: x.max(1)[0],
        lambda x: x.index_add(0, x.argmax(0)[:4], source=x.cumsum(dim=1), alpha=2),
        lambda x: x.index_add(0, x.argmax(0)[:4], x),
        lambda x: x.diagonal(),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    ],
    ids=["composites", "prims", "two results", "keywords", "given twice", "correction", "attention"],
)
def test_thunders_grad_transform_takes_our_gradients(fn, device):
    x = randn(device, 4, 8)
    (actual,) = grad(jit(lambda x: fn(x).sin()))(x)
    torch.testing.assert_close(actual, torch.autograd.grad(fn(x).sin().sum(), x)[0])


def test_thunders_grad_transform_gives_each_dropout_one_mask_of_its_own(device):
    x, y = (torch.ones(256, device=device, requires_grad=True) for _ in range(2))
    dx, dy = grad(jit(lambda x, y: F.dropout(x, 0.5).exp() + F.dropout(y, 0.5).exp()))(x, y)
    assert not torch.equal(dx, dy)
    torch.testing.assert_close(dx.unique().cpu(), torch.tensor([0.0, 2 * math.exp(2)]))
