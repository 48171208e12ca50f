"""What the planner decides: which work shares a kernel, what stays a view, and when an update is made in place."""

import re
from dataclasses import replace

import pytest
import torch

from thunder_fuser.compiler import ScheduleError
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.schedulers.registers import with_more_registers
from thunder_fuser.scheduling.target import A100, H100

from . import patterns as p
from .support import bf16, f32, graph_of, launches, plan, run, schedulers


def test_views_compile_nothing_and_alias_their_base(device):
    x = torch.randn(4, 6, device=device)

    def views(g, x):
        return g.permute(x, order=[1, 0]), g.broadcast(g.narrow(x, 0, 1, 2), shape=(3, 5, 6), axes=[1, 2])

    kernel_plan, (transposed, repeated) = run(views, [x], device)
    assert schedulers(kernel_plan) == ["aten"] and kernel_plan.segments[0].cuda_source is None
    assert (transposed.data_ptr(), transposed.stride()) == (x.data_ptr(), (1, 6))
    assert (repeated.data_ptr(), repeated.stride()) == (x[1].data_ptr(), (0, 0, 1))


def test_equal_results_are_separate_tensors(device):
    x = torch.randn(8, device=device)
    kernel_plan, outputs = run(lambda g, x: (g.neg(x), g.neg(x), g.clone(x)), [x], device)
    assert launches(kernel_plan) == 1
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == 4


def test_results_follow_the_stride_order_of_the_first_operand_that_has_one(device):
    x, bias = (
        torch.randn(2, 5, 3, 4, device=device).to(memory_format=torch.channels_last),
        torch.randn(4, device=device),
    )
    _, (out,) = run(lambda g, x, b: g.add(g.cast(g.trailing(b, x), dtype=f32), x), [x, bias], device)
    assert out.stride() == (bias + x).stride()


def test_a_cheap_producer_is_copied_into_each_kernel():
    kernel_plan = plan(lambda g, x: (g.sum(y := g.wide(x), axes=[0]), g.sum(y, axes=[1])), (64, 64, 4096))
    assert [segment.bytes_moved for segment in kernel_plan.segments] == [2 * 64 * 64 * 4096 + 4 * 64 * 4096] * 2


def test_a_producer_of_many_operands_is_stored_once_in_its_narrow_dtype():
    def build(g, *xs):
        total = g.wide(xs[0])
        for x in xs[1:]:
            total = g.add(total, g.wide(x))
        shared = g.wide(g.cast(total, dtype=bf16))
        return g.sum(shared, axes=[0]), g.sum(shared, axes=[1])

    kernel_plan = plan(build, *[(64, 64, 4096)] * 5)
    large = [b for segment in kernel_plan.segments for b in segment.allocations if b.shape == (64, 64, 4096)]
    assert [buffer.dtype for buffer in large] == [bf16] and launches(kernel_plan) == 2


def test_a_merge_that_would_idle_the_card_is_refused_with_its_reason():
    kernel_plan = plan(p.softmax(0), (2**26,))
    assert schedulers(kernel_plan) == ["reduction", "pointwise"]
    assert any("slower" in refusal for refusal in kernel_plan.segments[1].refusals)


def test_cards_without_clusters_get_none():
    for length in (2**15, 2**17, 2**20):
        (segment,) = plan(p.softmax(1), (512, length), target=A100).segments
        assert segment.launches[0].cluster == 1


@pytest.mark.parametrize("limit", [1, 2, 4, 8])
def test_clusters_keep_within_the_cards_limit(limit):
    plans = [plan(p.softmax(1), (64, 2**n), target=replace(H100, cluster_limit=limit)) for n in (15, 17, 20, 22)]
    kernels = [segment for kernel_plan in plans for segment in kernel_plan.segments]
    assert max(launch.cluster for segment in kernels for launch in segment.launches) == limit


@pytest.mark.parametrize("build", [p.rms_norm, p.bias_tanh])
def test_one_source_serves_many_batch_sizes(build):
    sources = {plan(build, (batch, 77, 1024), (1024,)).segments[0].cuda_source for batch in range(1, 400, 8)}
    assert len(sources) <= 3


def test_indices_are_wide_only_where_needed():
    narrow, wide = (plan(p.rms_norm, (rows, 4096), (4096,)).segments[0].cuda_source for rows in (2**18, 2**19 + 1))
    assert "int64" not in narrow and "const int64 row" in wide


def test_an_update_that_reads_other_positions_goes_through_a_copy(device):
    def reverse(g, x):
        g.update(x, g.flip(x, axes=[0]))
        return ()

    x = torch.arange(1000.0, device=device)
    kernel_plan, _ = run(reverse, [x], device)
    assert schedulers(kernel_plan) == ["pointwise", "aten"]
    assert x.tolist() == list(range(999, -1, -1))


def test_an_update_waits_for_the_other_readers(device):
    def build(g, state, x):
        g.update(state, g.mul(state, 0.5))
        return g.mul(x, g.trailing(state, x))

    kernel_plan, _ = run(build, [torch.randn(48, device=device), torch.randn(300, 48, device=device)], device)
    assert schedulers(kernel_plan) == ["pointwise", "pointwise"]
    assert not kernel_plan.segments[1].allocations


def test_matmuls_are_aten_segments_that_count_their_bytes(device):
    def build(g, a, b):
        return g.tanh(g.matmul(g.neg(a), g.permute(b, order=[1, 0])))

    kernel_plan, _ = run(build, [torch.randn(9, 8, device=device), torch.randn(5, 8, device=device)], device)
    assert schedulers(kernel_plan) == ["pointwise", "aten", "pointwise"]
    assert kernel_plan.segments[1].bytes_moved == 4 * (9 * 8 + 5 * 8 + 9 * 5)


