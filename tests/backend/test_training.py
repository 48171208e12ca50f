"""What training scripts do around and inside compiled code."""

import copy
import functools
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.backend.support import (
    assert_matches_eager,
    assert_same,
    assert_same_step,
    backend,
    bytes_beside,
    launches,
    left_to_torch,
    randn,
    saved_by,
)
from thunder_fuser import FusionError, fusions

MATMULS = {"mm"}


def small_model(device):
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.LayerNorm(16), nn.Linear(16, 4)).to(
        device
    )


def test_autocast_with_a_scaler_skips_the_steps_that_eager_skips(device):
    x, labels = randn(device, 12, 8, grad=False), torch.randint(4, (12,), device=device)

    def train(model, wrap):
        loss_of = wrap(lambda x: F.cross_entropy(model(x), labels))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=2.0**21)
        for _ in range(7):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss_of, (loss, scaler.get_scale(), model.state_dict())

    model = small_model(device)
    compiled, actual = train(copy.deepcopy(model), backend)
    torch.testing.assert_close(actual, train(model, lambda fn: fn)[1], atol=5e-3, rtol=5e-3)
    assert 2.0**14 < actual[1] < 2.0**21 and launches(compiled)


def block(x, weight, dropout=0.0):
    return x + F.dropout(F.gelu(x @ weight), dropout) @ weight.t()


def blocks(wrap, x, weight, dropout=0.0):
    for _ in range(2):
        x = wrap(block)(x, weight, dropout)
    return x


def checkpointed(fn, **options):
    return functools.partial(checkpoint, fn, use_reentrant=False, **options)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_inside_saves_only_what_enters_it(autocast, device):
    def fn(x, weight):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return blocks(checkpointed, x, weight)

    x, weight = randn(device, 32, 8), (randn(device, 8, 64, grad=False) / 8).requires_grad_()
    tolerance = 0.15 if autocast else 1e-4
    compiled = assert_matches_eager(fn, x, weight, unfused=MATMULS, atol=tolerance, rtol=tolerance)
    assert bytes_beside(saved_by(lambda: compiled(x, weight))[1], (x, weight)) == x.nbytes


def test_a_checkpoints_policy_decides_what_is_saved(device):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    fn = checkpointed(lambda x, weight: (x.sin() @ weight).exp().sin(), context_fn=contexts)
    args = randn(device, 32, 8), (randn(device, 8, 64, grad=False) / 8).requires_grad_()
    compiled = assert_matches_eager(lambda *args: fn(*args), *args, unfused=MATMULS, atol=1e-4, rtol=1e-4)
    assert bytes_beside(saved_by(lambda: compiled(*args))[1], args) == 32 * 64 * 4


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("place", ["inside", "around", "around, reentrant"])
def test_a_checkpoint_draws_the_same_masks_again(place, autocast, device):
    args = randn(device, 16, 8), randn(device, 8, 8)

    def gradients(fn):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in args]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            result, saved = saved_by(lambda: fn(*leaves, 0.5))
        result.sum().backward()
        return result, [leaf.grad for leaf in leaves], bytes_beside(saved, leaves)

    plain = backend(functools.partial(blocks, lambda fn: fn))
    compiled = backend(functools.partial(blocks, checkpointed)) if place == "inside" else plain
    fn = compiled if place == "inside" else checkpointed(plain) if place == "around" else None
    *actual, saved = gradients(fn or functools.partial(checkpoint, plain, use_reentrant=True))
    *expected, unchecked = gradients(plain)
    torch.testing.assert_close(actual, expected, **({"atol": 0.5, "rtol": 0.05} if autocast else {}))
    assert saved < unchecked / 2 and launches(compiled)


def test_running_statistics_and_a_write_in_place(device):
    x = randn(device, 12, 8, grad=False)
    compiled = assert_same_step(small_model(device), lambda model: model(x).square().mean())
    assert left_to_torch(compiled) == {"addmm", "mm"}


