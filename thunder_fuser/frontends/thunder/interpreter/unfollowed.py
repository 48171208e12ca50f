"""What no trace can hold, in the words of its warning, and the calls by which it is known."""

from __future__ import annotations

import os
import random
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ....program.statements import Source
from . import frames

ONLY_ONCE = "runs only while the function is traced, and later calls reuse its result"
LOST_WRITE = "a change to an object from outside the function is not made in each call"
LOST_TENSOR_WRITE = "an assignment to an attribute of a tensor is lost"
BACKWARD_HOOK = "a module's backward hook never runs. It is defined"
STRIDES = "the strides of an intermediate are unknown, so it counts as contiguous"
SPARSITY = "a tensor that the function makes is taken to be dense"
MEMORY = "the address and the storage of a tensor are unknown, so the answer to this question is made up"
MISSING_ATTRIBUTE = "a tensor seems to lack an attribute that it has in eager"
DATA = "Python works with a number that depends on a tensor's data, and whose value is unknown while tracing"
COUNTER = "every call is traced anew, since the trace depends on a number that changes"
SWALLOWED = "an operation that Thunder lacks raised an error, which the code caught"
OTHER_BRANCH = (
    "a question about a tensor got Thunder's answer and not eager's, so the code may have taken another branch. "
    "Eager's answer leads to code that cannot be traced"
)
GRAD_MODE = "the grad mode that the function leaves behind is set only by the call that traces it"

RANDOM = f"a random draw outside torch {ONLY_ONCE}"
_SEED = "setting torch's random state happens only while the function is traced"
_CLOCKS = (time.time, time.time_ns, time.perf_counter, time.perf_counter_ns, time.monotonic, time.monotonic_ns)
_BY_ID = {
    id(os.urandom): RANDOM,
    id(torch.Generator): "a generator is made only while the function is traced, and later calls go on drawing from it",
    id(torch.manual_seed): _SEED,
    id(torch.set_rng_state): _SEED,
    id(torch.cuda.manual_seed): _SEED,
    id(torch.cuda.manual_seed_all): _SEED,
    id(torch.cuda.set_rng_state): _SEED,
    id(torch.autograd.graph.saved_tensors_hooks.__enter__): "hooks for saved tensors are ignored",
}
_MUTATORS = frozenset(("append", "appendleft", "clear", "extend", "extendleft", "insert", "pop", "popleft", "rotate"))


class Problems:
    """What one trace could not follow, each with the user's line if there is one."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, Source | None], None] = {}

    def add(self, problem: str, source: Source | None) -> None:
        self.found[problem, source] = None

    def note(self, problem: str) -> None:
        """Adds a problem at the line that is being interpreted."""
        self.add(problem, frames.users_line())

    def note_of_user(self, problem: str) -> None:
        """Torch's own functions ask such things only to choose among ways to the same result."""
        if (frame := frames.program_frame()) and frames.is_users(frame.code.co_filename):
            self.note(problem)


def problem_of_call(function: Any, is_called_by_user: bool) -> str | None:
    if is_called_by_user and any(function is clock for clock in _CLOCKS):
        return f"reading the clock {ONLY_ONCE}"
    return _BY_ID.get(id(function))


def is_random_generator(value: object) -> bool:
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


def problem_of_method(owner: object, name: str) -> str | None:
    """`owner` is from outside the function, and the interpreter cannot look into the method."""
    if isinstance(owner, torch.Generator) and name in ("manual_seed", "set_state", "seed"):
        return _SEED
    if isinstance(owner, Iterator) and name in ("__next__", "send"):
        return f"advancing an iterator from outside the function {ONLY_ONCE}"
    return LOST_WRITE if isinstance(owner, deque) and name in _MUTATORS else None
