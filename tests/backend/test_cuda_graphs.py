"""mode="reduce-overhead". Without a GPU, a stand-in for torch's trees shows what they would be told."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from thunder_fuser.frontends.aten import compiled_graph
from thunder_fuser.frontends.aten.direction import Direction
from thunder_fuser.frontends.aten.internals import graph_trees
from thunder_fuser.frontends.aten.replay import Capturable

from .support import assert_same, backend, launches, randn

pytestmark = pytest.mark.filterwarnings("error:thunder_fuser runs a graph without")


def graphed(fn, **options):
    return backend(fn, mode="reduce-overhead", **options)


@pytest.fixture
def added(device, monkeypatch):
    """What the trees were told of each function."""
    calls, add_function = [], graph_trees.add_function

    def add(function, tensors, *args, **told):
        calls.append(told | {"tensors": len(tensors)})
        return add_function(function, tensors, *args, **told) if device == "cuda" else (function, function(tensors))

    monkeypatch.setattr(graph_trees, "add_function", add)
    if device == "cpu":
        monkeypatch.setattr(compiled_graph, "capturable", lambda g: Capturable(torch.device("cpu"), g.static, ()))
    yield calls
    if device == "cuda":
        torch._inductor.cudagraph_trees.reset_cudagraph_trees()


@pytest.fixture
def python_runs(monkeypatch):
    """An entry for each forward or backward that was no replay."""
    runs, call = [], Direction.__call__
    monkeypatch.setattr(Direction, "__call__", lambda self, *args: runs.append(1) or call(self, *args))
    return runs


def test_training_with_running_statistics(device, added, python_runs):
    layers = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU(), torch.nn.Linear(32, 4)
    ours = torch.nn.Sequential(*layers).to(device)
    eager, compiled = copy.deepcopy(ours), graphed(ours)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, eager)]
    for _ in range(6):
        x = randn(device, 24, 16, grad=False)
        for model, optimizer in zip((compiled, eager), optimizers, strict=True):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)
    forward, backward = added
    assert forward["tensors"] - len(forward["static"]) == 1 and len(forward["written"]) == 3
    assert backward["is_backward"] and backward["static"] and not backward["written"]
    assert launches(compiled) and len(python_runs) == (4 if device == "cuda" else 12)


def test_a_stored_graph_tells_the_trees_the_same(device, added, restart, compilations):
    def told(x, **options):
        restart()
        added.clear()
        backend(torch.mm, **options)(x, x.t())
        return list(added)

    x = randn(device, 8, 8, grad=False)
    assert not told(x)
    fresh = told(x, mode="reduce-overhead")
    assert told(x, mode="reduce-overhead") == fresh and not fresh[0]["static"]
    torch._dynamo.mark_static_address(x)
    assert told(x, mode="reduce-overhead")[0]["static"] == told(x, mode="reduce-overhead")[0]["static"] == [0]
    assert compilations.count("regions of a graph") == 3


def test_each_size_has_its_own_graph(device, added, python_runs):
    def fn(x):
        return x.softmax(1) * x.shape[0]

    compiled = graphed(fn, dynamic=True)
    for rows in (5, 7) * 4:
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled, fn, [randn(device, rows, 12)])
    assert len(added) == 4 and len(python_runs) == (8 if device == "cuda" else 16)


def test_each_replay_draws_another_mask_which_its_backward_shares(device, added):
    compiled, x = graphed(lambda x: F.dropout(x * 2, 0.5)), torch.ones(512, device=device, requires_grad=True)
    masks = set()
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        result = compiled(x)
        masks.add(tuple(result.tolist()))
        assert torch.equal(result.clone(), torch.autograd.grad(result.sum(), x)[0])
    assert len(masks) == 5


def test_a_result_may_go_unused_in_some_steps(device, added):
    def fn(x):
        return x.sin(), x.abs().sqrt()

    compiled = graphed(fn)
    for used in (1, 1, 1, 2, 2, 2, 1, 2):
        torch.compiler.cudagraph_mark_step_begin()
        x = (randn(device, 64, grad=False) * torch.arange(64, device=device).bool()).requires_grad_()
        found = [torch.autograd.grad(sum(f(x)[:used]).square().sum(), x)[0] for f in (compiled, fn)]
        torch.testing.assert_close(*found, equal_nan=True)
        assert found[0].isfinite().all() == (used == 1)


def test_a_write_to_an_argument_that_moves_reaches_it(device, added):
    compiled = graphed(lambda x: x.mul_(2).sum())
    for _ in range(4):
        x = torch.ones(8, device=device)
        assert compiled(x).item() == 16 and x.tolist() == [2] * 8


def test_repros_are_printed_at_every_call(device, added, capsys, monkeypatch):
    monkeypatch.setenv("THUNDER_FUSER_DEBUG", "print_repros")
    compiled = graphed(torch.sin)
    for _ in range(4):
        compiled(randn(device, 4, grad=False))
    assert not added and capsys.readouterr().out.count("Repro(") == 4


def test_a_graph_that_cannot_be_captured_runs_after_a_warning(device):
    def fn(x, scale):
        return x.sin() * scale.exp()

    with pytest.warns(UserWarning, match="without CUDA graphs, since .*(on cpu|no tensor on a GPU)"):
        assert_same(graphed(fn), fn, [randn(device, 4), torch.tensor(0.5)])


def test_a_number_that_is_assigned_to_elements_is_no_tensor_on_the_cpu(device, added):
    def fn(x):
        shifted = x.roll(1, 1)
        shifted[:, 0] = 0.1
        return shifted * torch.tensor(0.3)

    compiled = graphed(fn)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled, fn, [randn(device, 3, 8)])
    assert len(added) == 2


@torch.library.custom_op("thunder_fuser_tests::times_its_first", mutates_args=())
def times_its_first(x: torch.Tensor) -> torch.Tensor:
    return x * x[0].item()


times_its_first.register_fake(torch.empty_like)


@pytest.mark.gpu
def test_an_op_that_waits_is_found_in_the_warm_up(added):
    def fn(x):
        return times_its_first(x.sin()) + 1

    compiled = graphed(fn)
    with pytest.warns(UserWarning, match="waits for the GPU"):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_same(compiled, fn, [randn("cuda", 6, grad=False)])


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_with_a_static_cache(added, python_runs):
    with torch.device("cuda"):
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = hf.LlamaConfig(num_hidden_layers=2, initializer_range=0.2, vocab_size=128, **sizes)
        model = hf.LlamaForCausalLM(config).eval()
        prompt, tokens = torch.randint(3, 100, (1, 8)), torch.randint(3, 100, (6, 1, 1))

    def decode(forward):
        cache, logits = hf.StaticCache(config=config, max_cache_len=32), []
        for _ in range(2):
            cache.reset()
            model(input_ids=prompt, past_key_values=cache)
            logits += [forward(input_ids=token.clone(), past_key_values=cache).logits.clone() for token in tokens]
        return torch.stack(logits), int(cache.get_seq_length())

    torch.testing.assert_close(decode(graphed(model.forward)), decode(model.forward), rtol=1e-3, atol=1e-3)
    assert len(python_runs) == 2