def test_inputs_are_written_in_order(device):
    def fn(a, b, cache, x):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        scaled = x * cache
        cache[1:].mul_(2)
        return scaled.detach() + cache, a[0]

    assert_matches_eager(fn, *(randn(device, 4, 4, grad=False) for _ in range(4)))


def test_the_backward_reads_what_an_input_held_before_its_write(device):
    def step(x, state):
        before = state + 1
        state.add_(x)  # It now requires grad, so torch writes it after our forward.
        return before.sin() * x + state.cos()

    def around(step):
        return lambda x, state: step(x, state.clone())

    compiled = backend(step, fullgraph=True)
    for requires_grad in (False, True):
        assert_same(around(compiled), around(step), [randn(device, 4, 4), randn(device, 4, 4, grad=requires_grad)])
        assert launches(compiled)


def test_results_can_be_written_and_keep_their_aliases(device):
    def fn(x, weight):
        y = (x @ weight).sin() + 1
        return x @ weight, y, y[0]

    def use(fn):
        def run(*args):
            product, y, row = fn(*args)
            return product.relu_(), y.mul_(2), row

        return run

    assert_same(use(backend(fn)), use(fn), [randn(device, 2, 3, 4), randn(device, 4, 4)], atol=1e-4, rtol=1e-4)


def test_a_write_to_a_saved_tensor_and_a_second_backward_are_reported(device):
    x, compiled = randn(device, 8), backend(lambda x: x.sin().sum())
    loss = compiled(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = compiled(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(compiled(x), x, create_graph=True)[0].sum().backward()


def test_a_forward_without_a_backward_frees_its_memory_at_once(device):

    x, compiled = randn(device, 4, 4), backend(lambda x: (x @ x).sigmoid())
    compiled(x)
    gc.disable()
    try:
        memory = weakref.ref(compiled(x).untyped_storage())
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.slow)])
def test_clipping_adamw_and_an_average_take_a_few_launches(count, device):
    def job(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(randn(device, 3 + at % 4, 8)) for at in range(count)]
        averages = [torch.zeros_like(x) for x in parameters]
        optimizer = torch.optim.AdamW(parameters, 0.1, foreach=True, capturable=device == "cuda")

        @torch.no_grad()
        def update():
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(averages, parameters, 0.1)

        update = wrap(update)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            update()
        return update, (parameters, averages)

    compiled, actual = job(backend)
    torch.testing.assert_close(actual, job(lambda fn: fn)[1])
    assert 0 < launches(compiled) <= 10
    assert left_to_torch(compiled) <= {"_foreach_norm"}


@torch.library.custom_op("backend_tests::first_row_in_memory", mutates_args=())
def first_row_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((3,), (1,), 0).clone()


