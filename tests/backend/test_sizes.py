"""Graphs with symbolic sizes, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.backend.support import assert_same, backend, launches, randn
from thunder_fuser import fusions, why_unfused
from thunder_fuser.frontends.aten import compiled_graph


def sized(x, weight):
    y = F.layer_norm(x, x.shape[-1:])[:, 1:].reshape(-1, 4) @ weight
    return y.softmax(0) / x.shape[1], F.pad(x, (0, 0, x.shape[0], 0)).sin(), x.shape[1] * 2


def test_one_trace_serves_all_sizes_and_each_backward_finds_its_own(device):
    counter = CompileCounterWithBackend("thunder_fuser")
    compiled, weight = torch.compile(sized, backend=counter, dynamic=True), randn(device, 4, 3)
    inputs = [randn(device, batch, length, 4) for batch, length in ((2, 5), (3, 9), (2, 5))]
    results = [compiled(x, weight) for x in inputs]
    for x, (*ours, size) in zip(inputs, results, strict=True):
        *theirs, expected_size = sized(x, weight)
        gradients = (torch.autograd.grad(a.square().sum() + b.sum(), (x, weight)) for a, b in (ours, theirs))
        torch.testing.assert_close((ours, size, next(gradients)), (theirs, expected_size, next(gradients)))
    assert counter.frame_count == 1


def test_sizes_keep_their_fusions_up_to_a_bound(device, monkeypatch):
    monkeypatch.setattr(compiled_graph, "_MAX_SPECIALIZATIONS", 2)
    compiled, seen = backend(lambda x: x.sin(), dynamic=True), []
    for size in (4, 5, 4, 6, 4):
        x = randn(device, size, grad=False)
        torch.testing.assert_close(compiled(x), x.sin())
        seen += fusions(compiled)
    assert seen[0] is seen[2] and len(set(seen)) == 4


def test_a_number_that_is_no_size_needs_no_new_plan(device):
    def fn(x, step, rate):
        return (x * step + rate).clamp(max=step) * (x < step), x[step % 4] * 2

    compiled, x, seen = backend(fn), randn(device, 4, 8), []
    for step in range(2, 7):
        assert_same(compiled, fn, [x, step, step / 7])
        seen.append(fusions(compiled))
    assert seen[2] == seen[3] == seen[4] != [] and launches(compiled)


@pytest.mark.parametrize("captured", [False, True])
def test_sizes_that_depend_on_data(captured, device):
    def fn(x):
        chosen = x.sin()[x[:, 0] > 0]
        return F.gelu(chosen).sum(0) * 2 + x.abs().max().item(), chosen.exp()

    flags = {"capture_dynamic_output_shape_ops": captured, "capture_scalar_outputs": captured}
    with torch._dynamo.config.patch(flags):
        compiled = backend(fn, fullgraph=captured)
        for shift in (0.0, 0.7, -9.0):
            assert_same(compiled, fn, [(randn(device, 12, 4, grad=False) + shift).requires_grad_()])
    assert launches(compiled)
    assert not captured or "exp: a size depends on data" in why_unfused(compiled)
