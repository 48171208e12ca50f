import math
import threading

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import fx, jit, launches, work

SHAPE = (64, 128)


def ones(device, grad=False):
    return torch.ones(SHAPE, device=device, requires_grad=grad)


def test_dropout_is_one_kernel_and_the_backward_draws_the_same_mask(device):
    jitted = jit(lambda x: F.dropout(x * 2, 0.25).t().contiguous())
    x = ones(device, grad=True)
    result = jitted(x)
    result.backward(torch.ones_like(result))
    torch.testing.assert_close(x.grad, result.t())
    assert set(result.unique().tolist()) == {0.0, torch.tensor(2 / 0.75).item()}
    assert abs((result == 0).float().mean() - 0.25) < 0.02
    assert work(jitted) == ["draw_seed", "fusion"] and launches(jitted) == 2


def test_a_seed_repeats_a_run_and_draws_differ(device):
    jitted = jit(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    torch.manual_seed(3)
    draws = [*jitted(ones(device)), *jitted(ones(device)), torch.rand(SHAPE, device=device)]
    torch.manual_seed(3)
    torch.testing.assert_close(jitted(ones(device)), draws[:2], atol=0, rtol=0)
    correlations = torch.stack(draws).flatten(1).corrcoef() - torch.eye(5, device=device)
    assert correlations.abs().max() < 0.05
    assert launches(jitted) == 1


def test_distributions(device):
    def fn(x):
        return torch.rand_like(x.bfloat16()), torch.rand_like(x.double()), torch.randn_like(x), torch.bernoulli(x * 0.3)

    jitted = jit(fn)
    narrow, double, normal, coins = jitted(ones(device))
    assert work(jitted) == ["draw_seed", "fusion"]
    for uniform in (narrow.double(), double):
        assert uniform.min() >= 0 and uniform.max() < 1
        assert abs(uniform.mean() - 0.5) < 0.02 and abs(uniform.var() - 1 / 12) < 0.005
    assert (double != double.float()).float().mean() > 0.9
    assert abs(normal.mean()) < 0.05 and abs(normal.var() - 1) < 0.06 and abs(normal.pow(4).mean() - 3) < 0.4
    assert abs(coins.mean() - 0.3) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_distribution_in_16_bits_has_its_tails(dtype, device):
    """A uniform of 16 bits is 0 far too often, and never comes near 1."""

    def fn(x):
        return (x * 1).exponential_(2.0), torch.bernoulli(x), torch.bernoulli(x, 1e-4)

    count, jitted = 2**19, jit(fn)
    waits, *coins = jitted(torch.full((count,), 1e-4, dtype=dtype, device=device))
    assert {result.dtype for result in (waits, *coins)} == {dtype}
    assert waits.isfinite().all() and (waits > 0).all() and abs(waits.double().mean() - 0.5) < 0.005
    assert waits.max() > math.log(count) / 2 - 1
    assert all(25 < coin.double().sum() < 85 for coin in coins)  # 52 are expected.
    assert "fusion" in work(jitted)


def test_rrelu_trains_with_the_slopes_that_it_drew(device):
    jitted = jit(lambda x: F.rrelu(x, 0.25, 0.75, training=True))
    x = (-ones(device)).requires_grad_()
    slopes = -jitted(x)
    slopes.backward(-torch.ones_like(slopes))
    torch.testing.assert_close(x.grad, slopes.detach())
    assert slopes.min() >= 0.25 and slopes.max() <= 0.75 and abs(slopes.var() - 0.25 / 12) < 0.002
    assert work(jitted) == ["draw_seed", "fusion"]


@pytest.mark.parametrize("wrap", [jit, fx])
def test_the_names_of_variables_do_not_decide_their_numbers(wrap, device):
    def draw(x):
        noise = torch.rand_like(x)
        bw_noise = torch.rand_like(x)
        bw_bw_noise = torch.rand_like(x)
        return x * noise, x * bw_noise, x * bw_bw_noise

    for fn in (draw, lambda x: checkpoint(draw, x, use_reentrant=False)):
        x = ones(device, grad=True)
        draws = wrap(fn)(x)
        correlations = torch.stack(draws).flatten(1).corrcoef() - torch.eye(3, device=device)
        assert correlations.abs().max() < 0.05
        torch.autograd.backward(draws, [torch.full_like(x, weight) for weight in (1, 2, 4)])
        torch.testing.assert_close(x.grad, draws[0] + 2 * draws[1] + 4 * draws[2])


@pytest.mark.parametrize("wrap", [jit, fx])
@pytest.mark.parametrize(
    "scale",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x * torch.bernoulli(x.detach() / 2),
        lambda x: x * torch.empty_like(x).exponential_() * torch.randn_like(x),
        lambda x: -F.rrelu(-x, training=True),
    ],
    ids=["dropout", "bernoulli", "exponential and normal", "rrelu"],
)
def test_a_checkpoint_draws_the_same_numbers_again(scale, wrap, device):
    compiled = wrap(lambda x: checkpoint(lambda x: scale(x).square() / 2, x, use_reentrant=False))
    x = ones(device, grad=True)
    result = compiled(x)
    result.backward(torch.ones_like(result))
    torch.testing.assert_close(x.grad, result * 2)
    assert result.std() > 0


