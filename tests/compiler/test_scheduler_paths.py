"""Every path through the schedulers and lowerings: right in both thread orders, and in the expected kernels.

On a GPU, run this file under compute-sanitizer too; see docs/testing.md.
"""

from dataclasses import dataclass, field, replace

import pytest
import torch

from thunder_fuser import options
from thunder_fuser.compiler import compile_graph
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.runtime.layouts import argument_layouts
from thunder_fuser.scheduling.settings import Settings
from thunder_fuser.scheduling.target import H100, TINY

from . import patterns as p
from .support import bf16, compile_for, f16, f32, f64, graph_of, launches, run, schedulers

OLD_TINY = replace(TINY, arch=80)


@dataclass
class Path:
    build: object
    shapes: list  # A shape, a (shape, dtype) pair, a function of the device, or a Python number.
    schedulers: str
    launches: int = 1
    target: object = H100
    schedule: dict = field(default_factory=dict)  # What the first segment's schedule must say.
    dtype: torch.dtype = bf16
    source: str = ""  # What its source must hold.

    def args(self, device):
        def make(spec):
            if callable(spec) or not isinstance(spec, tuple):
                return spec(device) if callable(spec) else spec
            shape, dtype = spec if spec and isinstance(spec[0], tuple) else (spec, self.dtype)
            return torch.randn(shape).to(device, dtype)

        return [make(spec) for spec in self.shapes]


def ids(limit, *shape):
    return lambda device: torch.randint(limit, shape, device=device)


def shifted(*shape):
    return lambda device: torch.randn(torch.Size(shape).numel() + 3, device=device).to(bf16)[3:].view(shape)


def channels_last(*shape):
    return lambda device: torch.randn(shape, device=device).to(bf16).contiguous(memory_format=torch.channels_last)


def backward_shapes(*shape):
    return [shape, shape, (shape[:-1], f32), (shape[:-1], f32), shape[-1:]]


def apply_statistics(g, x, mean, scale):
    return g.cast(g.mul(g.sub(g.wide(x), g.trailing(mean, x)), g.rsqrt(g.abs(g.trailing(scale, x)))), dtype=x.dtype)


def noise_for_each_channel(g, x, seed, offset):
    """The second pass uses the kept random numbers in a value that is the same in all lanes."""
    noise = g.uniform(seed, offset, shape=x.shape[:2])
    before, after = (g.broadcast(each, shape=x.shape, axes=[0, 1]) for each in (noise, g.exp(noise)))
    return g.add(g.mul(x, g.broadcast_along(g.sum(g.mul(x, before), axes=[1, 2]), x, [1, 2])), after)


