"""Kernels that spill are compiled again by what ptxas reports. `on_fake_driver.py` tests that on a device."""

import pytest
import torch

from tests.compiler import patterns
from tests.compiler.support import bf16, f32, plan
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.runtime.spills import remedies_by_report
from thunder_fuser.scheduling.target import A100, H100

SPILLING, CLEAN = nvrtc.RegisterUsage(40, 16), nvrtc.RegisterUsage(48, 0)
SOFTMAX = patterns.softmax(1), (4096, 8192)
STATISTIC = torch.empty(8192, dtype=f32, device="meta")
BACKWARD = patterns.layer_norm_backward, (8192, 768), (8192, 768), STATISTIC, STATISTIC, (768,)


def remedies(work, *reports, target=H100, dtype=bf16, fixed=()):
    """ptxas gives `reports` in turn, and all of them have to be asked for."""
    pending = list(reports)

    def report(segments):
        if segments and isinstance(pending[0], Exception):
            raise pending.pop(0)
        return [pending.pop(0) for _ in segments]

    def compile_with(overrides):
        return plan(*work, dtype=dtype, target=target, overrides=overrides)

    found = remedies_by_report(compile_with({}), compile_with, {key: {} for key in fixed}, target, report)
    assert not pending
    return found


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_rows_in_registers_have_no_launch_bound_until_they_spill(dtype):
    (segment,) = plan(*SOFTMAX, dtype=dtype).segments
    threads = segment.launches[0].block
    assert f"__launch_bounds__({threads}) " in segment.cuda_source
    assert remedies(SOFTMAX, CLEAN, dtype=dtype) == {}
    (override,) = remedies(SOFTMAX, SPILLING, CLEAN, dtype=dtype).values()
    assert override == {**segment.schedule, "blocks_per_sm": H100.registers_per_sm // 48 // threads}


def test_the_default_stays_if_no_step_ends_the_spills():
    assert remedies(SOFTMAX, *[SPILLING] * 4) == {}
    assert remedies(SOFTMAX, SPILLING, FusionError("refused")) == {}


def test_only_a_large_spill_is_worth_half_the_threads():
    long_rows = patterns.softmax(1), (4096, 32768)
    assert remedies(long_rows, nvrtc.RegisterUsage(64, 8)) == {}
    (override,) = remedies(long_rows, nvrtc.RegisterUsage(64, 128), nvrtc.RegisterUsage(96, 0)).values()
    assert override["blocks_per_sm"] == 1


def test_a_schedule_that_the_caller_gave_stays():
    assert remedies(SOFTMAX, fixed=[0]) == {}


def test_a_resident_grid_shrinks_only_on_a_card_on_which_it_was_not_timed():
    assert remedies(BACKWARD) == {}
    (before,) = plan(*BACKWARD, target=A100).segments
    (after,) = remedies(BACKWARD, nvrtc.RegisterUsage(128, 16), CLEAN, target=A100).values()
    assert after["resident"] * after["rows"] < before.schedule["resident"] * before.schedule["rows"]
