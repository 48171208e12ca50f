"""Faults that the fuzzers and Thunder's OpInfos have found, each as small as it gets."""

from dataclasses import replace

import pytest
import thunder
import torch
import torch.nn.functional as F

from thunder_fuser import fuser_ex, fusions
from thunder_fuser.scheduling.target import H100, TINY

from ..compiler.support import run


def test_a_reduction_that_only_a_cropped_piece_reads(device):
    def build(g, x, y):
        picked = g.gather(y, g.broadcast(g.argmax(x, axes=[0]), shape=(1,), axes=()), axis=0)
        return g.pad(g.cat(y, picked, axis=0), g.reshape(picked, shape=()), widths=[(-2, -1, 0)])

    run(build, [torch.randn(8, device=device), torch.randn(8, device=device)], device)


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_tensor_of_halves_as_an_exponent_is_no_square_root(exponent, device):
    x = torch.tensor([-torch.inf, -0.0, 4.0], device=device)
    jitted = thunder.jit(lambda x: x.pow(torch.full_like(x, exponent)), executors=[fuser_ex])
    assert jitted(x).tolist() == ([torch.inf, 0, 2] if exponent > 0 else [0, torch.inf, 0.5])
    assert fusions(jitted)


def test_a_kernel_that_needs_more_shared_memory_than_estimated_is_cut(device):
    def build(g, x, index):
        centred = g.sub(x, g.broadcast_along(g.mean(x, axes=[1]), x, [1]))
        filler = [g.full(g.constant(n, x.dtype), shape=(65, n)) for n in (3, 7)]
        row = g.cat(g.gather(centred, index, axis=1), filler[0], g.exp(x), filler[1], axis=1)
        row = g.mul(row, g.broadcast_along(g.var(row, axes=[1], correction=0), row, [1]))
        return g.amax(row, axes=[0])

    args = [torch.randn(65 * 7 + 2, device=device)[2:].view(65, 7), torch.randint(7, (65, 7), device=device)]
    kernel_plan, _ = run(build, args, device, target=replace(TINY, arch=80, shared_per_block=6144))
    assert any("too large" in refusal for segment in kernel_plan.segments for refusal in segment.refusals)


def assert_matches_eager(function, *args):
    compiled = thunder.jit(function, executors=[fuser_ex])
    actual, expected = compiled(*args), function(*args)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    if leaves := [arg for arg in args if arg.requires_grad]:
        cotangent = torch.randn_like(expected)
        gradients = (torch.autograd.grad(result, leaves, cotangent) for result in (actual, expected))
        torch.testing.assert_close(*gradients, equal_nan=True)
    assert fusions(compiled)


@pytest.mark.parametrize("extremum", [torch.amax, torch.amin])
def test_tied_extrema_share_their_gradient(extremum, device):
    x = torch.tensor([[1.0, 1.0, 1.0], [2.0, 0.0, 2.0], [0.0, 0.0, 3.0]], device=device, requires_grad=True)
    assert_matches_eager(lambda x: extremum(x, 1), x)


def test_an_empty_range_has_an_axis(device):
    x = torch.randn(3, 0, device=device, requires_grad=True)
    assert_matches_eager(lambda x: (x.tril(-1) + torch.arange(0, device=x.device)).sum(1), x)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
def test_the_gradient_of_a_copy_that_broadcasts(shape, device):
    def function(x, y):
        filled = y * 2
        filled.copy_(x * 3)
        return filled.sin() * y + x.reshape(-1)[0]

    assert_matches_eager(function, *(torch.randn(s, device=device, requires_grad=True) for s in (shape, (2, 3))))


def test_a_mask_times_an_integer_is_int64(device):
    assert_matches_eager(lambda x: (x > 0) * 300, torch.randn(8, device=device))


def test_an_argument_and_its_reshape_beside_an_in_place_op(device):
    def function(x, flat):
        return torch.cat([flat, (x * 2).zero_().flatten()]) * 2

    x = torch.randn(2, 2, device=device)
    assert_matches_eager(function, x, x.view(4))


def test_the_backward_of_a_norm_whose_whole_row_is_unrolled(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 2, 1, 1, 8), (1, 8)))
    assert_matches_eager(lambda x, weight: F.pad(F.rms_norm(x, (1, 8), weight), [8, -1, 8, 0]), x, weight)


def test_a_padded_window_of_which_one_tap_is_real(device):
    def build(g, x, taps):
        windows = g.window(g.pad(x, 0.0, widths=[(0, 0, 0), (1, 1, 0)]), axis=1, size=3, step=1, dilation=2)
        return g.sum(g.mul(windows, g.broadcast(taps, shape=windows.shape, axes=[2])), axes=[2])

    run(build, [torch.randn(1000, 3, device=device), torch.randn(3, device=device)], device, target=H100)


def test_top_k_of_a_padded_row_that_is_also_stored(device):
    def build(g, x):
        windows = g.window(g.pad(x, 0.0, widths=[(0, 0, 0), (0, 1, 0)]), axis=1, size=1, step=1, dilation=1)
        return (row := g.sum_exp(windows, axes=[2])), g.argtopk(row, axis=1, k=2, largest=True)

    run(build, [torch.randn(8, 3, device=device).t()], device, target=TINY)


def test_unfold_as_a_method_is_not_the_function_for_images(device):
    assert_matches_eager(lambda x: x.unfold(-2, 3, 1) * 2, torch.randn(1, 8, 2, device=device, requires_grad=True))


def test_the_remainder_operator(device):
    assert_matches_eager(lambda x: (x + 1) % 9, torch.arange(-4, 20, device=device))


def test_the_results_of_a_sort_have_names(device):
    assert_matches_eager(lambda x: x.sort(1).values * 2, torch.randn(3, 5, device=device))


def test_the_axes_of_an_adaptive_pooling_can_be_recorded(device):
    compiled = thunder.jit(lambda x: F.adaptive_max_pool2d(x, (4, 3)), executors=[fuser_ex])
    compiled(torch.randn(2, 3, 8, 6, device=device))
    attributes = [value for fusion in fusions(compiled) for node in fusion.graph.nodes for value in node.attrs.values()]
    assert not any(isinstance(value, range) for value in attributes)


def test_index_put_with_its_indices_in_an_argument(device):
    args = torch.zeros(4, 3, device=device), [torch.tensor([1, 2], device=device)], torch.randn(2, 3, device=device)
    compiled = thunder.jit(lambda x, indices, values: x.index_put(indices, values), executors=[fuser_ex])
    assert torch.equal(compiled(*args), torch.index_put(*args)) and fusions(compiled)
