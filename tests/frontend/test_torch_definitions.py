"""Calls that Thunder lacks or gets wrong are traced as torch defines them."""

import collections
import math
import re

import pytest
import torch
import torch.nn.functional as F
from thunder.core.transforms import grad
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import assert_matches_eager, fake, fx, jit, randn, traced, work
from tests.opinfos.judge import Expectation, observe
from tests.opinfos.torch_jobs import interpreted
from tests.opinfos.torch_samples import Program
from thunder_fuser import fusions, why_unfused

Pair = collections.namedtuple("Pair", "first second")

FUSED = [
    # Thunder's fallbacks lose or mistake the gradient.
    "torch.hstack([A, B])", "torch.column_stack((A, B[:, 0]))", "torch.norm(A, inf)", "torch.linalg.matrix_norm(A, 1)",
    # It lacks the function, the method, the property or the operator.
    "torch.linspace(0, 1, 4, device=A.device) * A", "torch.eye(3, 4, device=A.device) + A", "A.mH + 1", "A % 2",
    "A.broadcast_to(2, 3, 4) * 2", "torch.ops.aten.hardswish(A)", "A.clone().sgn_()",
    # It lacks the argument.
    "A.cumsum(axis=1)", "A.max(axis=1)", "A.sum(axis=1, keepdims=True)", "torch.flip(A, dims=(0,))", "A[-8:] * 2",
    "torch.cumsum(DATA, 1, out=torch.empty_like(DATA))", "torch.add(DATA, 1, out=DATA)", "A[True] * 2",
    "torch.cat([DATA.new_empty(0), IMAGE], -2)", "F.one_hot(INDEX, 4)",
    "F.lp_pool2d(IMAGE.abs(), 2, 2, ceil_mode=True)",
    # Its result has another type, or does not require grad.
    "torch.atleast_2d([A[0] * 2, B])", "torch.arange(0, device=A.device) * 2", "A.floor()", "A.clone().zero_()",
    "F.hardtanh(INDEX * 2, 1.0, 3.0)", "F.threshold(-INDEX, -0.5, 7)", "torch.copysign(A, -0.0)",
    "torch.add(DATA.bfloat16(), DATA > 0, alpha=0.5)",
    # It updates copies of the statistics.
    "F.instance_norm(IMAGE, DATA[:, 0], DATA.abs()[:, 1])",
    # Results have names, or are constants.
    "A.topk(2)", "Pair(first=A.sin(), second=A.max(1).indices)", "torch.aminmax(DATA, dim=1)",
    "A.sin(), B.detach() * 2, torch.zeros_like(A), A.new_zeros(2)", "torch.ops.aten.max(A, 1)",
    # Strides follow the operands where eager's do.
    "torch.xlogy(A.T, B.abs().T)", "torch.fliplr(A.T)", "DATA.long().T.softmax(0, dtype=torch.float64)",
    "F.log_softmax(DATA.long().T, 0, dtype=torch.float32)",
]  # fmt: skip
RUN_BY_TORCH = [
    "DATA.scatter_(1, INDEX[None], 2.0, reduce='add')", "A.clone().index_add_(0, INDEX[:0], B[:0])",
    "A.clone().fill_diagonal_(2)", "torch.linalg.svd(A, full_matrices=False).S", "A.median(1)", "torch.cov(A)",
    "F.binary_cross_entropy(A.sigmoid(), DATA.sigmoid(), DATA.abs())[None].i0()", "A.diagonal()",
    "torch.einsum('ii->i', A[:3, :3])", "F.interpolate(IMAGE, (3, 2), mode='bilinear', antialias=True)",
    "(torch.complex(A, B) * torch.complex(B, A)).exp()", "A.index_put((DATA[:, 0] > 0,), B[0], accumulate=True)",
    "F.embedding(INDEX, A, padding_idx=-1, max_norm=0.5)", "torch.round(A, decimals=1)", "A.repeat(0, 1)",
    "A[INDEX[0], :, None]", "A.T.rot90()",
]  # fmt: skip


