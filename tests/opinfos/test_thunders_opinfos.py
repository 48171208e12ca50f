"""A seeded sample of Thunder's OpInfos. `python -m tests.opinfos FOLDER` runs them all."""

import json
import random
from collections import Counter

import pytest
from thunder.extend import FUEL_LEVEL

from thunder_fuser import fuser_ex

from ..fuzz.budget import SEED
from . import thunder_samples as samples
from .__main__ import report

JOBS_PER_PASS = 16
# The whole suite has 73% and 96%. A sample of 100 may by chance fall this far below.
LEAST_FUSED = 0.62
LEAST_FUSED_OF_THE_FUSIBLE = 0.88


def check_samples(chosen, device):
    """`chosen` has a (job, number, sample) for each."""
    outcomes, fusible, failures = Counter(), Counter(), []
    for job, number, sample in chosen:
        outcome, should_fuse, reason = samples.judge(job, sample, device)
        outcomes[outcome] += outcome != "invalid"
        fusible[outcome] += should_fuse
        if outcome == "failed":
            failures.append(f"{job.name} #{number}: {reason}")
    assert not failures, failures
    assert outcomes["fused"] >= LEAST_FUSED * outcomes.total(), f"too few are fused: {outcomes}"
    assert fusible["fused"] >= LEAST_FUSED_OF_THE_FUSIBLE * fusible.total(), f"too few are fused: {fusible}"


@pytest.mark.slow
def test_a_sample_of_thunders_opinfos(device):
    def chosen():
        for dtype, gradient in samples.PASSES:
            rng = random.Random(f"{SEED} {dtype} {gradient}")
            jobs = [job for job in samples.jobs(device) if (job.dtype, job.gradient) == (dtype, gradient)]
            for job in rng.sample(jobs, JOBS_PER_PASS // (1 + gradient)):
                small = [
                    entry
                    for entry in enumerate(job.samples(device))
                    if samples.size_of(entry[1]) <= samples.MOST_EMULATED
                ]
                if small:
                    yield job, *rng.sample(small, 1)[0]

    check_samples(chosen(), device)


def sample_of(name, device):
    job = next(job for job in samples.jobs(device) if job.name == name)
    return job, next(sample for sample in job.samples(device) if samples.size_of(sample) > 1)


def test_the_loss_of_a_fifth_of_the_fusions_is_caught(device):
    job, sample = sample_of("tanh thunder float32", device)
    fuser_ex.set_fuel(4)
    try:
        with pytest.raises(AssertionError, match="too few are fused"):
            check_samples([(job, 0, sample)] * 5, device)
    finally:
        fuser_ex.set_fuel(FUEL_LEVEL.UNLIMITED)


def scale_results(monkeypatch, ours, thunders):
    jit = samples._jit

    def faulty_jit(job, executors):
        compiled, factor = jit(job, executors), ours if executors else thunders
        return lambda *args, **kwargs: compiled(*args, **kwargs) * factor

    monkeypatch.setattr(samples, "_jit", faulty_jit)


def test_a_wrong_value_that_thunder_shares_fails_unless_it_is_pinned(monkeypatch, device):
    job, sample = sample_of("tanh thunder float32", device)
    scale_results(monkeypatch, ours=2, thunders=2)
    assert samples.judge(job, sample, device)[0] == "failed"
    monkeypatch.setitem(samples.KNOWN_THUNDER_FAULTS, "planted", lambda job, sample: True)
    assert samples.judge(job, sample, device)[::2] == ("excused", "planted")


def test_a_pinned_fault_excuses_no_other_wrong_value_than_thunders(monkeypatch, device):
    scale_results(monkeypatch, ours=2, thunders=3)
    monkeypatch.setitem(samples.KNOWN_THUNDER_FAULTS, "planted", lambda job, sample: True)
    assert samples.judge(*sample_of("tanh thunder float32", device), device)[0] == "failed"


@pytest.mark.parametrize(("declined", "is_clean"), [(4, True), (6, False)])
def test_a_whole_run_fails_if_it_fuses_too_little(declined, is_clean, tmp_path):
    verdicts = [[number, "declined" if number < declined else "fused", True, ""] for number in range(100)]
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "tanh thunder float32").write_text(json.dumps({"seconds": 1, "verdicts": verdicts}))
    (tmp_path / "run.json").write_text(
        json.dumps({"machine": "a card", "every": {"thunder float32": 1}, "jobs": ["tanh thunder float32"]})
    )
    assert report(tmp_path)[1] == is_clean
