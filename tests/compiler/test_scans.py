"""Each form of a scan's kernel, in both orders of threads. On a GPU, run this file under compute-sanitizer too."""

import pytest
import torch

from thunder_fuser.scheduling.target import H100, TINY

from .support import bf16, compile_for, f64, i64, launches, plan, run, schedulers


def decay(axis):
    return lambda g, x: g.cast(g.tanh(g.cumsum(g.sin(g.wide(x)), axis=axis)), dtype=x.dtype)


def from_the_end(axis):
    return lambda g, x: g.mul(x, g.flip(g.cumsum(g.flip(g.neg(x), axes=[axis]), axis=axis), axes=[axis]))


def nucleus(g, x):
    wide, axes = g.wide(x), [len(x.shape) - 1]
    powers = g.exp(g.sub(wide, g.broadcast_along(g.amax(wide, axes=axes), x, axes)))
    shares = g.div(powers, g.broadcast_along(g.sum(powers, axes=axes), x, axes))
    return g.sub(g.cumsum(shares, axis=axes[0]), shares)


def scaled_by_its_total(g, x):
    running = g.cumsum(g.abs(x), axis=1)
    return g.div(running, g.broadcast_along(g.sum(running, axes=[1]), x, [1]))


def nested(g, x):
    return g.cummax(g.cumsum(x, axis=1), axis=1)


@pytest.mark.parametrize(
    ("build", "shape", "target", "expected"),
    [
        (decay(1), (37, 3), H100, {"hold": "registers"}),
        (decay(1), (9, 96), H100, {"hold": "registers"}),
        (decay(1), (5, 1001), H100, {"peel": True}),
        (decay(1), (1, 1003), H100, {"vector": 4}),
        (decay(1), (9, 5001), TINY, {"hold": "none", "peel": True}),
        (from_the_end(1), (5, 1001), H100, {"peel": True, "vector": 4}),
        (nucleus, (9, 5003), TINY, {"blocks": 4, "peel": True}),
        (nested, (3, 3001), TINY, {"blocks": 4, "peel": True}),
        (scaled_by_its_total, (9, 37), H100, {"hold": "registers"}),
        (decay(1), (2, 5000), H100, {"hold": "registers", "blocks": 1}),
        (decay(1), (9, 5000), TINY, {"hold": "none"}),
        (decay(1), (3, 5000), TINY, {"blocks": 4}),
        (from_the_end(1), (9, 5000), TINY, {"hold": "none", "vector": 4}),
        (from_the_end(0), (700, 72), TINY, {"vector": 4}),
        (decay(1), (3, 333, 40), H100, {"depth": 64}),
        (decay(0), (5, 3000), TINY, {"depth": 1}),
        (nucleus, (5, 304), H100, {"hold": "registers"}),
        (nucleus, (9, 5000), TINY, {"blocks": 4}),
        (nucleus, (9, 20000), TINY, {"hold": "none"}),
        (scaled_by_its_total, (9, 5000), TINY, {"blocks": 4}),
        (scaled_by_its_total, (9, 20000), TINY, {"hold": "none"}),
        (scaled_by_its_total, (4, 300, 64), TINY, {"hold": False}),
        (nested, (9, 5000), TINY, {"hold": "none"}),
        (nested, (3, 3000), TINY, {"blocks": 4}),
    ],
)
def test_a_scan_shares_one_kernel_with_the_work_around_it(build, shape, target, expected, device):
    kernel_plan, _ = run(build, [torch.randn(shape, device=device)], device, target=target, both_orders=True)
    assert (schedulers(kernel_plan), launches(kernel_plan)) == (["scan"], 1)
    assert expected.items() <= kernel_plan.segments[0].schedule.items()


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"])
@pytest.mark.parametrize(("shape", "kernels"), [((24000,), 3), ((24001,), 4), ((9000, 2), 3)])
def test_few_long_rows_are_scanned_in_chunks(op, shape, kernels, device):
    x = 1 + torch.randn(shape, device=device, dtype=f64) / 100
    kernel_plan, (y,) = run(lambda g, x: g.apply(op, g.mul(x, x), axis=0), [x], device, target=TINY)
    expected = getattr(torch, op)(x * x, 0)
    torch.testing.assert_close(y, expected[0] if isinstance(expected, tuple) else expected)
    assert 3 <= len(kernel_plan.segments) <= kernels


def test_integers_wrap_and_special_values_spread(device):
    large = torch.full((3, 200), 2**62, dtype=i64, device=device)
    _, (sums,) = run(lambda g, x: g.cumsum(x, axis=1), [large], device)
    assert torch.equal(sums, large.cumsum(1))
    x = torch.randn(4, 200, device=device)
    x[0, 77], x[1, :50], x[2, 30:32] = torch.nan, -torch.inf, torch.inf
    _, (peaks, logs) = run(lambda g, x: (g.cummax(x, axis=1), g.logcumsumexp(x, axis=1)), [x], device)
    torch.testing.assert_close((peaks, logs), (x.cummax(1).values, x.logcumsumexp(1)), equal_nan=True)


def test_scans_in_opposite_directions_are_two_kernels(device):
    def build(g, x):
        return from_the_end(1)(g, g.cumsum(x, axis=1))

    assert schedulers(run(build, [torch.randn(5, 64, device=device)], device)[0]) == ["scan", "scan"]


@pytest.mark.parametrize(
    ("build", "shape"), [(nucleus, (256, 128256)), (decay(1), (8, 4096, 1024)), (decay(1), (4096, 32768))]
)
def test_large_scans_are_one_kernel_without_spills(build, shape):
    (kernel,) = compile_for(plan(build, shape, dtype=bf16), 90)
    assert not kernel.spill_bytes
