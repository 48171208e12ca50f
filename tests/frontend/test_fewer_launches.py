"""Work around the libraries that needs no launch of its own, through both ways in."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.support import assert_same, launches, randn
from tests.frontend.support import WAYS, jit
from thunder_fuser import fusions


@pytest.fixture(params=["jit", "backend"])
def wrap(request):
    torch._dynamo.reset()
    return WAYS[request.param]


def ops_of(compiled):
    assert launches(compiled), "nothing was fused"
    return [node for fusion in fusions(compiled) for node in fusion.graph.nodes]


def scattered_sums(compiled):
    return sum(node.op == "scatter" and node.attrs["combine"] == "add" for node in ops_of(compiled))


def experts(x, weights, chosen):
    order = torch.sort(chosen.flatten(), stable=True)[1]
    h = x[order // chosen.shape[1]].sin() * weights.flatten()[order].unsqueeze(1)
    places = torch.empty_like(order)
    places[order] = torch.arange(order.shape[0], device=x.device)
    return h[places].view(*chosen.shape, -1).sum(1)


def routed(device, tokens=10):
    return [randn(device, tokens, 4), randn(device, tokens, 3), torch.randint(4, (tokens, 3), device=device)]


def test_a_mixture_of_experts_has_no_scattered_sum(wrap, device):
    assert_same(compiled := wrap(experts), experts, routed(device))
    assert not scattered_sums(compiled)


def test_nor_has_it_with_sizes_that_change(device):
    def fn(x, chosen):
        return x[chosen.view(x.shape[0], 3).flatten().argsort(stable=True) // 3].sin()

    torch._dynamo.reset()
    compiled = WAYS["dynamic"](fn)
    for tokens in (10, 13):
        assert_same(compiled, fn, routed(device, tokens)[::2])
    assert not scattered_sums(compiled)


def written_order(order):
    order[0] = 1
    return order // 3


INDICES = {  # From an order of 30 to rows of 10, and whether each row is then taken equally often.
    "remainder": (lambda order: order % 10, True),
    "int32": (lambda order: order.argsort().int() // 3, True),
    "too few rows": (lambda order: order // 4, False),
    "uneven remainder": (lambda order: order % 7, False),
    "negative": (lambda order: order // 3 - 10, False),
    "a part": (lambda order: order[:20] // 3, False),
    "both": (lambda order: order // 2 % 10, False),
    "written": (written_order, False),
}


@pytest.mark.parametrize("name", INDICES)
def test_only_an_order_that_covers_the_rows_evenly_is_gathered(name, device):
    index, is_even = INDICES[name]

    def fn(x, values, keys):
        rows = index(keys.argsort())
        return x.index_add(1, rows, values[:, : rows.shape[0]])

    args = [randn(device, 2, 10, grad=False), randn(device, 2, 30, grad=False), randn(device, 30, grad=False)]
    if name == "negative":
        fn, args[1] = (lambda x, values, keys: values[index(keys.argsort())] + x.sum()), randn(device, 10, 2)
    assert_same(compiled := jit(fn), fn, args)
    assert scattered_sums(compiled) == (not is_even)


@pytest.mark.parametrize(("dtype", "is_returned"), [(torch.int64, True), (torch.uint8, False)])
def test_ranks_that_may_be_overwritten_or_have_overflowed_are_no_inverse(dtype, is_returned, device):
    def fn(x):
        order, counting = x.argsort(), torch.arange(300, device=device, dtype=dtype)
        ranks = torch.zeros_like(counting).scatter(0, order, counting)
        return x[order] * counting, ranks if is_returned else ranks + 1

    x = randn(device, 300)
    result, ranks = (compiled := jit(fn))(x)
    ranks += 1
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, fn(x)[0])))
    assert not scattered_sums(compiled)


def test_an_outer_product_joins_its_readers(wrap, device):
    def fn(frequencies, positions):
        return (frequencies @ positions).transpose(1, 2).cos(), frequencies[0] @ positions[1]

    args = [randn(device, 2, 5, 1, grad=False), randn(device, 2, 1, 7, grad=False)]
    assert_same(compiled := wrap(fn), fn, args)
    assert len(fusions(compiled)) == 1 and launches(compiled)
    with torch.profiler.profile() as profile:
        compiled(*args)
    assert not {"aten::mm", "aten::bmm"} & {event.name for event in profile.events()}


def test_an_outer_product_has_eagers_gradients(wrap, device):
    assert_same(compiled := wrap(lambda a, b: a @ b), torch.matmul, [randn(device, 3, 5, 1), randn(device, 1, 7)])
    assert launches(compiled)


def layers(x, *weights):
    with torch.autocast(x.device.type, torch.bfloat16):
        for weight in weights:
            x = F.linear(x, weight)
    return x


def casts_in(fusion):
    return sum(output.dtype == torch.bfloat16 for output in fusion.graph.outputs)


def test_the_weights_that_the_backward_saves_are_cast_in_one_launch(wrap, device):
    args = [randn(device, 12, 16, dtype=torch.bfloat16), *(randn(device, 16, 16) for _ in range(5))]
    assert_same(compiled := wrap(layers), layers, args)
    casts, _ = fusions(compiled)
    assert casts_in(casts) == 5 and sum(len(segment.launches) for segment in casts.segments) == 1


def test_casts_that_nothing_saves_come_early_only_if_they_are_small_beside_the_arguments(wrap, device):
    def casts(rows):
        args = [randn(device, rows, 4, dtype=torch.bfloat16, grad=False), *randn(device, 3, 4, 4, grad=False).unbind()]
        torch._dynamo.reset()
        assert_same(compiled := wrap(layers), layers, args)
        return list(map(casts_in, fusions(compiled)))

    assert (casts(12), casts(8192)) == ([1, 1, 1], [3])


def test_products_with_several_batch_axes_get_operands_that_need_no_copy(wrap, device):
    def fn(qkv):
        q, k, v = qkv.view(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)
        return ((q * 0.3) @ k.mT).softmax(-1) @ v

    compiled, x = wrap(fn), randn(device, 2, 5, 96)
    assert_same(compiled, fn, [x], rtol=1e-4, atol=1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(y := compiled(x), x, torch.ones_like(y))
    assert launches(compiled) and "aten::clone" not in {event.name for event in profile.events()}


def test_the_caller_may_write_to_such_a_product(wrap, device):
    def fn(q, k):
        return q.sin() @ k.mT, q.sin() @ k.mT

    def scaled(function):
        return lambda *args: [product.mul_(at + 2) for at, product in enumerate(function(*args))]

    compiled = wrap(fn)
    for _ in range(4):
        assert_same(scaled(compiled), scaled(fn), [randn(device, 2, 3, 4, 5) for _ in range(2)], rtol=1e-4, atol=1e-4)
    assert launches(compiled)


def test_the_gradient_of_a_products_bias_is_fused(wrap, device):
    def fn(bias, x, weight):
        return torch.addmm(bias, x, weight).tanh()

    assert_same(compiled := wrap(fn), fn, [randn(device, *shape) for shape in ((8,), (32, 4), (4, 8))])
    assert any(node.op == "sum" for node in ops_of(compiled))


def test_an_activation_in_place_keeps_the_gradients_channels_last(wrap, device):
    def fn(x, weight, other):
        skipped = F.relu(x + other, inplace=True)
        return F.conv2d(skipped, weight) + skipped

    shapes = (2, 64, 8, 8), (64, 64, 1, 1), (2, 64, 8, 8)
    args = [(randn(device, *shape) / 8).contiguous(memory_format=torch.channels_last).double() for shape in shapes]
    assert_same(compiled := wrap(fn), fn, args)
    assert "full" not in {node.op for node in ops_of(compiled)}


def test_an_optimizers_step_writes_everything_in_place(wrap, device):
    def fn(steps, weights, squares):
        torch._foreach_add_(steps, 1)
        torch._foreach_mul_(squares, 0.9)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_mul_(scales, steps)
        torch._foreach_sub_(weights, scales)

    def after(function):
        state = [[torch.ones(shape, device=device) for _ in range(3)] for shape in ((), (8, 16), (8, 16))]
        function(*state)
        return state

    torch.testing.assert_close(after(compiled := wrap(fn)), after(fn))
    (fusion,) = fusions(compiled)
    assert all(segment.cuda_source and not segment.allocations for segment in fusion.segments)
