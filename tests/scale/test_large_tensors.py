"""Past 2^31 elements, past 65,535 blocks on any axis, and rank 12."""

import re

import pytest
import thunder
import torch

from thunder_fuser import FusionError, fuser_ex, fusions
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.target import TINY

from ..compiler import patterns
from ..compiler.support import Builder, compile_for, graph_of, run
from .families import plan

u8, f32 = torch.uint8, torch.float32
ROWS, COLUMNS = 2**16 + 8, 2**15 + 16  # Together a little over 2^31.


def total(*axes):
    return lambda g, x: g.sum(g.cast(x, dtype=torch.int64), axes=axes)


def less_maximum(axis):
    return lambda g, x: g.sub(x, g.broadcast_along(g.amax(x, axes=[axis]), x, [axis]))


def halves_swapped(g, x):
    half = x.shape[1] // 2
    return g.cat(g.narrow(x, 1, half, 2 * half), g.narrow(x, 1, 0, half), axis=1)


def last_rows(g, x):
    return g.take(x, g.iota(length=3, start=x.shape[0] - 1, step=-1, dtype=torch.int32), axis=0)


# Each takes one matrix of bytes, and has its meaning in eager beside it. Eager would widen a whole operand to sum it.
KERNELS = {
    "map": (lambda g, x: g.add(x, 1), lambda x: x + 1),
    "flip": (lambda g, x: g.flip(x, axes=[0, 1]), lambda x: x.flip(0, 1)),
    "tile": (lambda g, x: g.contiguous(g.permute(x, order=[1, 0]), order=[0, 1]), lambda x: x.t().contiguous()),
    "resize": (halves_swapped, lambda x: x.roll(x.shape[1] // 2, 1)),
    "take": (last_rows, lambda x: x[-3:].flip(0)),
    "row sum": (total(1), lambda x: torch.cat([part.sum(1) for part in x.chunk(32)])),
    "column sum": (total(0), lambda x: sum(part.sum(0) for part in x.chunk(32))),
    "full sum": (total(0, 1), lambda x: sum(part.sum() for part in x.chunk(32))),
    "argmax": (patterns.reduce("argmax", [0, 1]), lambda x: x.argmax()),
    "row norm": (less_maximum(1), lambda x: x - x.amax(1, keepdim=True)),
    "column norm": (less_maximum(0), lambda x: x - x.amax(0, keepdim=True)),
}
each_kernel = pytest.mark.parametrize("name", KERNELS)


def planned(name, shape, strides=None):
    return plan(graph_of(KERNELS[name][0], [torch.empty(shape, dtype=u8, device="meta")]), strides)


def index_types(kernel_plan):
    return set(re.findall(r"const (\w+) thread =", kernel_plan.segments[0].cuda_source.split("_finish")[0]))


@each_kernel
def test_indices_have_64_bits_only_where_they_must(name):
    assert index_types(planned(name, (ROWS // 8, COLUMNS))) == {"int"}
    assert index_types(planned(name, (128, 256), [(2**25, 1)])) == {"int64"}
    assert index_types(kernel_plan := planned(name, (ROWS, COLUMNS))) == {"int64"}
    assert compile_for(kernel_plan, 90)


@each_kernel
def test_offsets_past_32_bits(name, device):
    """Few elements that lie far apart. On the CPU, the memory between them is never touched."""
    x = torch.empty(2**32 + 2**28, dtype=u8, device=device).as_strided((34, 64), (2**27, 1))
    x.copy_(torch.randint(200, x.shape))
    _, (result,) = run(KERNELS[name][0], [x], device)
    assert torch.equal(result, KERNELS[name][1](x))


@pytest.fixture(scope="module")
def huge():
    x = torch.empty(ROWS, COLUMNS, dtype=u8, device="cuda").random_(200)
    x[-2, -5] = 250
    yield x
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
@each_kernel
def test_values_past_2_to_the_31_elements(name, huge):
    build, eager = KERNELS[name]
    (result,) = Executable(graph_of(build, [huge]), "cuda")(huge)
    assert torch.equal(result, eager(huge))


@pytest.mark.gpu
def test_a_variance_of_more_than_2_to_the_31_elements(huge):
    def moments(g, x):
        x = g.cast(x, dtype=f32)
        return g.mean(x, axes=[0, 1]), g.var(x, axes=[0, 1], correction=0)

    mean, variance = Executable(graph_of(moments, [huge]), "cuda")(huge)
    counts = sum(torch.bincount(part.flatten(), minlength=256) for part in huge.chunk(8)).double() / huge.numel()
    levels = torch.arange(256, device="cuda")
    expected = (counts * levels).sum()
    torch.testing.assert_close(mean.double(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(variance.double(), (counts * (levels - expected) ** 2).sum(), rtol=1e-5, atol=0)


def test_a_count_past_2_to_the_31_is_exact():
    """Positions that no tensor holds need 64 bits too."""
    g = Builder()
    graph = g.build(g.sum(g.iota(length=2**31 + 5, start=0, step=1, dtype=torch.int64), axes=[0]))
    assert index_types(plan(graph)) == {"int64"}
    if torch.cuda.is_available():
        assert Executable(graph, "cuda")()[0].item() == (2**31 + 5) * (2**31 + 4) // 2


BATCH = 70_000
LONG_AXES = {
    "map": (lambda g, x: g.flip(x, axes=[1]), (2, BATCH * 2**11, 2)),
    "tile": (lambda g, x: g.contiguous(x, order=[0, 2, 1]), (BATCH, 32, 32)),
    "rows": (lambda g, x: g.amax(x, axes=[1]), (BATCH, 8192)),
    "columns": (lambda g, x: g.amax(x, axes=[1]), (BATCH, 24, 4096)),
    "norm": (less_maximum(1), (BATCH, 8192)),
}


@pytest.mark.parametrize("name", LONG_AXES)
def test_grids_have_one_dimension_and_so_no_limit_at_65535(name, device):
    build, shape = LONG_AXES[name]
    x = torch.empty(shape, dtype=u8, device="meta" if device == "cpu" else device)
    kernel_plan = plan(graph_of(build, [x]))
    assert kernel_plan.segments[0].launches[0].grid > 65_535
    assert not re.search(r"(blockIdx|gridDim)\.[yz]", kernel_plan.segments[0].cuda_source)
    if device == "cuda":
        eager = {"map": lambda: x.flip(1), "tile": lambda: x, "norm": lambda: x - x.amax(1, keepdim=True)}
        (result,) = Executable(graph_of(build, [x.random_(200)]), device)(x)
        assert torch.equal(result, eager.get(name, lambda: x.amax(1))())


def test_more_than_65535_blocks_all_run(device):
    x = torch.randn(66_000, 65, device=device)
    one_row_each = {0: {"row_threads": 32, "rows": 1}}
    kernel_plan, _ = run(patterns.reduce("amax", [1]), [x], device, target=TINY, overrides=one_row_each)
    assert kernel_plan.segments[0].launches[0].grid == 66_000


def test_a_grid_past_the_limit_is_a_clear_error(device):
    x = torch.zeros(1, device=device).expand(2**22, 2**22)
    with pytest.raises(FusionError, match="no grid has"):
        Executable(graph_of(lambda g, x: g.neg(x), [x]), device).plan_for([x])


def test_rank_12(device):
    def function(x, y):
        z = (x.permute(11, 3, 7, 0, 9, 1, 5, 10, 2, 8, 4, 6) * y).flip(2, 5)
        return z.softmax(4), z.sum((0, 3, 6, 11)), torch.cat([z, z.tanh()], 7)[..., 1:]

    x = torch.randn([2] * 10 + [3, 3], device=device, requires_grad=True)
    y = torch.randn([3, 1] + [2, 1] * 5, device=device, requires_grad=True)
    compiled = thunder.jit(function, executors=[fuser_ex])
    results, expected = compiled(x, y), function(x, y)
    torch.testing.assert_close(results, expected)
    cotangents = [torch.randn_like(result) for result in results]
    gradients = (torch.autograd.grad(outputs, (x, y), cotangents) for outputs in (results, expected))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)
    assert [any(segment.cuda_source for segment in fusion.segments) for fusion in fusions(compiled)] == [True, True]
