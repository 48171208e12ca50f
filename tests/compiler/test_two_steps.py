"""Norms whose sums run along several sets of axes. On a GPU, run this file under compute-sanitizer too."""

from dataclasses import replace

import pytest
import torch

from thunder_fuser.scheduling.target import H100, TINY

from .support import bf16, f32, plan, run, schedulers

ONE_SM = replace(H100, sms=1)


def group_norm_backward(g, dy, x, weight):
    """On tensors of [batch, groups, channels, positions]."""
    products = g.sum(g.mul(g.wide(dy), g.wide(x)), axes=[3])
    total = g.sum(g.mul(products, g.trailing(g.wide(weight), products)), axes=[2])
    dx = g.sub(g.wide(dy), g.mul(g.wide(x), g.broadcast_along(total, x, [2, 3])))
    return g.cast(dx, dtype=x.dtype), g.sum(products, axes=[0])


def norm_backward(along, across):
    def build(g, dy, x):
        products = g.mul(g.wide(dy), g.wide(x))
        dx = g.sub(g.wide(dy), g.broadcast_along(g.sum(products, axes=along), x, along))
        return g.cast(dx, dtype=x.dtype), g.sum(products, axes=across), g.sum(g.wide(dy), axes=across)

    return build


def passes_over(kernel_plan, x):
    return sum(segment.bytes_moved for segment in kernel_plan.segments) / x.nbytes


@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
@pytest.mark.parametrize(("shape", "target"), [((3, 4, 10, 784), ONE_SM), ((16, 4, 5, 1024), TINY)])
def test_a_group_norms_backward_reads_once(shape, target, dtype, device):
    args = [torch.randn(each, dtype=dtype, device=device) for each in (shape, shape, shape[1:3])]
    kernel_plan, _ = run(group_norm_backward, args, device, target=target, both_orders=True)
    assert passes_over(kernel_plan, args[0]) < 3.5


@pytest.mark.parametrize(
    ("shape", "along", "across"),
    [((5, 48, 28, 24), [1], [0, 2, 3]), ((3, 301, 200), [2], [1]), ((40, 3, 50, 64), [3], [0, 2])],
    ids=["channels first", "a scale for each sample", "for each head"],
)
def test_the_sums_across_a_norms_rows_join_its_kernel(shape, along, across, device):
    args = [torch.randn(shape, dtype=bf16, device=device) for _ in range(2)]
    kernel_plan, _ = run(norm_backward(along, across), args, device, target=ONE_SM, both_orders=True)
    assert passes_over(kernel_plan, args[0]) < 3.6


def moments(g, x):
    return g.var(g.wide(x), axes=[1, 3], correction=1), g.mean(g.wide(x), axes=[1, 3])


def test_rows_with_short_runs_are_first_reduced_across_whole_vectors(device):
    x = torch.randn(2, 300, 8, 5, dtype=bf16, device=device) + 30
    kernel_plan, _ = run(moments, [x], device, target=ONE_SM)
    assert kernel_plan.segments[0].schedule["vector"] == 8


def test_small_tensors_keep_their_single_kernel():
    assert schedulers(plan(moments, (2, 300, 8, 5))) == ["reduction"]


def test_a_cluster_sums_the_columns_of_rows_that_are_too_long_for_a_block(device):
    target = replace(H100, sms=5, max_threads=64)
    args = [torch.randn(77, 3000, dtype=bf16, device=device) for _ in range(2)]
    kernel_plan, _ = run(norm_backward([1], [0]), args, device, target=target, both_orders=True)
    (segment,) = kernel_plan.segments
    assert segment.schedule["resident"] and segment.launches[0].cluster == 2


def distances(g, a, b):
    shape = (a.shape[0], *b.shape)
    difference = g.sub(g.broadcast(a, shape=shape, axes=[0, 2]), g.broadcast(b, shape=shape, axes=[1, 2]))
    return g.sqrt(g.sum(g.mul(difference, difference), axes=[2]))


def test_an_operand_that_lies_across_the_vectors_is_transposed_first(device):
    args = [torch.randn(rows, 32, device=device) for rows in (100, 96)]
    kernel_plan, _ = run(distances, args, device, target=ONE_SM)
    assert schedulers(kernel_plan) == ["transpose", "reduction"] and kernel_plan.segments[1].schedule["vector"] == 4
