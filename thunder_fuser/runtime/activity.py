"""What the compiler and the frontends tell an open `profile()`, beside what torch's profiler sees."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from . import progress


@dataclass(frozen=True)
class Compilation:
    subject: str
    cause: str
    start: float  # In seconds since the epoch.
    seconds: float


@dataclass
class Activity:
    compilations: list[Compilation] = field(default_factory=list)
    unfused: dict[str, None] = field(default_factory=dict)
    calls: dict[str, Any] = field(default_factory=dict)  # What ran in each range of torch's profiler, by its name.


observed: Activity | None = None  # Not thread-local, since autograd runs a backward in its own threads.


@contextmanager
def compiling(subject: str, cause: str) -> Iterator[None]:
    start, clock = time.time(), time.perf_counter()
    with progress.showing(subject):
        yield
    if activity := observed:
        activity.compilations.append(Compilation(subject, cause, start, time.perf_counter() - clock))


def note_unfused(reasons: Iterable[str]) -> None:
    if activity := observed:
        activity.unfused.update(dict.fromkeys(reasons))
