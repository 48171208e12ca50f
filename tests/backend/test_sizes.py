"""Graphs with symbolic sizes, and sizes that depend on data."""

import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.backend.support import assert_same, backend, launches, left_to_torch, randn
from tests.tools.support import loaded
from thunder_fuser import FusionError, fusions, options, profile
from thunder_fuser.diagnostics.replay import kernel_plan_of
from thunder_fuser.frontends.aten import compiled_graph
from thunder_fuser.indexing.sizes import Size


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


def test_without_ranges_each_size_has_static_fusions_up_to_a_bound(device, monkeypatch):
    monkeypatch.setattr(compiled_graph, "_MAX_SPECIALIZATIONS", 2)
    compiled, seen = backend(lambda x: x.sin(), dynamic=True, options={"disable": "size_ranges"}), []
    for size in (4, 5, 4, 6, 4):
        x = randn(device, size, grad=False)
        torch.testing.assert_close(compiled(x), x.sin())
        seen += fusions(compiled)
    assert seen[0] is seen[2] and len(set(seen)) == 4 and not any(fusion.graph.template for fusion in seen)


def test_a_graph_that_cannot_be_translated_for_all_sizes_still_runs(device, monkeypatch):
    monkeypatch.setattr(Size, "__mul__", lambda *_: 1 / 0)
    compiled, x = backend(lambda x: x.flatten().sin(), dynamic=True), randn(device, 3, 5, grad=False)
    with pytest.warns(UserWarning, match="anew for each size .ZeroDivisionError"):
        torch.testing.assert_close(compiled(x), x.flatten().sin())
    assert launches(compiled)


def attention_scores(q, k):
    hidden = torch.arange(k.shape[0], device=q.device) > torch.arange(q.shape[0], device=q.device)[:, None] + 1
    return ((q @ k.T) / math.sqrt(k.shape[0])).masked_fill(hidden, -math.inf).softmax(-1)


def shifted(x, y):
    joined = torch.cat([x[1:-1:2], y[:, None].expand(-1, 8)]).flip(0)
    return F.pad(joined, (0, 0, y.shape[0], 1)).T.reshape(4, -1).cumsum(0).tanh(), joined[-3:].mean(0) / x.shape[0]


def normalized(x, y):
    both = x[None] * y[:, None, None]
    return (
        F.batch_norm(both.transpose(1, 2).contiguous(), None, None, training=True),
        both.var((0, 1)),
        both.logsumexp(1),
    )


def picked(x, y):
    rows = torch.arange(y.shape[0], device=x.device) % x.shape[0]
    return x[rows].roll(1, 0).repeat(2, 1), F.cross_entropy(x.T * y[0], rows[:8]), x.tril(), x.argmax(0)


@pytest.mark.parametrize("fn", [attention_scores, shifted, normalized, picked])
def test_new_sizes_in_a_range_compile_nothing(fn, device, compilations, nothing_is_small):
    def call(rows, others):
        second = (others, 8) if fn is attention_scores else (others,)
        assert_same(compiled, fn, [randn(device, rows, 8), randn(device, *second)], rtol=1e-4, atol=1e-4)

    compiled = backend(fn, dynamic=True, fullgraph=True)
    call(19, 11)
    first = len(compilations)
    call(23, 13), call(27, 15)
    assert len(compilations) == first and launches(compiled)
    assert left_to_torch(compiled) <= {"mm"}
    call(40, 9), call(64, 16)
    assert compilations.count("regions of a graph") == 1


@pytest.mark.parametrize(("scale", "translations"), [(2.0, 1), (0.5, 1), (0.6, 3)])
def test_a_size_that_is_scaled_by_a_float(scale, translations, device, compilations):
    def fn(x):
        return F.interpolate(x, scale_factor=scale).sin()

    compiled = backend(fn, dynamic=True)
    for length in (11, 15, 20):
        assert_same(compiled, fn, [randn(device, 2, 3, length, grad=False)])
    assert launches(compiled) and compilations.count("regions of a graph") == translations


