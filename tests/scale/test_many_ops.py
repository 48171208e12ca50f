"""Regions far larger than any one kernel: they are cut, and stay right."""

import pytest
import thunder
import torch

from thunder_fuser import fuser_ex, fusions
from thunder_fuser.diagnostics.validation import validate
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.runtime.parameters import parameter_bytes

from . import families
from .families import graph_of_size, plan
from .planning_time import MAX_GROWTH, small_and_large

MAX_PARAMETER_BYTES = 4096  # What every card and driver takes.
MAX_SOURCE_CHARACTERS = 100_000


def source_lengths(kernel_plan):
    return [len(segment.cuda_source) for segment in kernel_plan.segments]


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        (families.chain, 5000),
        (families.sum_of_inputs, 1000),
        pytest.param(families.cat_of_inputs, 1000, marks=pytest.mark.slow),
        (families.many_updates, 1000),
        pytest.param(families.many_outputs, 300, marks=pytest.mark.slow),
        pytest.param(families.nested_slices_and_cats, 4 * 200, marks=pytest.mark.slow),
        (families.nested_reshapes, 100),
        (families.diamonds, 200),
    ],
)
def test_a_large_region_is_cut_into_kernels_of_bounded_size(family, ops, device):
    graph = graph_of_size(family, ops)
    executable = Executable(graph, device)
    validate(graph, [torch.randn(node.shape).to(device) for node in graph.inputs], device, executable)
    kernel_plan = executable.last_plan.kernel_plan
    assert len(kernel_plan.segments) < ops / 4
    assert max(source_lengths(kernel_plan)) < MAX_SOURCE_CHARACTERS
    launches = [launch for segment in kernel_plan.segments for launch in segment.launches]
    assert len(launches) > 1 or launches[0].is_table
    assert all(launch.is_table or parameter_bytes(launch) <= MAX_PARAMETER_BYTES for launch in launches)


@pytest.mark.parametrize("family", [families.nested_slices_and_cats, families.diamonds])
@pytest.mark.slow
def test_code_grows_in_proportion_to_the_depth(family):
    shallow, deep = (sum(source_lengths(plan(graph_of_size(family, 4 * depth)))) for depth in (50, 200))
    assert deep < 5 * shallow


QUICK = (families.chain,)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f not in QUICK)) for f in families.FAMILIES]
)
def test_planning_time_grows_near_linearly(family):
    small, large = small_and_large(family, 500, 3 if family in QUICK else 2)
    assert large <= MAX_GROWTH * small


@pytest.mark.parametrize("ops", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_long_chain_through_thunder(ops, device):
    def function(x):
        for _ in range(ops // 2):
            x = 1 - x.flip(0)
        return x

    x = torch.arange(-8.0, 8.0, device=device, requires_grad=True)
    compiled = thunder.jit(function, executors=[fuser_ex])
    result, expected = compiled(x), function(x)
    assert torch.equal(result, expected)
    assert torch.equal(*(torch.autograd.grad(y, x, x.detach())[0] for y in (result, expected)))
    assert len(fusions(compiled)) == 2


@pytest.mark.slow
def test_a_thousand_inputs_through_thunder(device):
    def function(tensors):
        return torch.cat(tensors) * 2

    tensors = list(torch.randn(1000, 4, device=device))
    compiled = thunder.jit(function, executors=[fuser_ex])
    assert torch.equal(compiled(tensors), function(tensors))
    assert [len(fusion.graph.inputs) for fusion in fusions(compiled)] == [1000]