TABLES = [(5, 32), (5, 32)]
PATHS = {
    "map": Path(p.bias_tanh, [(9, 64), (64,)], "pointwise", schedule={"vector": 8}),
    "map unrolled": Path(p.bias_tanh, [(130, 64), (64,)], "pointwise", target=TINY, schedule={"unroll": 2}),
    "map with a tail": Path(lambda g, x: g.neg(x), [(1003,)], "pointwise", schedule={"vector": 8}),
    "map misaligned": Path(lambda g, x, y: g.add(x, y), [shifted(7, 40), (7, 40)], "pointwise"),
    "map flipped": Path(lambda g, x: g.flip(x, axes=[1]), [(7, 40)], "pointwise", source="load<8>"),
    "map by odd rows": Path(
        p.cross_entropy_backward,
        [(5, 1031), ((5,), f32), ids(1031, 5)],
        "pointwise",
        schedule={"peel": True, "vector": 8},
    ),
    "map by columns": Path(
        apply_statistics, [(230, 48), ((48,), f32), ((48,), f32)], "pointwise", target=TINY, schedule={"width": 8}
    ),
    "optimizer step": Path(p.adam_step, [*[(11, 20)] * 4, 0.1], "pointwise", dtype=f32),
    "embedding": Path(lambda g, t, i: g.take(t, i, axis=0), [(9, 32), ids(9, 3, 4)], "pointwise", source="load<8>"),
    "gather": Path(lambda g, t, i: g.gather(t, i, axis=1), [(9, 32), ids(32, 7, 16)], "pointwise"),
    "rope": Path(p.rope_of_both, [(2, 5, 4, 32), (2, 5, 2, 32), *TABLES], "resize", schedule={"vector": 8}),
    "rope packed and partial": Path(p.packed_partial_rope, [(2, 5, 8, 64), *TABLES], "resize", schedule={"vector": 8}),
    "rope interleaved": Path(p.interleaved_rope, [(2, 5, 4, 32), *TABLES], "resize", source="store<16>"),
    "split gradient": Path(p.split_gradient, [(7, 48), (7, 16)], "resize", schedule={"vector": 8}),
    "split gradient, uneven": Path(p.split_gradient, [(7, 136), (7, 8)], "resize", source="load_if<8>"),
    "pad between elements": Path(lambda g, x: g.pad(x, 2, widths=[(1, -1, 0), (1, 0, 1)]), [(7, 16)], "resize"),
    "tile": Path(p.transpose_add, [(72, 136), (136, 72)], "transpose", schedule={"vector": 8}),
    "tile, odd": Path(p.transpose_add, [(3, 37, 45), (3, 45, 37)], "transpose", schedule={"vector": 1}),
    "tile, float": Path(p.transpose_add, [(2, 36, 40), (2, 40, 36)], "transpose", dtype=f32, schedule={"vector": 4}),
    "tile, to channels first": Path(
        lambda g, x: g.contiguous(x, order=[0, 1, 2, 3]), [channels_last(2, 24, 6, 12)], "transpose"
    ),
    "inner sum": Path(p.reduce("sum", [1]), [(21, 40)], "reduction", dtype=f32),
    "inner sum, looped": Path(p.reduce("sum", [1]), [(9, 2500)], "reduction", target=TINY, dtype=f32),
    "full sum, split": Path(p.reduce("sum", [0, 1]), [(37, 1001)], "reduction", 2, TINY, dtype=f32),
    "few rows, split": Path(p.reduce("var", [1], correction=1), [(3, 20001)], "reduction", 2, TINY, dtype=f32),
    "outer sum": Path(p.reduce("sum", [0]), [(50, 24)], "reduction", schedule={"vector": 8}),
    "outer variance, split": Path(p.reduce("var", [0], correction=1), [(700, 24)], "reduction", 2, TINY, dtype=f32),
    "middle product": Path(p.reduce("prod", [1]), [(3, 11, 6)], "reduction", dtype=f64),
    "scattered minimum": Path(p.reduce("amin", [0, 2]), [(5, 7, 16)], "reduction", dtype=f16),
    "argmax, split": Path(p.reduce("argmax", [0, 1]), [(50, 800)], "reduction", 2, TINY),
    "outer argmin": Path(p.reduce("argmin", [0]), [(900, 8)], "reduction", 1, H100),
    "bias gradient": Path(p.bias_backward, [(600, 32), (600, 32)], "reduction", 2, TINY),
    "cross entropy": Path(p.cross_entropy, [(9, 2051), ids(2051, 9)], "reduction reduction", 2, TINY, {"peel": True}),
    "short rows": Path(p.rms_norm, [(300, 32), (32,)], "normalization", schedule={"row_threads": 4, "rows": 32}),
    "one row": Path(p.rms_norm, [(1, 512), (512,)], "normalization"),
    "warps on a row": Path(p.standardize([1]), [(3, 768)], "normalization", schedule={"row_threads": 96}),
    "held sum": Path(p.add_rms_norm, [(9, 512), (9, 512), (512,)], "normalization", target=TINY, source="pack<bf16>"),
    "odd rows": Path(p.softmax(1), [(9, 1001)], "normalization", target=TINY, schedule={"peel": True, "vector": 8}),
    "misaligned rows": Path(p.softmax(1), [shifted(5, 256)], "normalization"),
    "three passes": Path(p.three_passes, [(5, 4096)], "normalization", target=TINY, dtype=f32, schedule={"blocks": 4}),
    "cluster": Path(
        p.softmax(1), [(3, 8200)], "normalization", target=TINY, schedule={"blocks": 8, "hold": "registers"}
    ),
    "shared memory": Path(
        p.softmax(1),
        [(5, 6001)],
        "normalization",
        target=replace(OLD_TINY, shared_per_block=16384),
        schedule={"hold": "shared"},
    ),
    "cluster in shared memory": Path(
        p.standardize([1]),
        [(2, 20000)],
        "normalization",
        target=replace(TINY, shared_per_block=16384),
        dtype=f32,
        schedule={"hold": "shared", "blocks": 8},
    ),
    "looped": Path(p.softmax(1), [(5, 6001)], "normalization", target=OLD_TINY, schedule={"hold": "none"}),
    "outer softmax, held": Path(p.softmax(1), [(3, 20, 24)], "normalization", schedule={"hold": True}),
    "outer softmax, narrow and deep": Path(
        p.softmax(1),
        [(2, 96, 256)],
        "normalization",
        target=replace(H100, sms=1),
        schedule={"hold": True, "width": 16},
    ),
    "largest block": Path(
        p.softmax(1),
        [((2, 30000), f32)],
        "normalization",
        target=replace(H100, arch=80, sms=1),
        schedule={"row_threads": 960, "hold": "registers"},
    ),
    "outer softmax, looped": Path(p.softmax(1), [(9, 150, 24)], "normalization", target=TINY, schedule={"hold": False}),
    "group norm": Path(p.group_norm, [(2, 6, 4, 8), (6,)], "normalization", schedule={"vector": 8}),
    "group norm, channels last": Path(p.group_norm, [channels_last(2, 24, 4, 5), (24,)], "normalization"),
    "batch norm": Path(p.batch_norm_with_running_mean, [(3, 5, 4, 8), ((5,), f32)], "normalization"),
    "batch norm, channels last": Path(
        p.batch_norm_with_running_mean, [channels_last(40, 16, 16, 16), ((16,), f32)], "reduction pointwise", 3, TINY
    ),
    "norm, then rope": Path(p.norm_then_rope, [(2, 5, 4, 32), (32,), *TABLES], "normalization", schedule={"vector": 8}),
    "dropout in a norm": Path(
        p.dropout_add_norm, [(9, 64), (9, 64), (64,), 5, 7], "normalization", source="uniform<8>"
    ),
    "noise for each channel in a norm": Path(
        noise_for_each_channel, [(5, 6, 16), 3, 4], "normalization", dtype=f32, source="pack<float>"
    ),
    "embedding in a norm": Path(p.embedding_norm, [(9, 64), ids(9, 2, 5), (64,)], "normalization"),
    "norm backward, short rows": Path(p.layer_norm_backward, backward_shapes(3, 70, 32), "normalization", 2),
    "norm backward, resident": Path(
        p.layer_norm_backward,
        backward_shapes(45, 512),
        "normalization",
        2,
        replace(TINY, shared_per_block=2**15, shared_per_sm=2**16),
        source="prefetch",
    ),
    "norm backward, warps on a row": Path(
        p.layer_norm_backward, backward_shapes(29, 1000), "normalization", 2, replace(H100, sms=2), source="trip % 2"
    ),
    "norm backward, few long rows": Path(
        p.layer_norm_backward, backward_shapes(3, 4096), "normalization reduction", 2, schedule={"hold_cached": True}
    ),
    "norm backward, odd rows": Path(p.layer_norm_backward, backward_shapes(129, 37), "normalization", 2, TINY),
    "norm backward after rope": Path(
        p.rope_then_norm_backward, [*backward_shapes(2, 5, 4, 32), *TABLES], "normalization", 2, schedule={"vector": 8}
    ),
}