@pytest.mark.gpu
def test_a_draw_never_sets_another_threads_generator_back():
    jitted, x = jit(lambda x: F.dropout(x, 0.5)), ones("cuda")
    jitted(x)
    done = threading.Event()

    def keep_drawing():
        while not done.is_set():
            jitted(x)

    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        draws = torch.stack([torch.rand(2, device="cuda", dtype=torch.float64) for _ in range(5000)])
    finally:
        done.set()
        thread.join()
    assert len(draws.unique(dim=0)) == len(draws)


@pytest.mark.gpu
def test_a_draw_leaves_the_dropout_state_of_an_rnn_alone():
    """cuDNN's RNNs draw a seed, and wait for it, whenever someone has set the generator."""
    rnn, jitted = torch.nn.LSTM(128, 8, num_layers=2, dropout=0.5).cuda(), jit(lambda x: F.dropout(x, 0.5))
    x, generator = ones("cuda"), torch.cuda.default_generators[0]

    def offsets_taken_after(action):
        action()
        before = generator.get_offset()
        rnn(x)
        return generator.get_offset() - before

    rnn(x)
    assert offsets_taken_after(lambda: jitted(x)) == 0
    assert offsets_taken_after(lambda: generator.set_offset(generator.get_offset())) > 0


@pytest.mark.gpu
def test_a_captured_step_gets_a_new_mask_at_each_replay():
    jitted = jit(lambda x: F.dropout(x, 0.5))
    x = ones("cuda", grad=True)

    def step():
        result = jitted(x)
        return result.detach(), *torch.autograd.grad(result, x, torch.ones_like(result))

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result, gradient = step()
    masks = []
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(gradient, result)
        masks.append(result.clone())
    assert abs((masks[0] != masks[1]).float().mean() - 0.5) < 0.05


@pytest.mark.gpu
def test_thunders_cuda_graphs_get_a_new_mask_at_each_replay():
    from thunder.transforms.cudagraph import CUDAGraphTransform

    jitted = jit(lambda x: F.dropout(x, 0.5), transforms=[CUDAGraphTransform()])
    masks = []
    for _ in range(3):
        x = ones("cuda", grad=True)
        result = jitted(x)
        result.backward(torch.ones_like(result))
        torch.testing.assert_close(x.grad, result)
        masks.append(result.detach().clone())
    assert abs((masks[1] != masks[2]).float().mean() - 0.5) < 0.05
    captured = [b for b in thunder.last_traces(jitted)[-1].bound_symbols if b.sym.name.startswith("CUDAGraph")]
    assert [len(b._call_ctx[b.sym.name].graphs) for b in captured] == [1]
