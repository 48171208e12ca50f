"""Top-k, linear layers on a few rows, windows and small reductions. On a GPU, run this under compute-sanitizer too."""

import pytest
import torch

from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.target import A100, H100, TINY

from .support import bf16, compile_for, f32, graph_of, launches, plan, run, schedulers


def router(k, axis=1):
    def build(g, x):
        powers = g.exp(g.sub(x, g.broadcast_along(g.amax(x, axes=[axis]), x, [axis])))
        shares = g.div(powers, g.broadcast_along(g.sum(powers, axes=[axis]), x, [axis]))
        weights, experts = (g.apply(op, shares, axis=axis, k=k, largest=True) for op in ("topk", "argtopk"))
        return g.div(weights, g.broadcast_along(g.sum(weights, axes=[axis]), weights, [axis])), experts

    return build


@pytest.mark.parametrize(("shape", "k"), [((70, 128), 8), ((70, 60), 3), ((9, 16), 16), ((5, 8), 1), ((3, 40, 24), 2)])
def test_a_router_is_one_kernel(shape, k, device):
    kernel_plan, _ = run(router(k), [torch.randn(shape, device=device)], device, both_orders=True)
    assert launches(kernel_plan) == 1


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", [f32, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(6, 77), (1, 30000)])
def test_top_k_takes_the_first_of_equal_values_and_ranks_nan_highest(shape, dtype, largest, device):
    x = torch.randint(-20, 20, shape, device=device).to(dtype)
    if dtype == f32:
        x[0, 5], x[0, 9], x[0, 11] = torch.nan, torch.inf, -torch.inf

    def build(g, x):
        return [g.apply(op, x, axis=1, k=5, largest=largest) for op in ("topk", "argtopk")]

    kernel_plan, found = run(build, [x], device, target=TINY, both_orders=True)
    expected = [each[:, :5] for each in x.sort(dim=1, descending=largest, stable=True)]
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)
    assert len(kernel_plan.segments) == 1


def normed(g, x, scale):
    wide, axes = g.wide(x), [len(x.shape) - 1]
    size = g.rsqrt(g.add(g.mul(g.sum(g.mul(wide, wide), axes=axes), 1 / x.shape[-1]), 1e-6))
    return g.cast(g.mul(g.mul(wide, g.broadcast_along(size, x, axes)), g.trailing(g.wide(scale), x)), dtype=x.dtype)


def gated(g, x, scale, gate, up):
    h = normed(g, x, scale)
    return g.mul(g.tanh(g.linear(h, gate)), g.linear(h, up))


def rotated(g, x, weight, bias, cos):
    heads = g.reshape(g.linear(x, weight, bias), shape=(x.shape[0], 3, 16))
    turned = g.cat(g.neg(g.narrow(heads, 2, 8, 16)), g.narrow(heads, 2, 0, 8), axis=2)
    return g.add(g.mul(heads, g.trailing(cos, heads)), turned)


def random_args(device, *shapes, dtype=bf16):
    return [torch.randn(shape, dtype=dtype, device=device) / 4 for shape in shapes]


@pytest.mark.parametrize(("rows", "kernels"), [(1, 1), (2, 2), (3, 2)])
def test_layers_on_few_rows_take_in_the_work_around_them(rows, kernels, device):
    args = random_args(device, (rows, 256), (256,), (48, 256), (48, 256))
    kernel_plan, _ = run(gated, args, device, both_orders=True)
    assert launches(kernel_plan) == len(kernel_plan.segments) == kernels


def test_the_kernels_of_a_decoding_step_wait_for_their_data_before_they_read_it():
    shapes = (2, 256), (256,), (48, 256), (48, 256)
    for segment in plan(gated, *shapes).segments:
        assert all(launch.starts_early for launch in segment.launches) and "__restrict__" not in segment.cuda_source
        assert ") {\n  wait_for_earlier_kernel();" in segment.cuda_source
    assert compile_for(plan(gated, *shapes), 90)
    others = plan(gated, *shapes, target=A100), plan(gated, *shapes, overlapping_launches=False)
    for kernel_plan in (*others, plan(normed, *shapes[:2])):
        assert not any(launch.starts_early for segment in kernel_plan.segments for launch in segment.launches)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