@pytest.mark.parametrize("name", PATHS)
def test_path(name, device):
    path = PATHS[name]
    kernel_plan, _ = run(path.build, path.args(device), device, target=path.target, both_orders=True)
    first = kernel_plan.segments[0]
    assert (schedulers(kernel_plan), launches(kernel_plan)) == (path.schedulers.split(), path.launches), first.refusals
    assert {key: first.schedule.get(key) for key in path.schedule} == path.schedule, first.schedule
    assert path.source in first.cuda_source
    assert "grid" in first.kernel_ir() and "axes" in first.fusion_ir()
    if device == "cpu":
        for arch in (90,) if "__cluster_dims__" in first.cuda_source else (80, 90):
            assert not any(kernel.spill_bytes for kernel in compile_for(kernel_plan, arch))


FEW = ["map with a tail", "rope", "odd rows", "outer variance, split", "norm backward, short rows", "tile"]


@pytest.mark.parametrize("option", ["vectorize", "expr_simplify", "resize_scheduler", "approx_math"])
@pytest.mark.parametrize("name", FEW)
def test_results_stay_right_with_an_optimisation_off(name, option, device):
    path = PATHS[name]
    with options(disable=option):
        kernel_plan, _ = run(path.build, path.args(device), device, target=path.target)
    source = kernel_plan.segments[0].cuda_source
    gone = {"vectorize": "load<", "expr_simplify": "load<", "approx_math": "approx_", "resize_scheduler": " resize_"}
    assert gone[option] not in source.replace("load<1>", "")
    assert option != "expr_simplify" or "axis0" in source


