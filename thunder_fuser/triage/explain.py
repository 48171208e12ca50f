"""Shows what the compiler makes of a repro. It needs no GPU, and allocates no tensor."""

from __future__ import annotations

from ..codegen.kernel_plan import AtenSegment, Segment
from ..compiler import ScheduleError
from ..diagnostics.replay import kernel_plan_of
from ..diagnostics.script_text import inert
from ..repro import Repro
from . import UsageError, display


def explain(repro: Repro) -> None:
    try:
        segments = kernel_plan_of(repro).segments
    except ScheduleError as error:
        raise UsageError(f"the recorded schedule does not fit ({error}); delete the line `overrides=`") from None
    display.say(f"Scheduled for {inert(repro.target.name)} (sm_{repro.target.arch}, {repro.target.sms} SMs)", "bold")
    rows = [
        (str(position), segment.scheduler, str(len(segment.launches)), f"{segment.bytes_moved:,}")
        for position, segment in enumerate(segments)
    ]
    total = ("all", "", str(sum(int(row[2]) for row in rows)), f"{sum(s.bytes_moved for s in segments):,}")
    display.table([*rows, total], ("segment", "scheduler", "launches", "bytes moved"))
    for position, segment in enumerate(segments):
        display.heading(f"Segment {position}: {segment.scheduler}")
        _show(segment)


def _show(segment: Segment) -> None:
    if isinstance(segment, AtenSegment):
        display.say(segment.description)
        return
    rows = [("schedule", ", ".join(f"{name}={value}" for name, value in segment.schedule.items()))]
    rows += [("why", reason) for reason in segment.reasons]
    for launch in segment.launches:
        shape = f"grid {launch.grid}, block {launch.block}, cluster {launch.cluster}"
        rows.append(("launch", f"{launch.kernel}: {shape}, {launch.shared_bytes:,} bytes of shared memory"))
    display.table(rows + [("refused", refusal) for refusal in segment.refusals])
    display.say()
    display.code(segment.fusion_ir(), "python")
    display.say()
    display.code(segment.cuda_source, "cuda")
