"""The backend fuses, saves and simplifies as the Thunder executor does."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.backend.support import assert_matches_eager, assert_same, backend, bytes_beside, launches, randn, saved_by
from thunder_fuser import composites, fusions, why_unfused
from thunder_fuser.composites.table import Composite


def rms_norm_by_hand(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    ("fn", "floats_per_row"),
    [
        (lambda x, w: F.gelu(x + w), 0),
        (lambda x, w: F.dropout(x * w, 0.1), 0),
        (lambda x, w: F.layer_norm(x + F.dropout(x, 0.1), w.shape, w, w), 2),
        (rms_norm_by_hand, 1),
    ],
)
def test_the_backward_saves_only_inputs_and_row_statistics(fn, floats_per_row, device):
    args = randn(device, 32, 64, dtype=torch.bfloat16), randn(device, 64, dtype=torch.bfloat16)
    compiled = backend(fn)
    result, saved = saved_by(lambda: compiled(*args))
    result.backward(torch.ones_like(result))
    assert bytes_beside(saved, args) == 32 * 4 * floats_per_row
    assert len(fusions(compiled)) == 2 and not why_unfused(compiled)


def test_dropouts_backward_draws_the_same_mask(device):
    x = torch.ones(1000, device=device, requires_grad=True)
    result = backend(lambda x: F.dropout(x * 1, 0.25, inplace=True))(x)
    result.sum().backward()
    assert torch.equal(result, x.grad) and 700 < result.count_nonzero() < 800


def test_cross_entropy_saves_the_logits_and_a_few_numbers_a_row(device):
    def fn(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    args = randn(device, 16, 500, dtype=torch.bfloat16), torch.randint(500, (16,), device=device)
    compiled = assert_matches_eager(fn, *args)
    assert launches(compiled) <= 3
    assert 0 < bytes_beside(saved_by(lambda: compiled(*args))[1], args) <= 16 * 20


def test_a_new_composite_is_one_entry(device, monkeypatch):
    """Its gradient is planted, to show that it is the one in use. At other sizes the function runs in torch."""

    def define(a):
        return a - a.tanh(), lambda g: [(a, g * 7.0)]

    monkeypatch.setitem(composites.COMPOSITES, F.tanhshrink, Composite(define, lambda a: a.shape[0] < 6))
    compiled = backend(lambda x: F.tanhshrink(x) * 2, dynamic=True)
    x = randn(device, 4)
    compiled(x).sum().backward()
    assert x.grad.tolist() == [14.0] * 4
    assert_same(compiled, lambda x: F.tanhshrink(x) * 2, [randn(device, 8)])
    assert why_unfused(compiled) == ["tanhshrink: its composite does not take these sizes"]


def test_an_unused_result_costs_no_zeros(device):
    def fn(x):
        logits = x.tanh()
        return logits.square().mean(), logits

    x, compiled = randn(device, 16, 32), backend(fn)
    (gradient,) = torch.autograd.grad(compiled(x)[0], x)
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x)[0], x)[0])
    assert "strides=(0, 0)" in fusions(compiled)[-1].repro()


def test_a_cotangent_with_its_results_strides_is_not_copied(device):
    x, compiled = randn(device, 4, 8), backend(lambda x: x.t().sin())
    result = compiled(x)
    result.backward(torch.ones_like(result))
    assert fusions(compiled)[-1].repro().count("strides=(1, 8)") >= 1
    assert "(8, 4), strides=(4, 1)" not in fusions(compiled)[-1].repro()
    assert_matches_eager(lambda x: x.sin().expand(3, 4, 8), x)


def attention_calls(compiled, args):
    """The shapes that each attention kernel gets."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compiled(*args)
    calls = (event for event in profile.events() if event.name.startswith("aten::_scaled_dot_product"))
    return [[shape for shape in event.input_shapes if shape] for event in calls]


def attend(mask_of):
    def fn(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
        positions = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q * 2, k, v, mask_of(positions[:, None] - positions))

    return fn


def heads(device, length):
    dtype = torch.float16 if device == "cuda" else torch.float32
    return [randn(device, 2, count, length, 16, dtype=dtype) for count in (4, 2, 2)]


