"""`thunder_fuser.profile()`: where the time of a step went."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.autograd import profiler as torch_profiler

from .diagnostics.profile.rows import Row, Timeline, copy_speed
from .diagnostics.profile.table import format_table
from .frontends.aten.internals.compilations import dynamo_compilations
from .runtime import activity

_MARGIN_SECONDS = 0.005  # Torch's profiler drops what the card's clock, which drifts, puts outside its span.


class Profile:
    """It is filled in when its `with` block ends. `seconds` is the wall time of that block."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.rows: list[Row] = []
        self._title = "This profile has no results: its `with` block has not ended, or ended with an error."

    def __str__(self) -> str:
        if not self.rows:
            return self._title
        on_terminal = bool(sys.stdout and sys.stdout.isatty())
        block = "\N{FULL BLOCK}" if (getattr(sys.stdout, "encoding", None) or "").lower() == "utf-8" else "#"
        return format_table(self.rows, self._title, on_terminal=on_terminal, block=block)

    __repr__ = __str__  # A notebook shows this one.

    def _fill(self, timeline: Timeline, observed: activity.Activity, seconds: float) -> None:
        devices = [call.device for call in observed.calls.values() if call.device.type == "cuda"]
        idle = max(seconds - timeline.busy_seconds, 0)
        waiting = "The card waited for the host" if timeline.has_gpu else "Outside kernels and ops"
        self.seconds = seconds
        self.rows = [
            *timeline.kernel_rows(seconds, lambda: copy_speed(devices[0]) if devices else None),
            *timeline.library_rows(seconds),
            *(Row("unfused", reason) for reason in observed.unfused),
            Row("idle", waiting, 0, idle, idle / seconds),
            *(
                Row("compilation", each.subject, 1, each.seconds, each.seconds / seconds, None, (each.cause,))
                for each in sorted(observed.compilations, key=lambda each: each.start)
            ),
        ]
        place = "" if timeline.has_gpu else ", all on the CPU. These times say nothing about a GPU's"
        self._title = f"The profiled block took {seconds * 1e3:,.3f} ms{place}."
        if unseen := timeline.unseen_calls:
            self._title += (
                f" It leaves out {unseen} calls of fusions in other threads, which torch's profiler does not follow."
            )


@contextmanager
def profile() -> Iterator[Profile]:
    """Profiles a `with` block, in all threads that autograd uses. Print the result, or read its `rows`."""
    if activity.observed or torch_profiler._is_profiler_enabled:
        raise RuntimeError("another profile, or torch's profiler, is already running; only one can at a time")
    result, observed, began = Profile(), activity.Activity(), time.time()
    profiler = torch_profiler.profile(use_device="cuda" if torch.cuda.is_available() else None, use_kineto=True)
    _wait_for_cards()
    with profiler:
        activity.observed = observed
        try:
            time.sleep(_MARGIN_SECONDS)
            _wait_for_cards()  # The profiler allocates its buffers in the first call that it sees.
            start = time.perf_counter()
            yield result
            _wait_for_cards()
            seconds = time.perf_counter() - start
            time.sleep(_MARGIN_SECONDS)
        finally:
            activity.observed = None
    observed.compilations += dynamo_compilations(since=began)
    result._fill(Timeline(profiler.function_events, observed.calls), observed, seconds)


def _wait_for_cards() -> None:
    """To wait for a card that the process has not used would make a context on it."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)
