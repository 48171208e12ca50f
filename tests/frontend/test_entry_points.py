import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import error, fake, jit, randn, traced
from thunder_fuser import fuser_ex, fusions, why_unfused

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
WAYS_IN = {
    "jit": jit,
    "by name": lambda model: thunder.jit(model, executors=["thunder_fuser"]),
    "checked traces": lambda model: jit(model, debug_options=thunder.DebugOptions(check_traces=True)),
    "thunderfx": lambda model: thunderfx(model, executors=[fuser_ex]),
    "torch.compile": lambda model: torch.compile(model, backend=ThunderCompiler(executors=["thunder_fuser"])),
    "recipe": lambda model: thunder.compile(model, recipe="thunder_fuser"),
}


class Block(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.checkpointed = checkpointed

    def forward(self, x):
        return x + (checkpoint(self.layers, x, use_reentrant=False) if self.checkpointed else self.layers(x))


def step(call, model, x):
    result = call(x)
    return [result, *torch.autograd.grad(result.square().mean(), list(model.parameters()))]


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in(way, device):
    model, x = Block().to(device), randn(device, 8, 16, grad=False)
    compiled = WAYS_IN[way](model)
    torch.testing.assert_close(step(compiled, model, x), step(model, model, x))
    assert len(fusions(compiled)) >= 4 and all(fusion.segments for fusion in fusions(compiled))
    assert "self.layers(x)" in fusions(compiled)[0].repro()


def test_fusions_of_a_function_under_torch_compile(device):
    compiled = torch.compile(lambda x: x.sin() * x, backend=ThunderCompiler(executors=[fuser_ex]))
    compiled(randn(device, 4))
    assert len(fusions(compiled)) == 2


@pytest.mark.parametrize("way", ["jit", "thunderfx"])
class TestModes:
    def test_checkpointing(self, way, device):
        model, x = Block(checkpointed=True).to(device), randn(device, 8, 16)
        compiled = WAYS_IN[way](model)
        torch.testing.assert_close(step(compiled, model, x), step(model, model, x))
        assert fusions(compiled)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_grad(self, way, mode, device):
        model, x = Block().to(device), randn(device, 8, 16, grad=False)
        compiled = WAYS_IN[way](model)
        with mode():
            result = compiled(x)
            torch.testing.assert_close(result, model(x))
        assert fusions(compiled) and not result.requires_grad

    def test_autocast(self, way, device):
        model, x = Block().to(device), randn(device, 8, 16, grad=False)
        compiled, exact = WAYS_IN[way](model), copy.deepcopy(model).double()
        with torch.autocast(device, torch.bfloat16):
            results = [compiled(x), model(x)]
        ours, eager = ([r, *torch.autograd.grad(r.square().mean(), list(model.parameters()))] for r in results)
        for a, b, reference in zip(ours, eager, step(exact, exact, x.double()), strict=True):
            assert a.dtype == b.dtype and error(a, reference) <= 1.5 * error(b, reference)
        assert fusions(compiled)
        assert way == "jit" or not any(info.split_reasons for info in compiled._backend.subgraph_infos)


@pytest.mark.gpu
def test_autocast_on_cuda_keeps_norms_and_losses_in_float32():
    def fn(x, labels):
        return x.softmax(-1), F.layer_norm(x, (8,)), F.cross_entropy(x, labels)

    x, labels = randn("cuda", 4, 8, dtype=torch.bfloat16), torch.arange(4, device="cuda")
    jitted = jit(fn)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(jitted(x, labels), fn(x, labels), atol=2e-2, rtol=1e-2)
    assert fusions(jitted)


def test_autocast_keeps_a_loss_in_float32(device):
    x, labels = randn(device, 4, 8, dtype=torch.bfloat16), torch.arange(4, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(jit(F.cross_entropy)(x, labels), F.cross_entropy(x.float(), labels))


def test_a_result_that_the_loss_ignores_costs_no_zeros(device):
    def fn(x):
        logits = x.sin()
        return logits.square().sum(), logits

    x, jitted = randn(device, 4, 8), jit(fn)
    for used in (slice(1), slice(2)):
        gradients = [torch.autograd.grad(sum(r.sum() for r in call(x)[used]), x) for call in (jitted, fn)]
        torch.testing.assert_close(*gradients)
    torch.autograd.grad(jitted(x)[0], x)
    assert "(0, 0)" in fusions(jitted)[1].repro()


@pytest.mark.slow
def test_changing_sizes_share_kernels(device):
    model = Block().to(device)
    jitted, sources = jit(model), {}
    for rows in range(3, 503, 10):
        x = randn(device, rows, 16, grad=False)
        torch.testing.assert_close(step(jitted, model, x), step(model, model, x))
        for fusion in fusions(jitted):
            for position, segment in enumerate(fusion.segments):
                sources.setdefault((fusion.name, position), set()).add(segment.cuda_source)
    assert max(map(len, sources.values())) <= 8


def test_several_threads(device):
    model = Block().to(device)
    jitted, xs = jit(model), [randn(device, 8, 16, grad=False) for _ in range(4)]
    jitted(xs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: step(jitted, model, x), xs))
    torch.testing.assert_close(results, [step(model, model, x) for x in xs])


@pytest.mark.gpu
def test_a_side_stream():
    model, x = Block().cuda(), randn("cuda", 4096, 16, grad=False)
    jitted, stream = jit(model), torch.cuda.Stream()
    expected = step(model, model, x * 2)
    step(jitted, model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would run before its input exists.
        actual = step(jitted, model, x * 2)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("fn", [F.dropout, lambda x: F.dropout(F.scaled_dot_product_attention(x.sin(), x, x))])
def test_thunders_cuda_graphs_take_in_seeds_and_attention(fn):
    jitted = traced(fn, fake(2, 2, 8, 8), transforms=[CUDAGraphTransform()])
    for trace in (thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]):
        ours = [b.sym.name for b in trace.bound_symbols if b.sym.is_fusion or "thunder_fuser" in b.sym.name]
        assert len(ours) == 1 and ours[0].startswith("CUDAGraph")
    assert len(fusions(jitted)) >= 2


@pytest.mark.gpu
def test_thunders_cuda_graphs():
    model = Block().cuda()
    jitted = jit(model, transforms=[CUDAGraphTransform()])
    for _ in range(3):
        x = randn("cuda", 8, 16, grad=False)
        torch.testing.assert_close(step(jitted, model, x), step(model, model, x))
    assert fusions(jitted)


def test_a_module_whose_part_thunder_compiled_in_place_is_inspected(device):
    class Block(torch.nn.Module):
        def forward(self, x):
            return (x.sin() * 2).sort().values

    torch._dynamo.reset()
    model = torch.nn.Sequential(Block(), torch.nn.Tanh())
    model[0].compile(backend=ThunderCompiler(executors=[fuser_ex]))
    model(randn(device, 4, 8))
    assert fusions(model) == fusions(model[0]) != [] and "sort" in " ".join(why_unfused(model))
