import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import jit, launches, work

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


def test_a_checkpoint_draws_the_same_mask_again(device):
    jitted = jit(lambda x: checkpoint(lambda x: F.dropout(x, 0.5).square() / 2, x, use_reentrant=False))
    x = ones(device, grad=True)
    result = jitted(x)
    result.backward(torch.ones_like(result))
    torch.testing.assert_close(x.grad, result * 2)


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

    transform = CUDAGraphTransform()
    jitted = jit(lambda x: F.dropout(x, 0.5), transforms=[transform])
    masks = []
    for _ in range(3):
        x = ones("cuda", grad=True)
        result = jitted(x)
        result.backward(torch.ones_like(result))
        torch.testing.assert_close(x.grad, result)
        masks.append(result.detach().clone())
    assert abs((masks[1] != masks[2]).float().mean() - 0.5) < 0.05
    assert len(transform.cuda_graph_runner.cuda_graph_cache) <= 2
