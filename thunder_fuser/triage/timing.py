"""Times work on a GPU, for `run --bench` and the demo."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from ..repro import Repro, arguments, build, in_force

_WARM_UP, _REPEATS = 3, 30
_FLUSH_BYTES = 2**29  # Many times any L2, and long enough to read that the host queues the call meanwhile.


def microseconds(call: Callable[[], object]) -> float:
    """The median time of `call` on the current device, with a cold L2."""
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_WARM_UP + _REPEATS)]
    for start, end in events:
        flush.sum()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events[_WARM_UP:])


def report_speed(repro: Repro) -> None:
    with in_force(repro):
        executable, device = build(repro, quiet=True)
        args = arguments(repro, device)
        moved = sum(segment.bytes_moved for segment in executable.plan_for(args).program.segments)
        if device.type != "cuda":
            print(f"Not timed: the emulator's speed says nothing about a GPU's. A call moves {moved:,} bytes.")
            return
        time = microseconds(lambda: executable(*args))
        print(f"{time:.1f} us, {moved:,} bytes, {moved / time / 1000:.0f} GB/s on {torch.cuda.get_device_name()}")