@pytest.mark.slow
def test_thousands_of_sizes_take_a_few_plans_and_no_more_memory(device, compilations):
    compiled = backend(lambda x: (x * 2).sum(0), dynamic=True)

    def objects_after(sizes):
        for size in sizes:
            assert compiled(torch.ones(size, 16, device=device))[0] == 2 * size
        gc.collect()
        return len(gc.get_objects())

    sizes = list(range(17, 4097))
    random.Random(0).shuffle(sizes)
    before = objects_after(sizes[:1200])
    assert objects_after(sizes[1200:3000]) - before < 200
    assert len(compilations) == 7  # The translation, the sizes up to 128, and one plan for each doubling.


def test_a_constant_mask_is_checked_again_for_each_size(device):
    def windowed(q):
        at = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q, q, q, (at <= at[:, None]) & (at > at[:, None] - 8)) * 2

    compiled, counts = backend(windowed, dynamic=True), []
    for length in (5, 7, 12, 6):
        assert_same(compiled, windowed, [randn(device, 2, 3, length, 16, grad=False)], rtol=1e-3, atol=1e-3)
        counts.append(len(fusions(compiled)))
    assert counts == [1, 1, 2, 1]  # Only the window that hides something is computed.


def test_a_view_of_a_growing_tensor_needs_no_plan_for_each_stride(device, compilations):
    compiled = backend(lambda x, w: (x @ w)[:, -1].exp(), dynamic=True)
    w = torch.nn.Parameter(torch.randn(8, 8, device=device), requires_grad=False)
    for length in range(5, 12):
        x = randn(device, 1, length, 8, grad=False).expand(3, -1, -1)
        torch._dynamo.mark_static(x, 0)
        torch.testing.assert_close(compiled(x, w), (x @ w)[:, -1].exp())
    assert launches(compiled) and len(set(compilations)) == len(compilations)


def test_the_repro_of_a_call_in_a_range_builds_the_kernel_that_ran(device, nothing_is_small):
    compiled = backend(lambda x: x[:, 1:].softmax(-1), dynamic=True)
    for rows, columns in ((5, 41), (7, 61)):
        compiled(randn(device, rows, columns, grad=False))
    (fusion,) = fusions(compiled)
    repro = loaded(fusion.repro())
    assert fusion.graph.inputs[0].shape == repro.args[0].shape == (7, 61)
    assert [s.cuda_source for s in kernel_plan_of(repro).segments] == [s.cuda_source for s in fusion.segments]
    assert fusion.segments[0].bytes_moved == 2 * 7 * 60 * 4
    repro.check()


@pytest.mark.parametrize(
    "chosen",
    [
        {"debug": "print_repros,validate_fusions,check_nans"},
        {"dump": "program,segments,schedule,fusion_ir_math,fusion_ir,kernel_ir,launch_params,perf"},
        {"enable": "autotune,matmul"},
        {"enable": "kernel_profile", "disable": "kernel_reuse,expr_simplify"},
    ],
    ids=lambda chosen: next(iter(chosen.values())).partition(",")[0],
)
def test_every_tool_works_on_sizes_that_change(chosen, device, capsys):
    def fn(x):
        return (x @ x.T).softmax(0)

    compiled = backend(fn, dynamic=True)
    with options(**chosen):
        for rows in (5, 7):
            x = randn(device, rows, 4, grad=False)
            capsys.readouterr()
            torch.testing.assert_close(compiled(x), fn(x))
    assert launches(compiled) and ("autotune" in str(chosen) or capsys.readouterr().out)


def test_the_profile_counts_each_calls_own_sizes(device):
    compiled = backend(lambda x: x.sin(), dynamic=True)
    inputs = [randn(device, size, grad=False) for size in (5, 7, 9)]
    compiled(inputs[0])
    with profile() as measured:
        compiled(inputs[1]), compiled(inputs[2])
    assert [(row.kind, row.calls) for row in measured.rows if row.kind != "idle"] == [("kernel", 1)] * 2