@pytest.mark.parametrize("name", PATHS)
def test_a_schedule_given_as_an_override_builds_the_same_kernel(name):
    path = PATHS[name]
    args = path.args("cpu")
    graph = graph_of(path.build, args)
    layouts = argument_layouts(graph, args, torch.device("cpu"))
    first = compile_graph(graph, layouts, path.target).segments[0]
    again = compile_graph(graph, layouts, path.target, Settings(overrides={0: first.schedule})).segments[0]
    assert again.cuda_source == first.cuda_source


@pytest.mark.parametrize("name", ["cluster", "odd rows", "norm backward, warps on a row"])
def test_asking_for_later_rows_stays_within_the_tensor(name, device):
    """The emulator reads each address that is asked for."""
    path = PATHS[name]
    overrides = {0: {"lookahead": 1}}
    kernel_plan, _ = run(path.build, path.args(device), device, target=path.target, overrides=overrides)
    assert "prefetch_to_l2" in kernel_plan.segments[0].cuda_source


@pytest.mark.gpu
@pytest.mark.parametrize("length", [65536, 100003, 262144])
def test_blocks_that_end_at_different_times_still_exchange_their_states(length):
    """Only a grid of many waves, run again and again, lets a block end while its peers are at work."""
    x = torch.randn(600, length, device="cuda", dtype=torch.bfloat16)
    executable = Executable(graph_of(p.softmax(1), [x]), "cuda")
    (first,) = executable(x)
    torch.testing.assert_close(first, x.softmax(-1), atol=0, rtol=2**-7)
    assert all(torch.equal(executable(x)[0], first) for _ in range(100))
    launch = executable.last_plan.kernel_plan.segments[0].launches[0]
    assert launch.cluster > 1 or torch.cuda.get_device_capability() < (9,)


@pytest.mark.parametrize(
    "name", ["map by columns", "few rows, split", "odd rows", "norm backward, warps on a row", "map"]
)
def test_alternative_and_reversed_schedules_are_right(name, device):
    path = PATHS[name]
    args = path.args(device)
    kernel_plan, _ = run(path.build, args, device, target=path.target)
    alternatives = kernel_plan.segments[0].alternatives()
    assert alternatives
    for override in [*alternatives[:: max(len(alternatives) // 2, 1)], {"backwards": True}]:
        other, _ = run(path.build, args, device, target=path.target, overrides={0: override})
        assert override.items() <= other.segments[0].schedule.items()