def program_of(source, device):
    given = {"A": randn(device, 3, 4), "B": randn(device, 3, 4), "DATA": randn(device, 3, 4, grad=False)}
    given |= {"IMAGE": randn(device, 2, 3, 6, 5), "INDEX": torch.tensor([2, 0], device=device)}
    used = [name for name in given if re.search(rf"\b{name}\b", source)]
    for at, name in enumerate(used):
        source = re.sub(rf"\b{name}\b", f"t{at}", source)
    return Program(source, [given[name] for name in used], {"op": None, "F": F, "Pair": Pair})


def compiled_as_in_eager(source, device):
    program = program_of(source, device)
    with interpreted():
        seen, compiled = observe(program, jit)
    assert list(Expectation(program, torch.float32).differences(seen)) == []
    return compiled


@pytest.mark.parametrize("source", FUSED)
def test_a_call_is_fused_as_torch_defines_it(source, device):
    compiled = compiled_as_in_eager(source, device)
    assert fusions(compiled) and why_unfused(compiled) == []


@pytest.mark.parametrize("source", RUN_BY_TORCH)
def test_any_other_call_is_run_and_differentiated_by_torch(source, device):
    assert why_unfused(compiled_as_in_eager(source, device))


def test_torchs_definition_joins_the_region_around_it(device):
    def fn(x, y):
        return (torch.hstack([x.sin(), y]) * torch.linspace(0, 1, 8, device=x.device)).tanh()

    compiled = assert_matches_eager(fn, randn(device, 3, 4), randn(device, 3, 4))
    assert work(compiled) == work(compiled, backward=True) == ["fusion"]


def test_a_gpus_call_is_traced_without_one():
    compiled = traced(lambda x, y: torch.hstack([x, y]).i0().sin(), *[fake(3, 4, grad=False)] * 2)
    assert work(compiled) == ["fusion", "torch_i0", "fusion"]


@pytest.mark.parametrize("draw", [lambda x: F.alpha_dropout(x, 0.5, True), lambda x: x * torch.poisson(x.detach() + 9)])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_backward_sees_the_forwards_random_numbers(draw, is_checkpointed, device):
    def block(x):
        return draw(x).square() / 2, draw(x)

    x = torch.ones(64, device=device, requires_grad=True)
    with interpreted():
        half_square, other = jit(lambda x: checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x))(
            x
        )
        (gradient,) = torch.autograd.grad(half_square.sum(), x)
    assert not torch.allclose(other.square() / 2, half_square)
    assert len(torch.stack([half_square, gradient]).unique(dim=1).T) == len(half_square.unique()) > 1


def test_a_checkpoint_around_the_call_gets_torchs_saved_tensors(device):
    x, compiled = randn(device, 4, 4), jit(lambda x: torch.linalg.matrix_exp(x))
    result = checkpoint(compiled, x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, torch.linalg.matrix_exp(x))))


def test_a_missing_derivative_raises_only_if_it_is_needed(device):
    compiled, x = jit(torch.igamma), torch.rand(4, device=device, requires_grad=True)
    assert_matches_eager(lambda a, x: torch.igamma(a, x) * 2, x.detach(), x)
    with pytest.raises(NotImplementedError, match="igamma"):
        compiled(x, x.detach()).sum().backward()


def test_autocast_is_torchs(device):
    x, w = randn(device, 2, 3, 9), randn(device, 3, 2, 3)
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(lambda x, w: F.conv_transpose1d(x, w) * 2, x, w)


def test_thunders_grad_transform_gets_torchs_gradient(device):
    x = randn(device, 4)
    torch.testing.assert_close(grad(jit(lambda x: torch.hstack([x, x]).i0()))(x)[0], 2 * torch.special.i1(x))


def test_a_parameter_that_the_loss_leaves_out_has_no_gradient(device):
    x, used, unused = (randn(device, 4) for _ in range(3))
    with interpreted():
        jit(lambda x, used, unused: (x * used, x * unused))(x, used, unused)[0].sum().backward()
    assert unused.grad is None and used.grad.equal(x) and x.grad.equal(used)


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_layer(kind, device):
    program = Program("op(t0)", [randn(device, 5, 2, 3)], {"op": kind(3, 4, 2).to(device)})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), interpreted():
        assert list(Expectation(program, torch.float32).differences(observe(program, jit)[0])) == []


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x.nonzero(), "depends on the data"),
        (lambda x: F.one_hot(x.long()), "depends on the data"),
        (lambda x: x.clone().t_(), "shape or strides in place"),
        (lambda x: torch.linspace(0, 1, 2, requires_grad=True), "requires grad"),
    ],
)
def test_what_a_trace_cannot_hold_is_named(fn, cause, device):
    with pytest.raises(NotImplementedError, match=cause):
        jit(fn)(torch.ones(2, 2, device=device))


