"""Times work on a GPU, for `run --bench` and the demo."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..diagnostics.replay import build, in_force
from ..diagnostics.trial_inputs import first_arguments
from ..repro import Repro
from ..runtime.timing import seconds_on_gpu


def microseconds(call: Callable[[], object]) -> float:
    """The median time of `call` on the current GPU, with a cold L2 cache."""
    return 1e6 * seconds_on_gpu(call, lambda: None, torch.device("cuda", torch.cuda.current_device()))


def report_speed(repro: Repro) -> None:
    with in_force(repro):
        executable, device = build(repro, quiet=True)
        args = first_arguments(repro, device)
        moved = sum(segment.bytes_moved for segment in executable.plan_for(args).kernel_plan.segments)
        if device.type != "cuda":
            print(f"Not timed: the emulator's speed says nothing about a GPU's. A call moves {moved:,} bytes.")
            return
        time = microseconds(lambda: executable(*args))
        print(f"{time:.1f} us, {moved:,} bytes, {moved / time / 1000:.0f} GB/s on {torch.cuda.get_device_name()}")
