"""What the yardstick compiles to at its real sizes. Nothing is launched."""

import functools

import pytest
import torch

from benchmarks.arguments import const
from benchmarks.plans import plan
from benchmarks.rows import TABLES
from benchmarks.workloads import YARDSTICK, Workload

# For infer and for train.
LAUNCHES = {
    "rope": (1, 2),
    "rms_norm": (1, 3),
    "add_rms_norm": (1, 3),
    "layer_norm_768": (1, 3),
    "layer_norm_5120": (1, 3),
    "dropout_add_ln": (1, 3),
    "softmax_4k": (1, 2),
    "softmax_128k": (1, 2),
    "masked_softmax": (1, 2),
    "bias_gelu": (1, 3),
    "swiglu": (1, 2),
    "transpose_add": (1,),
    "adam_update": (1,),
}


def rows_of(part, *marks):
    table = TABLES[part]
    return [pytest.param(part, name, mode, marks=marks) for name in table for mode in table[name].modes]


@functools.cache
def planned(part, name, mode):
    return plan(TABLES[part][name], mode)


def launches(name):
    return tuple(len(planned("yardstick", name, mode).launches) for mode in YARDSTICK[name].modes)


@pytest.mark.parametrize(
    ("part", "name", "mode"),
    rows_of("yardstick") + rows_of("held_out", pytest.mark.slow) + rows_of("sweep", pytest.mark.slow),
)
def test_a_row_runs_wholly_in_our_kernels_and_none_spills(part, name, mode):
    row = planned(part, name, mode)
    assert row.launches
    assert row.foreign == []
    assert {launch.kernel: used.spill_bytes for launch, used in row.resources() if used.spill_bytes} == {}


@pytest.mark.parametrize(
    ("part", "name", "mode"), rows_of("frontier", pytest.mark.slow) + rows_of("patterns", pytest.mark.slow)
)
def test_a_row_beyond_the_norms_leaves_only_a_sort_or_many_rows_to_aten_and_none_spills(part, name, mode):
    row = planned(part, name, mode)
    left_to_aten = {"aten.mm.default"} if name == "decode_mlp_8" else {"argsort", "searchsorted"}
    assert row.launches and set(row.foreign) <= left_to_aten
    assert {launch.kernel: used.spill_bytes for launch, used in row.resources() if used.spill_bytes} == {}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launches(name):
    assert launches(name) == LAUNCHES[name]


@pytest.mark.parametrize("name", ["cross_entropy_128k", "cross_entropy_50257"])
def test_cross_entropy_passes_over_the_logits_no_more_than_it_must(name):
    infer, train = launches(name)
    assert infer <= 2 and train <= 4
    for mode in ("infer", "train"):
        row = planned("yardstick", name, mode)
        assert sum(segment.bytes_moved for segment in row.segments) < 1.01 * row.least_bytes


def test_work_left_to_aten_is_noticed():
    row = plan(Workload(lambda x: torch.sort(x.sin())[0], (const(4, 8),)), "infer")
    assert len(row.launches) == 1
    assert row.foreign == ["aten.sort.stable"]
