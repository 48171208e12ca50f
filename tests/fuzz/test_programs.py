"""Random functions through each way in, forward and backward, and again with other layouts, against eager."""

import os
import traceback
from collections import Counter

import pytest
import torch

from .budget import SHARD_SIZE, shards
from .judge import WAYS, judge
from .programs import RandomProgram, seeds_of
from .tally import FAILED, PASSED, PROPERTY

MOST_LEFT_OUT = 6  # Of one shard. By chance, at the usual 2 in 100, that is exceeded once in a million shards.


def shrunk(seeds, device, way):
    """Without each step that the failure does not need."""
    for seed in reversed(seeds[1:]):
        fewer = [other for other in seeds if other != seed]
        try:
            judge(RandomProgram(fewer), device, way)
        except Exception:
            seeds = fewer
    return seeds


def run_programs(numbers, count, device, outcomes, way="thunder"):
    """Judges programs until `count` have passed or failed, and notes each in `outcomes`, by its number."""
    failures, left_out = [], Counter()
    for number in numbers:
        seeds = seeds_of(number)
        try:
            outcomes[number] = judge(RandomProgram(seeds), device, way)
        except Exception as error:
            outcomes[number] = FAILED
            cause = str(error) if type(error) is AssertionError else traceback.format_exc(limit=-6)
            shown = RandomProgram(shrunk(seeds, device, way) if os.environ.get("FUZZ_SHRINK") else seeds)
            failures.append(
                f"{cause}\n{shown}\nRun it alone: FUZZ_ONLY={number} scripts/test tests/fuzz/test_programs.py -k {way}"
            )
        if outcomes[number] not in (PASSED, FAILED):
            left_out[outcomes[number]] += 1
        if len(outcomes) - left_out.total() == count or left_out.total() > MOST_LEFT_OUT:
            break
    if len(outcomes) - left_out.total() < count:
        failures.append(f"too many programs were left out: {dict(left_out)}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


def _runs():
    """(numbers, count) for each test. A shard has spare numbers, to replace the programs that it leaves out."""
    if only := os.environ.get("FUZZ_ONLY"):
        return [pytest.param([int(number)], 1, id=number) for number in only.split(",")]
    span = 5 * SHARD_SIZE
    return [
        pytest.param(range(shard * span, (shard + 1) * span), count, id=f"from {shard * span}")
        for shard, count in shards("FUZZ_PROGRAMS", 40 if torch.cuda.is_available() else 15)
    ]


@pytest.fixture
def wide_accumulation():
    """The judge expects a matrix product to be summed in float32, which cuBLAS otherwise need not do."""
    flags = torch.backends.cuda.matmul
    before = flags.allow_bf16_reduced_precision_reduction, flags.allow_fp16_reduced_precision_reduction
    flags.allow_bf16_reduced_precision_reduction = flags.allow_fp16_reduced_precision_reduction = False
    yield
    flags.allow_bf16_reduced_precision_reduction, flags.allow_fp16_reduced_precision_reduction = before


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("numbers", "count"), _runs())
def test_random_programs_match_eager(numbers, count, way, device, record_property, wide_accumulation):
    outcomes = {}
    try:
        run_programs(numbers, count, device, outcomes, way)
    finally:
        record_property(PROPERTY, list(outcomes.items()))
