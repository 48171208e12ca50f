"""The passes on random programs. FUZZ_PASSES sets the count, and FUZZ_SHRINK=1 shrinks a failure."""

import os
import random
from dataclasses import replace

import pytest

from thunder_fuser.program import passes
from thunder_fuser.program.printer import format_program

from ..fuzz.budget import SHARD_SIZE, shards
from .oracle import Disagreement, check
from .random_programs import random_case


def steps_of(seed):
    rng = random.Random(f"steps {seed}")
    return [rng.random() for _ in range(rng.randint(4, 40))]


def failure(seed, steps, pipeline):
    try:
        check(random_case(seed, steps), pipeline)
    except Exception as error:
        return error
    return None


def shrunk(seed, steps, pipeline):
    for step in (*reversed(steps), *steps):
        fewer = [other for other in steps if other != step]
        if failure(seed, fewer, pipeline):
            steps = fewer
    return steps


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_PASSES", 200))
def test_the_passes_keep_the_meaning(shard, count):
    for seed in range(shard * SHARD_SIZE, shard * SHARD_SIZE + count):
        steps = steps_of(seed)
        if failure(seed, steps, passes.PASSES):
            steps = shrunk(seed, steps, passes.PASSES) if os.environ.get("FUZZ_SHRINK") else steps
            text = format_program(random_case(seed, steps).program)
            raise AssertionError(f"program {seed}:\n{text}") from failure(seed, steps, passes.PASSES)


def _instead(original, faulty):
    def plant(patch):
        faulty.__name__ = original.__name__
        return [faulty if transform.__name__ == original.__name__ else transform for transform in passes.PASSES]

    return plant


def _patched(target, value):
    def plant(patch):
        patch.setattr(f"{passes.__name__}.{target}", value)
        return passes.PASSES

    return plant


def _ordered_without(**forgotten):
    def faulty(program):
        return program.with_statements(replace(s, **forgotten) for s in passes.order_writes(program).statements)

    return _instead(passes.order_writes, faulty)


def _writes_to_intermediates(program, storage):
    writes = (statement for statement in program.forward if statement.name == "write")
    return {write for write in writes if storage.root(write.result) not in program.arguments}


FAULTS = {
    "no order of writes": _instead(passes.order_writes, lambda program: program),
    "no after": _ordered_without(after=()),
    "no apart": _ordered_without(apart=()),
    "all is recomputable": _ordered_without(recomputable=True),
    "no snapshots": _instead(passes.snapshot_overwritten_values, lambda program: program),
    "no copies of buffers": _instead(passes.snapshot_buffers, lambda program: program),
    "overlap is ignored": _instead(
        passes.resolve_aliases, lambda p: replace(passes.resolve_aliases(p), overlapping=())
    ),
    "CSE ignores writes": _patched("cse._is_mergeable", lambda op, storage: op.fusible and not op.written),
    "views do not keep a write": _patched("functionalize.unobservable_writes", _writes_to_intermediates),
}


@pytest.mark.parametrize("plant", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(plant, monkeypatch):
    pipeline = plant(monkeypatch)
    assert any(isinstance(failure(seed, steps_of(seed), pipeline), Disagreement) for seed in range(1000))
