"""How much the fuzzers do. Every run is seeded; FUZZ_SEED picks another sequence of examples."""

import os

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

SEED = int(os.environ.get("FUZZ_SEED", 0))
SHARD_SIZE = 20

step_seeds = st.lists(st.integers(0, 2**32), min_size=3, max_size=12)


def salted(shard, seeds):
    """Hypothesis favours a few numbers, which would repeat steps within a graph and graphs between shards."""
    return [f"{shard} {seed} {seeds[:at].count(seed)}" for at, seed in enumerate(seeds)]


def weighted(steps):
    """Each step as often as its weight says, and twenty times as often if FUZZ_STEPS names it."""
    favoured = os.environ.get("FUZZ_STEPS", "").split(",")
    return [step for step, n in steps.items() for _ in range(20 * n if step.__name__ in favoured else n)]


def examples(quick):
    """Settings for a cheap property, of which FUZZ_EXAMPLES sets the count."""
    return _settings(int(os.environ.get("FUZZ_EXAMPLES", quick)), SEED, shrink=True)


def shards(variable, quick):
    """(number, count) for each part of a costly run, so that xdist can spread them. `variable` sets the total."""
    total = int(os.environ.get(variable, quick))
    starts = range(0, total, SHARD_SIZE)
    return [(SEED * 10**6 + number, min(SHARD_SIZE, total - start)) for number, start in enumerate(starts)]


def shard_examples(number, count):
    """Shrinking compiles some hundred variants of a failure, so it waits for FUZZ_SHRINK=1."""
    return _settings(count, number, shrink=bool(os.environ.get("FUZZ_SHRINK")))


def _settings(count, seed, *, shrink):
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    return lambda test: hypothesis.seed(seed)(settings(test))
