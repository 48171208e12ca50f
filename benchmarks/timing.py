"""Times kernels with the profiler. On the CPU, which only tests the scripts, top-level ops stand in for kernels."""

import contextlib
import functools
import statistics
import time
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

REPEATS = 9
_MARGIN = 0.005  # Seconds. The profiler drops what the card's clock, which drifts, puts outside the session.


class Event(NamedTuple):
    name: str
    us: float


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def when_memory_allows(call, attempts=6):
    """Workers that compile side by side share the card's memory, and may need their most at the same moment."""
    for attempt in range(1, attempts):
        try:
            return call()
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("out of memory", "ALLOC", "CUDNN_STATUS_INTERNAL_ERROR")):
                raise
        torch.cuda.empty_cache()
        time.sleep(attempt)
    return call()


def events_of(call, device):
    """The kernels, copies and memsets of `call`, in order."""
    on_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        time.sleep(_MARGIN)
        call()
        synchronize(device)
        time.sleep(_MARGIN)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    if on_gpu:
        return [Event(event.name, event.device_time) for event in events if event.device_type == DeviceType.CUDA]
    return [Event(event.name, event.cpu_time) for event in events if event.cpu_parent is None]


def split_at(separator, events):
    calls = []
    for event in events:
        if event.name == separator:
            calls.append([])
        elif calls:
            calls[-1].append(event)
    return [call for call in calls if call]


def summarize(calls):
    """The median total, and the median of each kernel."""
    usual = statistics.mode(map(len, calls))
    whole = [call for call in calls if len(call) == usual]  # The profiler may lose an event.
    kernels = [[same[0].name, statistics.median(event.us for event in same)] for same in zip(*whole, strict=True)]
    return {"us": statistics.median(sum(event.us for event in call) for call in whole), "kernels": kernels}


class Timer:
    """Empties L2 by reading a large buffer; that kernel's name also separates one call from the next."""

    def __init__(self, device):
        self._device = device
        self._buffer = torch.ones(65536 if device == "cuda" else 1, 2048, dtype=torch.int16, device=device)
        (self._flush_name,) = {event.name for event in events_of(lambda: [self._flush() for _ in range(3)], device)}

    def _flush(self):
        self._buffer.amax(1)

    def __call__(self, steps):
        """Times each step of a dict. They share one profiler session, since starting one takes longer than they do."""

        def repeat():
            for _ in range(3):  # Spare ones, since the first events of a session are the likeliest to be lost.
                self._flush()
            for step in steps.values():
                for _ in range(REPEATS):
                    self._flush()
                    with record_function("step") if self._device == "cpu" else contextlib.nullcontext():
                        step()

        for _ in range(3):
            calls = split_at(self._flush_name, events_of(repeat, self._device))
            if len(calls) == REPEATS * len(steps):
                return {name: summarize(calls[at * REPEATS :][:REPEATS]) for at, name in enumerate(steps)}
        raise RuntimeError(f"the profiler saw {len(calls)} of {REPEATS * len(steps)} calls")


timer_for = functools.cache(Timer)