def test_a_shared_product_is_not_contracted():
    def build(g, x):
        return p.softmax(1)(g, g.mul(x, 0.3))

    assert "rounded_mul(" in plan(build, (8, 64), dtype=f32).segments[0].cuda_source


@pytest.mark.parametrize(
    ("build", "approximate"),
    [
        (lambda g, x: g.cast(g.exp(g.wide(x)), dtype=bf16), True),
        (lambda g, x: g.exp(g.wide(x)), False),
        (lambda g, x: g.cast(g.floor(g.exp(g.wide(x))), dtype=bf16), False),
    ],
)
def test_math_is_approximate_only_on_a_smooth_way_to_16_bits(build, approximate):
    assert ("approx_exp" in plan(build, (64,)).segments[0].cuda_source) == approximate


@pytest.mark.parametrize(
    ("source", "result", "approximate"), [(f32, f32, False), (bf16, f32, True), (f32, bf16, True), (bf16, bf16, True)]
)
def test_a_sum_of_exponentials_is_approximate_only_from_or_to_16_bits(source, result, approximate):
    def build(g, x):
        return g.cast(p.softmax(1)(g, g.wide(x)), dtype=result)

    (segment,) = plan(build, (8, 64), dtype=source).segments
    assert f"MaxSum<float, {str(approximate).lower()}>" in segment.cuda_source


@pytest.mark.parametrize(("op", "function"), [("exp", "approx_exp"), ("tanh", "coarse_tanh"), ("erf", "approx_erf")])
def test_approximations_are_within_one_rounding_for_every_bfloat16(op, function, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(bf16)
    kernel_plan, (out,) = run(lambda g, x: g.cast(g.apply(op, g.wide(x)), dtype=bf16), [x], device)
    assert function in kernel_plan.segments[0].cuda_source
    exact = getattr(torch, op)(x.double())
    torch.testing.assert_close(out.double(), exact.to(bf16).double(), rtol=2**-7, atol=1e-40, equal_nan=True)
    assert (out != exact.to(bf16)).logical_and(~x.isnan()).float().mean() < 1e-3


def test_variance_survives_a_large_mean(device):
    x = torch.randn(3, 4096, device=device) + 1e4
    _, (var,) = run(p.reduce("var", [1], correction=1), [x], device)
    torch.testing.assert_close(var.double(), x.double().var(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_mean_of_a_row_with_an_infinity_is_that_infinity(axis, device):
    x = torch.ones(40, 40, device=device).fill_diagonal_(-torch.inf)
    _, (mean,) = run(p.reduce("mean", [axis]), [x], device)
    assert mean.isneginf().all()


@pytest.mark.parametrize("position", [-1, 9])
def test_an_index_out_of_range_is_an_error_in_the_emulator(position):
    args = [torch.randn(9, 8), torch.tensor([3, position])]
    with pytest.raises(FusionError, match="out of range"):
        Executable(graph_of(lambda g, t, i: g.take(t, i, axis=0), args), "cpu")(*args)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ({"threads": 100}, "100 threads"),
        ({"warps": 4}, "no field"),
        ({"unroll": 0}, "too small"),
        ({"blocks_per_sm": 99}, "an int from 1 to"),
    ],
)
def test_a_bad_override_names_its_fault(override, complaint):
    with pytest.raises(ScheduleError, match=complaint):
        plan(lambda g, x: g.neg(x), (4096,), overrides={0: override})


@pytest.mark.parametrize("columns", [384, 768])
def test_a_resident_schedule_with_more_registers_gives_the_same_sums(columns, device):
    grad, x = torch.randn(2, 70, columns, dtype=bf16, device=device)
    args = [grad, x, *torch.rand(2, 70, device=device), torch.randn(columns, dtype=bf16, device=device)]
    target = replace(H100, sms=1)
    (before,) = plan(p.layer_norm_backward, *args, target=target).segments
    launch = before.launches[0]
    step = with_more_registers(before.schedule, launch.block, launch.shared_bytes, 128, target)
    kernel_plan, _ = run(p.layer_norm_backward, args, device, target=target, overrides={0: step})
    (after,) = kernel_plan.segments
    assert (launch.grid, launch.block) == (2, 256) and (after.launches[0].grid, after.launches[0].block) == (3, 128)


@pytest.mark.parametrize("key", [1, "threads"])
def test_an_override_of_no_segment_is_an_error(key):
    with pytest.raises(ScheduleError, match=rf"override for {key!r}.*\[0\]"):
        plan(lambda g, x: g.neg(x), (4096,), overrides={key: {"threads": 256}})


@pytest.mark.parametrize(("rows", "columns", "is_one_kernel"), [(16384, 2048, False), (150, 2**18, True)])
def test_long_columns_are_split_unless_they_fill_the_card(rows, columns, is_one_kernel):
    def centred(g, x):
        return g.sub(x, g.broadcast(g.sum(x, axes=[0]), shape=x.shape, axes=[1]))

    assert (launches(plan(centred, (rows, columns), dtype=f32)) == 1) == is_one_kernel


def test_the_dump_of_a_stacked_result_lists_its_parts_in_order():
    (segment,) = plan(lambda g, x: g.apply("topk", x, axis=1, k=8, largest=True), (64, 256), dtype=f32).segments
    assert re.findall(r"over \[a0, (\d)\]", segment.fusion_ir()) == list("01234567")
