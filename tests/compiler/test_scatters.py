"""Each form of a scatter, in both orders of threads. On a GPU, run this file under compute-sanitizer too."""

import pytest
import torch

from thunder_fuser import FusionError, options
from thunder_fuser.runtime import emulator
from thunder_fuser.runtime.executable import Executable

from .support import bf16, compile_for, f32, f64, graph_of, i64, launches, plan, run


def by_rows(combine, *, ordered=False):
    def build(g, base, values, index):
        spread = g.broadcast(index, shape=values.shape, axes=[0])
        return g.scatter(base, g.add(values, values), spread, axes=[0], combine=combine, ordered=ordered)

    return build


def by_element(combine, *, ordered=False):
    return lambda g, base, values, index: g.scatter(base, values, index, axes=[1], combine=combine, ordered=ordered)


def row_arguments(device, rows=50, count=300, width=24, dtype=f32):
    base, values = (torch.randn(n, width, device=device).mul(3).to(dtype) for n in (rows, count))
    return base, values, torch.randint(rows, (count,), device=device)


def source_of(kernel_plan):
    return "".join(segment.cuda_source or "" for segment in kernel_plan.segments)


@pytest.mark.parametrize("combine", ["add", "mul", "maximum", "minimum"])
@pytest.mark.parametrize("dtype", [f32, f64, i64], ids=str)
def test_a_direct_scatter_copies_its_base_and_then_uses_atomics(combine, dtype, device):
    kernel_plan, _ = run(by_rows(combine), row_arguments(device, dtype=dtype), device, both_orders=True)
    assert launches(kernel_plan) == 2 and f"atomic_{combine}<" in source_of(kernel_plan)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("combine", ["add", "maximum"])
def test_each_element_may_have_its_own_index(combine, ordered, device):
    args = torch.randn(7, 20, 3), torch.randn(5, 64, 3), torch.randint(20, (5, 64, 3))
    run(by_element(combine, ordered=ordered), [x.to(device) for x in args], device, both_orders=True)


@pytest.mark.parametrize("count", [9, 64, 65, 300, 3000])
@pytest.mark.parametrize("combine", ["add", "mul", "set"])
def test_an_ordered_scatter_does_not_depend_on_the_order_of_threads(combine, count, device):
    base, values, index = row_arguments(device, count=count)
    index[torch.rand(count, device=device) < 0.8] = 7  # As common as a padding token.
    args = base, 0.5 + values / 1000 if combine == "mul" else values, index
    _, (first,) = run(by_rows(combine, ordered=True), args, device)
    with emulator.configured(reverse=True):
        kernel_plan, (second,) = run(by_rows(combine, ordered=True), args, device)
    assert torch.equal(first, second) and f"atomic_{combine}" not in source_of(kernel_plan)


def test_deterministic_mode_takes_effect_at_the_next_call(device):
    args = row_arguments(device)
    executable = Executable(graph_of(by_rows("add"), args), device)

    def uses_atomics():
        executable(*args)
        return "atomic_add" in source_of(executable.last_plan.kernel_plan)

    assert uses_atomics()
    torch.use_deterministic_algorithms(True)
    try:
        assert not uses_atomics()
    finally:
        torch.use_deterministic_algorithms(False)
    assert uses_atomics()
    with options(disable="atomics"):
        assert not uses_atomics()


def test_a_few_values_are_selected_by_pointwise_work(device):
    args = torch.randn(40, 64), torch.randn(40, 3), torch.randint(4, (40, 3))
    for combine in ("set", "add"):
        kernel_plan, _ = run(by_element(combine, ordered=True), [x.to(device) for x in args], device)
        assert launches(kernel_plan) == 1 and "atomic" not in source_of(kernel_plan)


def cache_write(g, cache, k, position):
    new = g.cast(g.tanh(g.wide(k)), dtype=k.dtype)
    index = g.broadcast(position, shape=k.shape, axes=[2])
    g.update(cache, g.scatter(cache, new, index, axes=[2], combine="set", ordered=False))
    return new


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_cache_is_written_in_place_by_the_kernel_that_makes_the_value(tokens, device):
    cache, k = (torch.randn(2, 3, n, 16, dtype=bf16, device=device) for n in (100, tokens))
    position, expected = torch.randperm(100, device=device)[:tokens], cache.clone()
    kernel_plan, (new,) = run(cache_write, [cache, k, position], device)
    assert torch.equal(cache, expected.index_copy(2, position, new))
    (segment,) = kernel_plan.segments
    assert len(segment.launches) == 1 and segment.bytes_moved < 4 * k.nbytes


def test_a_scatter_whose_base_is_still_read_goes_through_a_copy(device):
    def build(g, cache, k, position):
        return cache_write(g, cache, k, position), g.neg(cache)

    cache, k = (torch.randn(2, 3, n, 16, device=device) for n in (100, 12))
    old = cache.clone()
    _, (_, negated) = run(build, [cache, k, torch.arange(12, device=device)], device)
    assert torch.equal(negated, -old) and not torch.equal(cache, old)


@pytest.mark.parametrize(("count", "ordered"), [(3, False), (300, False), (300, True)])
@pytest.mark.parametrize("bad", [-1, 50, 2**32])
def test_an_index_out_of_range_is_reported(count, ordered, bad):
    args = row_arguments("cpu", count=count)
    args[2][1] = bad
    with pytest.raises(FusionError, match="index out of range"):
        Executable(graph_of(by_rows("add", ordered=ordered), args), "cpu")(*args)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("ordered", [False, True])
def test_large_scatters_compile_without_spills(arch, ordered):
    index = torch.empty(10**6, dtype=i64, device="meta")
    kernel_plan = plan(by_rows("add", ordered=ordered), (10**5, 128), (10**6, 128), index, dtype=f32)
    assert not any(kernel.spill_bytes for kernel in compile_for(kernel_plan, arch))