@torch.library.custom_op("backend_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


first_row_in_memory.register_fake(lambda x: x.new_empty(3))


def test_custom_ops_get_eagers_strides_and_may_write(device):
    def fn(x):
        y = x.t().sin()
        double_(y)
        double_(x)
        return first_row_in_memory(y) + first_row_in_memory(x[1:].clone()) + 1

    compiled = assert_matches_eager(fn, randn(device, 3, 4, grad=False), unfused=None)
    assert "backend_tests::first_row_in_memory" in left_to_torch(compiled)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.save_for_backward(F.gelu(x), calls)
        return x.softmax(-1)

    @staticmethod
    def backward(ctx, g):
        kept, calls = ctx.saved_tensors
        calls.add_(1)
        return -g * kept, None


def test_an_autograd_function_is_fused_with_its_own_backward(device):
    assert_matches_eager(
        lambda x, calls: Reversed.apply(x * 2, calls), randn(device, 4, 8), torch.zeros(1, device=device)
    )


def test_transforms_and_control_flow_inside(device):
    def fn(x):
        slopes = torch.func.vmap(torch.func.grad(lambda row: F.gelu(row).softmax(0)[0]))(x)
        return torch.cond(x.sum() > 0, lambda x: F.silu(x), lambda x: x.cos(), (x * 2,)) + slopes

    compiled = assert_matches_eager(fn, randn(device, 4, 8), unfused=None)
    assert "cond" in left_to_torch(compiled)


def test_vmap_around_a_composite_of_unbatched_tensors(device):
    def fn(x, w):
        return torch.vmap(lambda row: row * F.gelu(w))(x)

    assert_matches_eager(fn, randn(device, 4, 8), randn(device, 8))


def test_ops_with_ordered_effects(device, capfd):
    def fn(x):
        torch.ops.aten._print("one step")
        return torch.linalg.inv(x + 4 * torch.eye(3, device=device)).sin()

    assert_matches_eager(fn, randn(device, 3, 3), unfused=None)
    assert capfd.readouterr().out.count("one step") == 2


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(torch.rand_like(x))
        return x + y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], g * torch.rand_like(g)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_second_backward_repeats_the_forwards_draws_and_not_its_own(dropout, device):
    args = randn(device, 64), randn(device, 64)
    compiled = backend(lambda x, y: F.dropout(Noisy.apply(x, y), dropout).sum(), fullgraph=True)
    loss = compiled(*args)
    first, second = (torch.autograd.grad(loss, args, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert not left_to_torch(compiled)


def test_batched_cotangents_are_refused(device):
    x, compiled = randn(device, 4), backend(lambda x: x.sin() * 2)
    with pytest.raises(FusionError, match="batched by vmap"):
        torch.autograd.functional.jacobian(compiled, x, vectorize=True)
    torch.testing.assert_close(torch.autograd.functional.jacobian(compiled, x), 2 * x.cos().diag())


def test_nested_regions(device):
    region = torch.compiler.nested_compile_region(lambda x: F.gelu(x).softmax(-1))
    assert_matches_eager(lambda x: region(region(x)), randn(device, 4, 8))


def test_a_change_of_shape_in_place(device):
    assert_matches_eager(lambda x: F.gelu(x).t_().softmax(-1).unsqueeze_(0), randn(device, 4, 4, grad=False))


def test_graph_breaks(device):
    def fn(x):
        y = x.sin()
        return y.exp() if y.sum().item() > 0 else y.cos()

    compiled = backend(fn)
    for x in (torch.ones(4, device=device), -torch.ones(4, device=device)):
        assert_same(compiled, fn, [x.requires_grad_()])
        assert len(fusions(compiled)) == 4


def test_inference_mode(device):
    model, x = small_model(device).eval(), randn(device, 4, 8)
    compiled = backend(model)
    with torch.inference_mode():
        result = compiled(x.clone())
    torch.testing.assert_close(result, model(x))
    assert result.is_inference() and launches(compiled)


def test_a_module_compiled_in_place_is_still_the_module(device):
    model, x = small_model(device).eval(), randn(device, 4, 8)
    expected, names = model(x), list(model.state_dict())
    outer = Outer(model)
    outer.compile(backend="thunder_fuser")
    torch.testing.assert_close(outer(x), expected)
    assert launches(outer) and launches(nn.Sequential(outer))
    assert list(outer.inner.state_dict()) == names

    compiled, stored = backend(outer), io.BytesIO()
    torch.save(compiled, stored)
    stored.seek(0)
    for twin in (copy.deepcopy(compiled), torch.load(stored, weights_only=False)):
        twin.load_state_dict({name: x * 0 for name, x in twin.state_dict().items()})
        assert not twin(x).any() and launches(twin)
    torch.testing.assert_close(outer(x), expected)


class Outer(nn.Module):
    """Dynamo of torch 2.11 does not begin to trace in a module of torch's own that is compiled in place."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_a_tensor_subclass_is_fused_through_its_parts(device):
    from torch.testing._internal.two_tensor import TwoTensor

    def fn(x):
        return F.layer_norm(x, (8,)).relu()

    compiled, parts = backend(fn), [randn(device, 4, 8) for _ in range(2)]
    pair = TwoTensor(*(x.detach() for x in parts)).requires_grad_()
    compiled(pair).square().sum().backward()
    expected = [torch.autograd.grad(fn(x).square().sum(), x)[0] for x in parts]
    torch.testing.assert_close([pair.grad.a, pair.grad.b], expected)
    assert launches(compiled)


def _rounded_after_use(x):
    y = x.sigmoid()
    y.data[0].round_()
    return y * 2


def _operand_changed_after_use(x):
    y = x + 1
    result = y.softmax(0) * y.relu()
    y.data.neg_()
    return result


@pytest.mark.parametrize("fn", [_rounded_after_use, _operand_changed_after_use])
def test_after_a_write_through_data_a_gradient_reads_what_eagers_does(fn, device):
    assert fusions(assert_matches_eager(fn, randn(device, 3, 4)))


@pytest.mark.parametrize("earlier_calls", [1, 4])
def test_a_written_argument_that_comes_to_overlap_another_is_reported(earlier_calls, device):
    compiled, x = backend(lambda a, b: a.add_(1) * b), torch.ones(8, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(earlier_calls):
            compiled(x[:4], x[4:])
    with pytest.warns(RuntimeWarning, match="shares memory with another of its inputs"):
        compiled(x[:4], x[:4])
    assert launches(compiled)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_arguments_that_interleave_from_the_start_are_not_reported(device):
    compiled, x = backend(lambda a, b: a.add_(1) * b), torch.ones(4, 4, device=device)
    for step in range(3):
        torch.testing.assert_close(compiled(x[:, :2], x[:, 2:]), x.new_full((4, 2), 2 + step))
    assert launches(compiled)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_written_view_that_interleaves_with_another_may_move(dynamic, device):
    def step(current, following):
        following.copy_(current * 2 + 1)

    def fill(function):
        tokens = torch.zeros(2, 6, device=device)
        for at in range(5):
            function(tokens[:, at], tokens[:, at + 1])
        function(tokens[:, 5], apart := torch.zeros_like(tokens)[:, 1])
        return tokens, apart

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(fill(compiled := backend(step, dynamic=dynamic)), fill(step))
    assert launches(compiled) and (dynamic or any("runs a graph in eager" in str(x.message) for x in caught))


@pytest.mark.filterwarnings("ignore:thunder_fuser runs a graph in eager")
def test_a_view_beside_two_that_overlap_may_move(device):
    def fn(a, b, other):
        a.add_(1)
        return b + other

    compiled = backend(fn)
    for start in (8, 12):
        pair = [torch.arange(20.0, device=device) for _ in range(2)]
        found = [f(x[:4], x[2:6], x[start : start + 4]) for f, x in zip((compiled, fn), pair, strict=True)]
        torch.testing.assert_close((found[0], pair[0]), (found[1], pair[1]))
    assert launches(compiled)


@pytest.mark.filterwarnings("error:thunder_fuser runs a graph in eager")
@torch.inference_mode()
def test_views_that_overlap_and_are_only_read_may_move_and_stay_compiled(device):
    compiled = backend(lambda a, b: a * b)
    for row in torch.rand(2, 8, device=device):
        torch.testing.assert_close(compiled(row[:4], row[2:6]), row[:4] * row[2:6])
    assert launches(compiled)


@pytest.mark.filterwarnings("error:thunder_fuser runs a graph in eager")
def test_written_views_that_lie_apart_may_move_and_stay_compiled(device):
    compiled, cache = backend(lambda k, v: k.add_(1) * v.add_(2)), torch.zeros(3, 2, 8, device=device)
    assert [compiled(*layer)[0].item() for layer in cache] == [2] * 3 and cache.mean().item() == 1.5
    assert launches(compiled)


def test_an_expanded_result_whose_dynamic_sizes_turn_out_to_be_fixed(device):
    def fn(x):
        return x.sigmoid().expand(2, -1, -1)[:, :, ::2], x.reshape(24).cos(), x[:, :1] + x.new_ones(4, 3)

    assert_matches_eager(fn, randn(device, 4, 6), options={"dynamic": True})