def test_overlapping_launches_give_the_same_bits(rows):
    def layers(g, x, scale, gate, up, down):
        for _ in range(12):
            x = g.add(x, g.linear(gated(g, x, scale, gate, up), down))
        return x

    args = random_args("cuda", (rows, 1024), (1024,), (4096, 1024), (4096, 1024), (1024, 4096))
    executable, graph = Executable(graph_of(layers, args), "cuda"), torch.cuda.CUDAGraph()
    executable(*args)
    with torch.cuda.graph(graph):
        (replayed,) = executable(*args)
    assert all(launch.starts_early for s in executable.last_plan.kernel_plan.segments for launch in s.launches)
    for _ in range(200):
        args[0].normal_()
        graph.replay()
        assert replayed.isfinite().all() and torch.equal(replayed, executable(*args)[0])


@pytest.mark.parametrize("rows", [1, 4])
def test_rope_joins_the_layer_before_it(rows, device):
    kernel_plan, _ = run(rotated, random_args(device, (rows, 128), (48, 128), (48,), (16,)), device, both_orders=True)
    assert launches(kernel_plan) == len(kernel_plan.segments) == 1


def test_a_weight_may_be_transposed_and_many_rows_stay_with_the_library(device):
    for rows, expected in ((2, ["reduction"]), (9, ["aten"])):
        args = random_args(device, (rows, 100), (100, 64), dtype=f32)
        assert schedulers(run(lambda g, x, w: g.matmul(x, w), args, device)[0]) == expected


def pooled(size, step, padding):
    def build(g, x):
        x = g.pad(g.wide(x), 0.0, widths=[(0, 0, 0), (padding, padding, 0), (padding, padding, 0)])
        for axis in (1, 2):
            x = g.window(x, axis=axis, size=size, step=step, dilation=1)
        return g.cast(g.sum(x, axes=[3, 4]), dtype=bf16)

    return build


@pytest.mark.parametrize(("size", "step", "padding"), [(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0)])
def test_small_windows_are_pointwise_work_on_whole_vectors(size, step, padding, device):
    kernel_plan, _ = run(pooled(size, step, padding), random_args(device, (3, 48, 48)), device, target=TINY)
    (segment,) = kernel_plan.segments
    assert segment.scheduler == "resize" and segment.schedule["vector"] == 8
    assert "load(" not in segment.cuda_source and "load_if(" not in segment.cuda_source


def test_a_large_window_stays_a_reduction(device):
    assert schedulers(run(pooled(7, 2, 3), random_args(device, (3, 20, 20)), device, target=TINY)[0]) == ["reduction"]


def test_a_short_softmax_stays_a_reduction():
    def build(g, x):
        return g.div(x, g.broadcast_along(g.sum(x, axes=[1]), x, [1]))

    assert schedulers(plan(build, (10**6, 4), dtype=f32, target=H100)) == ["normalization"]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_router_at_full_size_is_one_kernel_without_spills(arch):
    (kernel,) = compile_for(plan(router(8), (65536, 128), dtype=f32), arch)
    assert not kernel.spill_bytes


@pytest.mark.parametrize(("rows", "kernels"), [(1, 1), (2, 2)])
def test_layers_that_share_an_input_share_a_launch(rows, kernels, device):
    def build(g, x, scale, *weights):
        return [g.linear(normed(g, x, scale), weight) for weight in weights]

    args = random_args(device, (rows, 256), (256,), (96, 256), (24, 256), (24, 256))
    assert launches(run(build, args, device, both_orders=True)[0]) == kernels
