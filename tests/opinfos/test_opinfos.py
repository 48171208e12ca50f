"""A seeded sample of Thunder's OpInfos. `python -m tests.opinfos FOLDER` runs them all."""

import random
from collections import Counter

import pytest

from ..fuzz.budget import SEED
from . import samples

JOBS_PER_PASS = 16
MAX_ELEMENTS = 5000  # The emulator takes seconds for the largest samples.


@pytest.mark.parametrize(("dtype", "gradient"), samples.PASSES, ids=str)
def test_a_sample_of_thunders_opinfos(dtype, gradient, device):
    rng = random.Random(f"{SEED} {dtype} {gradient}")
    jobs = [job for job in samples.jobs(device) if (job.dtype, job.gradient) == (dtype, gradient)]
    outcomes, failures = Counter(), []
    for job in rng.sample(jobs, JOBS_PER_PASS // (1 + gradient)):
        small = [entry for entry in enumerate(job.samples(device)) if samples.size_of(entry[1]) <= MAX_ELEMENTS]
        for number, sample in rng.sample(small, min(len(small), 1)):
            outcome, _, reason = samples.judge(job, sample, device)
            outcomes[outcome] += 1
            failures += [f"{job.name} #{number}: {reason}"] * (outcome == "failed")
    assert not failures
    assert outcomes["fused"] >= outcomes.total() / 3, outcomes
