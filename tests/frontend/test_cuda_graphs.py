"""Thunder's CUDAGraphTransform keeps the effects of a plain call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx
from thunder.transforms.cudagraph import CUDAGraphRunner, CUDAGraphTransform

from tests.frontend.support import jit, randn
from thunder_fuser import fuser_ex, fusions
from thunder_fuser.frontends.thunder.execution import cuda_graphs
from thunder_fuser.frontends.thunder.execution.cuda_graphs import GraphedRegion


class Replayed:
    """Stands in for a CUDA graph without a GPU: a replay reads and writes the tensors that the capture saw."""

    def __init__(self, function, inputs):
        self.function, self.inputs = function, inputs
        for _ in range(3):
            self.results = function(*inputs)

    def replay(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda_graphs, "_is_capturing", lambda: True)
            for result, value in zip(self.results, self.function(*self.inputs), strict=True):
                if result.data_ptr() != value.data_ptr():
                    result.data.copy_(value)


def region(function, device, *, static=(), written=(), has_backward=False):
    def capture(function, inputs, mask):
        graphed.captures += 1
        if device == "cuda":
            return CUDAGraphRunner().build_cuda_graph(function, inputs, mask)
        graph = Replayed(function, inputs)
        return graph, inputs, graph.results

    graphed = GraphedRegion(function, capture, static=static, written=written, has_backward=has_backward)
    graphed.captures = 0
    return graphed


def append(cache, length, x):
    cache.index_copy_(0, length, x)
    length.add_(1)
    return [cache.sum(0)]


def new_cache(device):
    return torch.zeros(3, 2, device=device), torch.zeros(1, dtype=torch.int64, device=device)


def test_each_call_writes_once_and_the_warm_up_never_runs_past_the_end(device):
    graphed, ours, eager = region(append, device, written=[0, 1]), new_cache(device), new_cache(device)
    for _ in range(3):
        x, version = torch.randn(1, 2, device=device), ours[0]._version
        torch.testing.assert_close((graphed(*ours, x), ours), (append(*eager, x), eager))
        assert ours[0]._version > version
    assert graphed.captures == 1


def test_written_inputs_that_move_get_a_bounded_number_of_graphs(device):
    graphed, x = region(append, device, written=[0, 1]), torch.ones(1, 2, device=device)
    caches = [new_cache(device) for _ in range(12)]
    for cache in (*caches, caches[-1], caches[-1]):
        graphed(*cache, x)
    assert [int(length) for _, length in caches] == [1] * 11 + [3]
    assert (len(graphed.graphs), graphed.captures) == (8, 9)


def test_an_input_on_written_memory_sees_the_write(device):
    graphed, x = region(lambda a, b: [a.add_(1) * 0 + b], device, written=[0]), torch.zeros(2, device=device)
    assert [graphed(x, x[:])[0].tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_a_static_input_that_moves_is_not_overwritten(device):
    graphed = region(lambda w: [w * 2], device, static=[0])
    weights = [torch.full((2,), float(n), device=device) for n in range(4)]
    assert [graphed(w)[0][0].item() for w in weights] == [0, 2, 4, 6]
    assert [w[0].item() for w in weights] == [0, 1, 2, 3] and graphed.captures == 2


def test_a_view_of_an_input_is_one_of_this_calls_input(device):
    graphed = region(lambda x, row: [x[1:].t(), x.view(torch.int32), x + row], device)
    for _ in range(2):
        x, row = torch.randn(4, 6, device=device)[1:, ::2], torch.randn(3, device=device).expand(3, 3)
        view, bits, total = graphed(x, row)
        assert view.is_set_to(x[1:].t())
        assert bits.data_ptr() == x.data_ptr() and torch.equal(bits, x.view(torch.int32))
        torch.testing.assert_close(total, x + row)


def graphed_jit(fn):
    return jit(fn, transforms=[CUDAGraphTransform()])


def graphed_fx(fn):
    torch._dynamo.reset()
    return thunderfx(fn, executors=[fuser_ex], transforms=[CUDAGraphTransform()])


both_ways = pytest.mark.parametrize("wrap", [graphed_jit, graphed_fx])


@pytest.mark.gpu
@both_ways
def test_writes_to_arguments_and_to_a_counter_on_the_host(wrap):
    def fn(x, state, steps):
        steps.add_(1)
        state[1].add_((x @ x).sin())
        return (state.sum(0) @ x).cos() * steps

    compiled = wrap(fn)
    ours, eager = ((torch.zeros(2, 4, 4, device="cuda"), torch.zeros(())) for _ in range(2))
    for _ in range(4):
        x = randn("cuda", 4, 4, grad=False)
        torch.testing.assert_close((compiled(x, *ours), ours), (fn(x, *eager), eager), atol=1e-4, rtol=1e-4)
    assert fusions(compiled)


@pytest.mark.gpu
@both_ways
def test_running_statistics_and_accumulated_gradients(wrap):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU()).cuda()
    eager, compiled = copy.deepcopy(model), wrap(model)
    for _ in range(3):
        x = randn("cuda", 16, 8, grad=False)
        for call in (compiled, eager):
            call(x).square().mean().backward()
        ours, expected = ([m.state_dict(), [p.grad for p in m.parameters()]] for m in (model, eager))
        torch.testing.assert_close(ours, expected)
    assert fusions(compiled)


@pytest.mark.gpu
@both_ways
def test_each_replay_asks_whether_a_result_was_used(wrap):
    def fn(x):
        return (x @ x).sin(), x.abs().sqrt()

    compiled, x = wrap(fn), torch.eye(4, device="cuda", requires_grad=True)
    for count in (1, 2, 1, 2, 1):
        ours, eager = (torch.autograd.grad(sum(call(x)[:count]).sum(), x)[0].clone() for call in (compiled, fn))
        torch.testing.assert_close(ours, eager, equal_nan=True)
    assert fusions(compiled) and ours.isfinite().all()


@pytest.mark.gpu
def test_a_backward_whose_activations_a_later_call_overwrote_raises():
    compiled, w = graphed_jit(lambda x, w: F.gelu(x @ w).sum()), randn("cuda", 8, 8)
    first, _ = (compiled(randn("cuda", 8, 8, grad=False), w).clone() for _ in range(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


@pytest.mark.gpu
def test_decoding_with_a_static_cache():
    import transformers as hf

    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2, vocab_size=128)
    with torch.device("cuda"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, initializer_range=0.2, **sizes)).eval()
        prompt, tokens = torch.randint(3, 100, (1, 8)), torch.randint(3, 100, (4, 1, 1))

    @torch.no_grad()
    def decode(forward):
        cache = hf.StaticCache(config=model.config, max_cache_len=12)
        model(input_ids=prompt, past_key_values=cache)
        logits = [forward(input_ids=token.clone(), past_key_values=cache).logits.clone() for token in tokens]
        return logits, int(cache.get_seq_length())

    compiled = graphed_fx(model.forward)
    for _ in range(2):
        torch.testing.assert_close(decode(compiled), decode(model.forward), rtol=1e-3, atol=1e-3)
    assert fusions(compiled)
