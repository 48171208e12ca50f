"""The schedulers' thresholds, and the reasons that they give for their choices."""

from dataclasses import replace

import pytest
import torch

from thunder_fuser import options
from thunder_fuser.scheduling.target import A100, H100
from thunder_fuser.scheduling.tuning import TUNINGS

from . import patterns as p
from .support import f32, plan, run, schedulers


@pytest.mark.parametrize(("vectors", "threads", "unroll"), [(6143, 256, 4), (6144, 512, 8)])
def test_a_long_row_gets_twice_the_threads_and_bytes_in_flight(vectors, threads, unroll, device):
    x = torch.randn(2, vectors * 4, device=device)
    kernel_plan, _ = run(p.reduce("sum", [1]), [x], device, target=replace(H100, sms=2))
    (segment,) = kernel_plan.segments
    assert (segment.schedule["row_threads"], segment.schedule["unroll"]) == (threads, unroll)
    assert ("is long" in segment.reasons[0]) == (threads == 512)


def test_a_card_uses_its_own_record_and_borrows_one_until_it_has_it(monkeypatch):
    def threads(target):
        return plan(lambda g, x: g.neg(x), (4096,), target=target).segments[0].schedule["threads"]

    assert A100.tuning.tuned_on == H100.name and threads(A100) == 128
    own = replace(H100.tuning, tuned_on=A100.name, pointwise=replace(H100.tuning.pointwise, threads=256))
    monkeypatch.setitem(TUNINGS, A100.arch, own)
    assert (threads(A100), threads(H100)) == (256, 128)


@pytest.mark.parametrize(
    ("build", "shape", "target", "reason", "schedule"),
    [
        (p.softmax(1), (8192, 4096), H100, "registers of one block", {"row_threads": 128, "blocks": 1}),
        (p.softmax(1), (8192, 128), H100, "very short row", {"row_threads": 8}),
        (p.softmax(1), (64, 4096), H100, "cut the latency", {"row_threads": 512, "hold_cached": True}),
        (p.softmax(1), (8192, 2**17), H100, "cluster of 8 blocks", {"blocks": 8, "hold": "registers"}),
        (p.softmax(1), (8, 2**15), H100, "leave the card idle", {"blocks": 8}),
        (p.softmax(1), (8192, 2**16), A100, "in shared memory", {"blocks": 1, "hold": "shared"}),
        (p.softmax(1), (8192, 2**18), A100, "reads it again", {"hold": "none"}),
        (p.softmax(0), (32, 2**18), H100, "not contiguous", {"hold": True}),
        (p.reduce("amax", [1]), (8192, 64), H100, "32 share a block", {"rows": 32}),
        (p.reduce("amax", [1]), (64, 2**14), H100, "largest block", {"row_threads": 512, "blocks": 1}),
        (p.reduce("amax", [1]), (4, 2**24), H100, "second kernel joins the results of 132", {"blocks": 132}),
        (p.reduce("amax", [0]), (8192, 4096), H100, "a warp wide", {"width": 32}),
        (p.reduce("amax", [0]), (8192, 512), H100, "a cache line wide", {"width": 8}),
        (p.reduce("argmax", [0]), (4, 2**20), H100, "wide and shallow", {"depth": 1}),
        (lambda g, x: g.neg(x), (4096,), H100, "each thread takes one", {"unroll": 1}),
        (lambda g, x: g.neg(x), (2**26,), H100, "32 bytes in flight", {"unroll": 2}),
    ],
)
def test_a_reason_describes_the_schedule_that_was_chosen(build, shape, target, reason, schedule):
    (segment,) = plan(build, shape, target=target).segments
    assert any(reason in given for given in segment.reasons), segment.reasons
    assert {key: segment.schedule[key] for key in schedule} == schedule


def test_the_dump_of_a_schedule_gives_the_reasons_and_names_an_override(device, capfd):
    with options(dump="schedule"):
        run(lambda g, x: g.neg(x), [torch.randn(64, device=device)], device, overrides={0: {"threads": 64}})
    printed = "".join(capfd.readouterr())
    assert "why: there are too few vectors" in printed and "why: an override then set threads" in printed


@pytest.mark.parametrize(("elements", "backwards"), [(2**22, False), (2**26, True)])
def test_a_kernel_starts_where_the_last_one_left_a_large_tensor(elements, backwards):
    first, second = plan(p.softmax(0), (elements,)).segments
    assert (first.schedule["backwards"], second.schedule["backwards"]) == (False, backwards)
    assert any("still in L2" in reason for reason in second.reasons) == backwards


@pytest.mark.parametrize("old_value_is_shared", [False, True])
def test_a_row_is_updated_in_place_only_if_no_other_thread_needs_its_old_value(old_value_is_shared):
    def build(g, x, total):
        g.update(total, g.add(total, g.sum(x, axes=[1])))
        return g.sub(x, g.broadcast_along(total, x, [1])) if old_value_is_shared else g.neg(x)

    kernel_plan = plan(build, (512, 4096), (512,), dtype=f32)
    assert schedulers(kernel_plan) == (["reduction", "aten"] if old_value_is_shared else ["reduction"])