def test_hundreds_of_updates_with_a_size_that_changes_share_a_table(device, compilations):
    def halve(tensors):
        for x in tensors:
            x.mul_(0.5)

    compiled = backend(halve, dynamic=True)
    for size in (130, 301):
        tensors = [torch.full((size,), float(at), device=device) for at in range(70)]
        compiled(tensors)
        assert all((x == at / 2).all() for at, x in enumerate(tensors))
    (launch,) = (launch for fusion in fusions(compiled) for segment in fusion.segments for launch in segment.launches)
    assert launch.is_table and len(compilations) == 2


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
        return F.gelu(chosen).sum(0) * 2 + x.abs().max().item(), chosen.exp(), chosen.mean(0), x / chosen.shape[0]

    flags = {"capture_dynamic_output_shape_ops": captured, "capture_scalar_outputs": captured}
    with torch._dynamo.config.patch(flags):
        compiled = backend(fn, fullgraph=captured)
        for shift in (0.0, 0.7, -9.0, 9.0):
            assert_same(compiled, fn, [(randn(device, 12, 4, grad=False) + shift).requires_grad_()])
    assert launches(compiled)
    assert not left_to_torch(compiled) & {"exp", "gelu", "sum"}


def arithmetic_on_a_count(x, chosen):
    n = chosen.shape[0]
    return (
        x + int((n - 1) / 2),
        x * (2 // (n + 1)),
        x + 3 % (n + 1),
        x + min(n, 1),
        torch.arange(4, device=x.device) < n,
    )


def along_a_count(x, chosen):
    every_other = chosen.flatten()[::2].sin()
    return (
        (chosen > 0).any(),
        (chosen > 0).all(0),
        chosen.softmax(0),
        chosen.norm(dim=0),
        every_other,
    )


@pytest.mark.parametrize("body", [arithmetic_on_a_count, along_a_count])
def test_a_count_may_be_zero_or_one(body, device):
    def fn(x, keep):
        return body(x, x[keep].tanh())

    compiled = backend(fn, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        for count in (3, 0, 1, 2):
            assert_same(compiled, fn, [randn(device, 4, 3), torch.arange(4, device=device) < count])
    assert launches(compiled) and "tanh" not in left_to_torch(compiled)


def routed(x, weights):
    """As a mixture of experts does, with counts from both `nonzero` and `tolist`."""
    expert = x[:, :3].argmax(1)
    result = torch.zeros_like(x)
    for number, weight in enumerate(weights):
        (rows,) = torch.where(expert == number)
        ramp = torch.arange(rows.shape[0], device=x.device)[:, None] / (rows.shape[0] + 1)
        result = result.index_add(0, rows, F.silu(x[rows] @ weight) * ramp)
    counts = F.one_hot(expert, 3).sum(0).tolist()
    pieces = x[expert.argsort(stable=True)].split(counts)
    return result, torch.cat([piece.softmax(1).tanh() for piece in pieces]), pieces[0][:1].cos(), pieces[1][1:].sin()


def test_counts_that_depend_on_data_share_their_kernels_down_to_zero(device, compilations):
    flags = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    compiled, weights = backend(routed, fullgraph=True), randn(device, 3, 8, 8)
    for turn, counts in enumerate(((4, 5, 3), (3, 4, 5), (5, 4, 3), (2, 2, 8), (0, 1, 11), (1, 0, 11))):
        x = torch.rand(12, 8, device=device)
        x[range(12), [expert for expert, count in enumerate(counts) for _ in range(count)]] += 1
        del compilations[:]
        with torch._dynamo.config.patch(flags):
            if 0 in counts and torch.__version__ < "2.11":  # It traces a slice as if the count were at least 2.
                with pytest.raises(FusionError):
                    compiled(x.requires_grad_(), weights)
                continue
            assert_same(compiled, routed, [x.requires_grad_(), weights], rtol=1e-4, atol=1e-4)
        assert turn not in (1, 2) or not compilations
    assert not left_to_torch(compiled) & {"silu", "_softmax", "tanh", "arange"}
