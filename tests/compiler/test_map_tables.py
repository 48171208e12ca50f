"""Hundreds of independent maps share one kernel, and a table of arguments."""

from dataclasses import replace

import pytest
import torch

from tests.compiler.support import bf16, f32, launches, plan, run
from thunder_fuser.codegen.kernel_plan import MAX_PARAMETER_BYTES
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.parameters import parameter_bytes
from thunder_fuser.scheduling.target import H100


def averages(g, rate, *tensors):
    """Each pair of tensors gives an update in place, and a result."""
    results = []
    for average, x in zip(tensors[::2], tensors[1::2], strict=True):
        weight = g.mul(g.exp(rate), 0.25)
        g.update(average, g.cast(g.lerp(g.wide(average), g.wide(x), weight), dtype=average.dtype))
        results.append(g.neg(x))
    return results


@pytest.mark.parametrize("backwards", [False, True])
def test_parts_of_any_size_dtype_and_alignment(backwards, device):
    sizes = [(2,), (3,), (513,), (8, 64), (3, 7001)] * 10
    pairs = [(shape, bf16 if at % 7 == 0 else f32, int(at % 11 == 0)) for at, shape in enumerate(sizes)]
    tensors = [
        torch.randn(torch.Size(shape).numel() + offset, device=device, dtype=dtype)[offset:].view(shape)
        for shape, dtype, offset in pairs
        for _ in range(2)
    ]
    few_sms = replace(H100, sms=1)  # So that a block takes several batches.
    kernel_plan, _ = run(
        averages, [-0.5, *tensors], device, target=few_sms, overrides={0: {"backwards": backwards}}, both_orders=True
    )
    assert launches(kernel_plan) == 1 and kernel_plan.segments[0].launches[0].is_table


def test_a_full_table_is_followed_by_another_launch_of_the_same_kernel(device):
    def doubled(g, *tensors):
        for x in tensors:
            g.update(x, g.mul(x, 2))
        return []

    kernel_plan, _ = run(doubled, [torch.randn(4 + 4 * (at % 9), device=device) for at in range(600)], device)
    (segment,) = kernel_plan.segments
    assert len(segment.launches) == 2 and len(segment.cuda_source) < 4000
    assert max(map(parameter_bytes, segment.launches)) <= MAX_PARAMETER_BYTES


def test_the_table_is_not_copied_to_a_threads_stack():
    kernel_plan = plan(averages, (), *[(1024 + at // 2, 1024) for at in range(100)], dtype=f32)
    (segment,) = kernel_plan.segments
    assert segment.launches[0].is_table
    assert " 0 bytes stack frame" in nvrtc.compile_source(segment.cuda_source, 90).log
