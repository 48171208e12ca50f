"""Thunder traces each shape anew. The traces of one function still share plans, and a call finds its own at once."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import fx, jit, launches, randn
from tests.tools.support import loaded
from thunder_fuser import fusions, options
from thunder_fuser.diagnostics.replay import kernel_plan_of


def step(x, weight):
    hidden = F.layer_norm(x, (8,))[:, 1:].reshape(-1, 8) @ weight
    joined = torch.cat([x, x[:, :2]], 1)
    return hidden.softmax(0).square().mean() + joined.tanh().mean(1).sum() + (x @ x.mT).flatten(1).var(1).sum()


def check(compiled, device, *shape):
    args = randn(device, *shape, 8).requires_grad_(), randn(device, 8, 8).requires_grad_()
    ours, theirs = ((loss := fn(*args), torch.autograd.grad(loss, args)) for fn in (compiled, step))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def plans(compilations):
    return sum(subject.startswith("kernels") for subject in compilations)


@pytest.mark.parametrize(("way", "learning"), [(jit, 2), pytest.param(fx, 3, marks=pytest.mark.slow)])
def test_later_lengths_make_no_plan(way, learning, device, compilations):
    compiled = way(step)
    for turn, length in enumerate((9, 11, 14, 12, 17)):
        del compilations[:]
        check(compiled, device, 3, length)
        assert launches(compiled) and bool(plans(compilations)) == (turn < learning)
    for fusion in fusions(compiled):
        rebuilt = kernel_plan_of(loaded(fusion.repro()))
        assert [s.cuda_source for s in rebuilt.segments] == [s.cuda_source for s in fusion.segments]


def test_two_sizes_that_first_changed_in_step_are_told_apart(device, compilations):
    compiled = jit(step)
    for batch, length in ((3, 9), (4, 10), (5, 15), (6, 11), (7, 13)):
        del compilations[:]
        check(compiled, device, batch, length)
    assert not plans(compilations)


def with_distances(x):
    return x + torch.arange(1 - x.shape[0], 1, device=x.device) * 0.1


def test_negative_bounds_and_python_numbers_that_change_share_plans(device, compilations):
    by_length, by_number = jit(with_distances), jit(torch.mul)
    for n in range(5, 9):
        x, fixed = randn(device, n), randn(device, 4)
        torch.testing.assert_close((by_length(x), by_number(fixed, n / 7)), (with_distances(x), fixed * (n / 7)))
    assert launches(by_length) and launches(by_number) and plans(compilations) == 4


def test_the_first_sizes_and_those_under_the_switch_keep_static_kernels(device):
    compiled = jit(torch.sin)
    compiled(torch.ones(4, device=device))
    assert not fusions(compiled)[0].graph.template
    with options(disable="size_ranges"):
        compiled(torch.ones(5, device=device))
    assert not fusions(compiled)[0].graph.template
    compiled(torch.ones(6, device=device))
    assert fusions(compiled)[0].graph.sizes == (6,)


def test_the_oldest_trace_costs_no_more_python_calls_than_the_newest(device):
    compiled, inputs = jit(lambda pair: pair[0].sin()), [[torch.ones(size, device=device)] for size in range(2, 14)]
    with pytest.warns(RuntimeWarning, match=r"8 times, since the shape .* from \[8\] to \[9\].*backend=") as caught:
        for pair in inputs * 2:
            compiled(pair)
    assert sum("Thunder has traced" in str(warning.message) for warning in caught) == 1

    def calls(pair):
        with cProfile.Profile() as profiler:
            compiled(pair)
        return pstats.Stats(profiler).total_calls

    assert abs(calls(inputs[0]) - calls(inputs[-1])) < 10