def tolerances(device):
    return {"atol": 2e-2, "rtol": 2e-2} if device == "cuda" else {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("mask_of", [lambda d: d >= 0, lambda d: d < 99, lambda d: None], ids=["causal", "all", "none"])
def test_a_constant_mask_is_folded_and_heads_are_not_repeated(mask_of, device):
    args = heads(device, 8)
    compiled = assert_matches_eager(attend(mask_of), *args, unfused=None, **tolerances(device))
    assert attention_calls(compiled, args) == [[list(x.shape) for x in args]]


def test_a_window_is_folded_only_at_the_lengths_at_which_it_is_causal(device):
    fn = attend(lambda distance: (distance >= 0) & (distance < 10))
    compiled = backend(fn, dynamic=True)
    for length, operands in ((8, 3), (24, 4)):
        args = heads(device, length)
        assert_same(compiled, fn, args, **tolerances(device))
        assert [len(shapes) for shapes in attention_calls(compiled, args)] == [operands]


def test_a_mask_that_is_an_input_or_a_draw_stays(device):
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q * 2, k, v, bias, enable_gqa=True)

    args = heads(device, 8)
    assert_matches_eager(fn, *args, randn(device, 8, 8, dtype=args[0].dtype), unfused=None, **tolerances(device))
    drawn = backend(attend(lambda d: (torch.rand(d.shape, device=device) < 0.5) | (d == 0)))
    assert not torch.equal(drawn(*args), drawn(*args))


torch.library.define("backend_tests::mul", "(Tensor(a!) x) -> ()")
torch.library.impl("backend_tests::mul", "CompositeExplicitAutograd", lambda x: x.mul_(2) is None or None)
WRITES = {
    "method": lambda few, many: few.mul_(2),
    "copy": lambda few, many: many[:, 1].zero_(),
    "foreach": lambda few, many: torch._foreach_mul_([few[0]], 2),
    "flag": lambda few, many: F.relu(few, True),
    "out": lambda few, many: torch.mul(few, 2, out=few),
    "custom op": lambda few, many: torch.ops.backend_tests.mul(few),
    "data": lambda few, many: few.data.mul_(2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_heads_that_are_written_are_not_taken_for_repeated_ones(write, device):
    def fn(q, k, v):
        many = [x.repeat_interleave(2, 1) for x in (k, v)]
        write(k, many[0])
        return F.scaled_dot_product_attention(q * 2, *many)

    assert_matches_eager(fn, *(x.detach() for x in heads(device, 8)), unfused=None, **tolerances(device))


def test_heads_that_are_tiled_are_not_taken_for_repeated_ones(device):
    def fn(q, k, v):
        k, v = (x[:, None].expand(-1, 2, -1, -1, -1).reshape(q.shape) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    assert_matches_eager(fn, *(x.detach() for x in heads(device, 8)), unfused=None, **tolerances(device))


def test_the_users_choice_of_back_end_holds(device):
    def fn(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(lambda d: d >= 0)(*args)

    args = heads(device, 8)
    assert attention_calls(assert_matches_eager(fn, *args, unfused={"bmm"}, **tolerances(device)), args) == []


def test_results_have_eagers_strides(device):
    def fn(x, weight, other):
        y = F.batch_norm(F.conv2d(x, weight), None, None, training=True).relu()
        turned = other.t().sin()
        return y, torch.cat([y, y], 1), y.contiguous(), turned, turned.t()[1:], other.t().contiguous()

    x = randn(device, 2, 4, 5, 5, grad=False).contiguous(memory_format=torch.channels_last).requires_grad_()
    args = x, randn(device, 4, 4, 1, 1), randn(device, 3, 7)
    assert_matches_eager(fn, *args, unfused={"convolution", "convolution_backward"}, rtol=1e-3, atol=1e-3)


def test_a_read_by_address_sees_eagers_memory(device):
    def fn(x):
        copied, turned = x[1:].clone(), x.t() * 3
        return copied.as_strided((2, 2), (3, 1), 1) * 2, turned.as_strided((4,), (2,)) * 2, turned.t().view(torch.int32)

    assert_matches_eager(fn, randn(device, 4, 6, grad=False))


def test_a_backward_rounds_scaled_logits_as_its_forward_did(device):
    """The emulator contracts nothing, so there only the source shows it."""

    def fn(x, labels):
        return F.cross_entropy(x * 1.1e7, labels)

    compiled = assert_matches_eager(fn, randn(device, 8, 32), torch.randint(32, (8,), device=device))
    (line,) = (line for line in fusions(compiled)[1].segments[-1].cuda_source.splitlines() if "expf(" in line)
    assert "rounded_mul(" in line
