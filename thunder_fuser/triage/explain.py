"""Shows what the compiler makes of a repro. It needs no GPU, and allocates no tensor."""

from __future__ import annotations

from itertools import combinations

from .. import debug_options
from ..codegen.program import AtenSegment, Program, Segment
from ..repro import Repro
from ..repro_inputs import CpuScalar, Input
from ..repro_text import inert
from ..runtime.executable import compile_graph, settings_of
from ..runtime.layouts import may_overlap_itself, updated_positions
from ..scheduling.arguments import VECTOR_BYTES, ArgumentLayout
from . import display


def program_of(repro: Repro) -> Program:
    with debug_options.options(disable=repro.disable):
        settings = settings_of(debug_options.current(), repro.overrides)
    return compile_graph(repro.graph, _layouts(repro), repro.target, settings)


def _layouts(repro: Repro) -> list[ArgumentLayout | None]:
    tensors = {position: arg for position, arg in enumerate(repro.args) if isinstance(arg, Input)}
    aliased = {position for position, arg in tensors.items() if may_overlap_itself(arg.shape, arg.strides)}
    for (one, a), (other, b) in combinations([item for item in tensors.items() if item[1].storage is not None], 2):
        if a.storage == b.storage and max(_start(a), _start(b)) < min(_end(a), _end(b)):
            aliased |= {one, other}
    aliased &= set(updated_positions(repro.graph))
    layouts: list[ArgumentLayout | None] = []
    for position, (node, arg) in enumerate(zip(repro.graph.inputs, repro.args, strict=True)):
        if isinstance(arg, Input):
            misalignment = _start(arg) % VECTOR_BYTES if arg.span else 0
            layouts.append(ArgumentLayout(arg.strides, misalignment, position in aliased))
        else:
            in_place = isinstance(arg, CpuScalar) and repro.device == "cpu" and arg.dtype == node.dtype
            layouts.append(ArgumentLayout(()) if in_place else None)
    return layouts


def _start(arg: Input) -> int:
    return arg.offset * arg.dtype.itemsize


def _end(arg: Input) -> int:
    return (arg.offset + arg.span) * arg.dtype.itemsize


def explain(repro: Repro) -> None:
    segments = program_of(repro).segments
    display.say(f"Scheduled for {inert(repro.target.name)} (sm_{repro.target.arch}, {repro.target.sms} SMs)", "bold")
    rows = [
        (str(position), segment.scheduler, str(len(getattr(segment, "launches", ()))), f"{segment.bytes_moved:,}")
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
    for launch in segment.launches:
        shape = f"grid {launch.grid}, block {launch.block}, cluster {launch.cluster}"
        rows.append(("launch", f"{launch.kernel}: {shape}, {launch.shared_bytes:,} bytes of shared memory"))
    display.table(rows + [("refused", refusal) for refusal in segment.refusals])
    display.say()
    display.code(segment.fusion_ir(), "python")
    display.say()
    display.code(segment.cuda_source, "cuda")