def test_a_shape_that_samples_cannot_tell_is_checked_in_each_call(device):
    compiled = jit(lambda x, stop: torch.arange(0, stop.item(), 1, device=x.device).i0())
    assert compiled(*[torch.ones((), device=device)] * 2).shape == (1,)
    with pytest.raises(NotImplementedError, match="depends on the data"):
        compiled(*[torch.full((), 3.0, device=device)] * 2)


def test_a_class_that_is_out_of_range_is_an_error(device):
    if device == "cuda":
        pytest.skip("the error would end this process's use of the GPU")
    with pytest.raises(RuntimeError, match=r"index|range"):
        jit(lambda x: F.one_hot(x, 4))(torch.tensor([1, 4]))


@pytest.mark.parametrize("index", [[2, 0], [2, 0, 2, 2]])
def test_the_backend_differentiates_the_value_of_index_fill(index, device):
    def fn(x, index, value):
        return x.sin().index_fill_(1, index, value)

    with FakeTensorMode():
        try:
            torch.ops.aten._unique(torch.empty(2, dtype=torch.int64))
        except RuntimeError:
            pytest.skip("this torch knows that it cannot trace the gradient, and runs the function in eager")
    torch.compiler.reset()
    args = randn(device, 2, 3), torch.tensor(index, device=device), randn(device)
    compiled = assert_matches_eager(fn, *args, wrap=lambda fn: torch.compile(fn, backend="thunder_fuser"))
    assert why_unfused(compiled) == []


def test_through_the_backend_dropout_in_evaluation_returns_its_operand(device):
    def fn(x):
        h = x * 2
        F.dropout(h, 0.5, False).relu_()
        return h + 1

    with interpreted():
        assert_matches_eager(fn, randn(device, 8), wrap=lambda fn: torch.compile(fn, backend="thunder_fuser"))


def test_a_large_offset_costs_the_gradient_of_logcumsumexp_no_digits(device):
    x = (randn(device, 4, 9, grad=False) + 10_000).requires_grad_()
    with interpreted():
        (gradient,) = torch.autograd.grad((compiled := jit(lambda x: x.logcumsumexp(1)))(x).sum(), x)
    (exact,) = torch.autograd.grad(x.double().logcumsumexp(1).sum(), x)
    torch.testing.assert_close(gradient, exact)
    assert fusions(compiled)


def test_the_items_of_a_list_are_traced_and_guarded(device):
    compiled, x = jit(lambda x, shape, more: torch.vstack([x.reshape(shape), *more]).sum(0)), randn(device, 6)
    with interpreted():
        for shape in ([2, 3], [3, 2]):
            more = [randn(device, shape[1])]
            torch.testing.assert_close(compiled(x, shape, more), x.reshape(shape).sum(0) + more[0])
        indices, values = [torch.tensor([1, 2], device=device)], randn(device, 2)
        assert_matches_eager(lambda x, indices, values: x.index_put(indices, values), x, indices, values)


def test_a_question_that_thunder_answers_is_still_answered(device):
    assert jit(lambda x: x.is_contiguous())(randn(device, 2))


def test_thunderfx_runs_a_factory_inside_a_checkpoint(device):
    def scaled(x):
        return x * torch.eye(4, device=x.device) + torch.logspace(0, math.e, 4, device=x.device)

    with interpreted():
        compiled = assert_matches_eager(
            lambda x: checkpoint(scaled, x, use_reentrant=False), randn(device, 4, 4), wrap=fx
        )
    assert why_unfused(compiled) == []


def test_zeta_has_its_gradient(device):
    x = randn(device, 4, grad=False).abs().add(1).requires_grad_()
    results = (fn(x).sum() for fn in (jit(lambda x: torch.special.zeta(2.0, x)), lambda x: torch.special.zeta(2.0, x)))
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


def test_a_matmul_with_an_empty_operand_has_its_gradients(device):
    assert_matches_eager(lambda x, y: x @ y.sin(), randn(device, 0, 1, 2), randn(device, 2, 8))
