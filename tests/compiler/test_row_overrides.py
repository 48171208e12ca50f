"""Stored repros give one set of fields for both schedules by rows. They keep their kernels."""

from dataclasses import replace

import pytest

from thunder_fuser.compiler import ScheduleError
from thunder_fuser.scheduling.target import H100

from . import patterns as p
from .support import plan, run
from .test_scheduler_paths import PATHS

TARGET = replace(H100, sms=2)
# Every field that a repro of format 1 may give.
FIELDS = {
    "inner_axes": 0, "vector": 8, "peel": False, "row_threads": 32, "rows": 1, "unroll": 1, "blocks": 1,
    "hold": "none", "hold_cached": False, "resident": 0, "stages": 1, "backwards": False,
}  # fmt: skip
BACKWARD = "norm backward, warps on a row"
# The work, the override, and what the first release made of them: its first launch as (grid, block, shared bytes,
# cluster), and a telling part of its source.
RELEASED = {
    "a cluster": (
        "odd rows",
        FIELDS | {"peel": True, "blocks": 2, "hold": "shared"},
        (18, 32, 1056, 2),
        "reduce_cluster<2>",
    ),
    "prefetched column sums": (
        BACKWARD,
        FIELDS | {"row_threads": 64, "rows": 2, "hold": "shared", "resident": 2, "stages": 3},
        (4, 128, 32832, 1),
        "wait_for_copies<2>",
    ),
    "column sums in registers": (
        BACKWARD,
        {"hold": "registers", "hold_cached": True, "stages": 1, "resident": 3},
        (4, 256, 16512, 1),
        "__launch_bounds__(256, 3)",
    ),
    "resident and prefetched odd rows": (
        "odd rows",
        FIELDS | {"peel": True, "hold": "shared", "resident": 1, "stages": 2, "backwards": True},
        (2, 32, 4096, 1),
        "prefetch(block, 0)",
    ),
    "a resident reduction": (
        "inner sum, looped",
        FIELDS | {"vector": 4, "unroll": 2, "rows": 2, "resident": 1},
        (2, 64, 0, 1),
        "start += 64",
    ),
    "a resident map": ("map by odd rows", {"resident": 1, "blocks": 1}, (2, 128, 0, 1), "group += blocks"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_override_gives_the_released_kernel(name, device):
    work, override, expected, source = RELEASED[name]
    path = PATHS[work]
    result, _ = run(path.build, path.args(device), device, target=TARGET, overrides={0: override})
    segment = result.segments[0]
    launch = segment.launches[0]
    assert (launch.grid, launch.block, launch.shared_bytes, launch.cluster) == expected
    assert source in segment.cuda_source
    again = plan(path.build, *path.args("cpu"), target=TARGET, overrides={0: segment.schedule})
    assert again.segments[0].cuda_source == segment.cuda_source


def test_each_schedule_by_rows_reports_only_its_own_fields():
    (forward,) = plan(p.rms_norm, (64, 512), (512,)).segments
    (backward,) = plan(p.layer_norm_backward, *PATHS[BACKWARD].args("cpu"), target=TARGET).segments
    assert FIELDS.keys() - forward.schedule.keys() == {"resident", "stages"}
    assert FIELDS.keys() | {"lookahead"} == backward.schedule.keys()


@pytest.mark.parametrize(
    ("work", "override", "complaint"),
    [
        ("odd rows", {"stages": 2, "hold": "shared"}, "stages need resident, shared rows"),
        ("odd rows", {"stages": 2, "resident": 1}, "stages need resident, shared rows"),
        ("odd rows", {"resident": 1, "blocks": 2}, "take no other"),
        ("odd rows", {"resident": -1}, "too small"),
        (BACKWARD, {"resident": 0}, "column sums need resident"),
        (BACKWARD, {"hold": "none", "stages": 1}, "column sums need resident, held rows"),
    ],
)
def test_fields_that_contradict_each_other_are_refused(work, override, complaint):
    with pytest.raises(ScheduleError, match=complaint):
        plan(PATHS[work].build, *PATHS[work].args("cpu"), target=TARGET, overrides={0: override})
