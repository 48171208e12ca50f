"""`thunder-fuser last`: chooses a flight record, and turns its calls into repros."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..diagnostics.arguments import CpuScalar, Input, layouts_of
from ..diagnostics.call_data import TitledCall, decode
from ..diagnostics.call_spec import CallSpec
from ..diagnostics.script import render
from ..diagnostics.script_files import fingerprint
from ..diagnostics.script_text import inert
from ..runtime.flight import records
from ..runtime.flight.layout import NUMBERS, Stage
from ..runtime.flight.records import DamagedRecord, Record, RecordedCall
from ..runtime.flight.sites import recorded_scalars
from ..scheduling.size_ranges import SizeRange
from . import Warn

# When one rank dies, the others end within about this time, unless they hang.
_SAME_JOB_SECONDS = 120


@dataclass(frozen=True)
class RecentCall:
    title: str
    script: str
    age: int  # The number of calls that came after it.
    device: str
    unknowns: Sequence[str]


def all_records(warn: Warn) -> list[Record]:
    """Those that hold a call. The one with the newest call comes first."""
    records.prune()
    found, damaged = [], []
    for path in records.paths():
        try:
            record = records.read(path)
        except FileNotFoundError:  # Its process has just exited.
            continue
        except (DamagedRecord, OSError):
            damaged.append(path)
            continue
        if record.calls:
            found.append(record)
        elif record.is_torn:
            damaged.append(path)
    if damaged:
        more = f", and so are {len(damaged) - 1} more" if damaged[1:] else ""
        warn(inert(f"the record {damaged[0]} is damaged or from another release{more}"))
    return sorted(found, key=lambda record: -record.calls[-1].time)


def choose(found: Sequence[Record], pid: int | None, rank: int | None) -> Record | None:
    """By default the newest of a process that crashed. Of the ranks of a job, the one that most likely failed first."""
    if pid is not None or rank is not None:
        named = (each for each in found if pid in (None, each.pid) and rank in (None, each.rank))
        return next(named, None)
    job: list[Record] = []
    dead = [each for each in found if not each.is_live]
    for record in [each for each in dead if not each.may_have_ended_well] or dead:
        is_near = not job or job[0].calls[-1].time - record.calls[-1].time < _SAME_JOB_SECONDS
        if job and (not is_near or record.rank is None or any(each.rank in (None, record.rank) for each in job)):
            break
        job.append(record)
    return min(job, key=_order_of_suspicion, default=None)


def _order_of_suspicion(record: Record) -> tuple[bool, bool, bool]:
    """It is lowest for the rank that most likely failed first.

    A peer's death ends a rank with an exception, or with the job launcher's signal at any moment.
    """
    return not record.fault, record.calls[-1].has_returned, bool(record.exception)


def summary(record: Record) -> str:
    last = record.calls[-1]
    who = f"process {record.pid}" + ("" if record.rank is None else f", rank {record.rank}")
    who += f" ({record.program or 'python'}{'' if record.host == socket.gethostname() else ' on ' + record.host})"
    if record.is_live:
        fate = "is alive"
    elif record.may_have_ended_well:
        fate = "exited after an error" if record.has_exited else "was a worker, which its parent may have stopped"
    else:
        cause = record.fault or record.exception
        fate = f"died of {cause}" if cause else "was killed or crashed"
    doing = "while compiling" if last.stage is Stage.COMPILING else "inside a call of"
    try:
        title = decode(record.description(last)).title
    except (DamagedRecord, OSError):
        title = "a fusion"
    place = f"{'after a call of' if last.has_returned else doing} {title}"
    return inert(f"{who} {fate}, {place}; {_ago(last.time)}{_note_on_other_compilations(record)}")


def _note_on_other_compilations(record: Record) -> str:
    """A crash of the compiler in another thread is not the fault of the last call."""
    unfinished = {call.description for call in record.calls if call.stage is Stage.COMPILING and not call.has_returned}
    has_others = unfinished - {record.calls[-1].description}
    return ". Other fusions were being compiled too, and --run tries each" if has_others else ""


def _ago(then: float) -> str:
    seconds = max(time.time() - then, 0)
    units = (86400, "days"), (3600, "hours"), (60, "minutes")
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"that began {seconds / size:.0f} {unit} ago"


def recent_calls(record: Record, warn: Warn) -> Iterator[RecentCall]:
    """The newest call of each distinct fusion and sizes, from the last one back."""
    problem = "a call was only partly recorded" if record.is_torn and not record.is_live else None
    has_warned, seen, fingerprints = False, set(), set()
    decoded: dict[tuple[int, int], tuple[TitledCall, SizeRange | None] | None] = {}
    # A compilation that ended is followed by its launch.
    calls = [c for c in record.calls if c.stage is not Stage.COMPILING or not c.has_returned or c is record.calls[-1]]
    for age, call in enumerate(reversed(calls)):
        recent = None
        try:
            if call.description not in decoded:
                decoded[call.description] = None  # A damaged one is tried only once.
                decoded[call.description] = _with_range(decode(record.description(call)))
            if described := decoded[call.description]:
                titled, size_range = described[0], described[1] if call.stage is Stage.LAUNCHING_RESIZED else None
                identity = call.description, call.words[: len(size_range.values) if size_range else 0]
                if identity not in seen:
                    seen.add(identity)
                    recent = _recent_call(titled, size_range, call, age)
        except (ValueError, ArithmeticError) as error:  # The sizes in a slot may be damaged too.
            problem = str(error)
        if problem and not has_warned:
            warn(f"{problem}, so the record of process {record.pid} may lack its last calls")
            has_warned = True
        if recent and (key := fingerprint(recent.script)) not in fingerprints:
            fingerprints.add(key)
            yield recent


def _with_range(titled: TitledCall) -> tuple[TitledCall, SizeRange | None]:
    call = titled.call
    return titled, SizeRange(call.graph, layouts_of(call.graph, call.args, call.device)) if call.graph.sizes else None


def _resized(call: CallSpec, size_range: SizeRange, values: Mapping[str, int]) -> CallSpec:
    """Tensors that only lay side by side in one storage might overlap at other sizes, so each gets its own."""
    graph, layouts = size_range.graph_at(values), size_range.layouts_at(values)
    shares = any(layout and layout.aliased for layout in layouts)
    args = [
        replace(arg, shape=node.shape, strides=layout.strides, storage=arg.storage if shares else None)
        if isinstance(arg, Input) and layout
        else arg
        for arg, node, layout in zip(call.args, graph.inputs, layouts, strict=True)
    ]
    return replace(call, graph=graph, args=args)


def _recent_call(titled: TitledCall, size_range: SizeRange | None, recorded: RecordedCall, age: int) -> RecentCall:
    """The description is of the first call of a plan, and the slot has this call's own sizes and scalars."""
    call, symbols = titled.call, len(size_range.values) if size_range else 0
    if size_range and symbols <= NUMBERS:
        call = _resized(call, size_range, dict(zip(size_range.values, recorded.words, strict=False)))
    args = list(call.args)
    layouts = tuple(layouts_of(call.graph, args, call.device))
    scalars = recorded_scalars(call.graph, layouts) if recorded.stage is not Stage.COMPILING else {}
    scalars = dict(list(scalars.items())[: max(NUMBERS - symbols, 0)])
    for word, (position, letter) in enumerate(scalars.items(), symbols):
        first, value = args[position], recorded.scalar(word, letter)
        if isinstance(first, CpuScalar):
            args[position] = first if first.value == value else replace(first, value=value)
        elif first != value:
            args[position] = value
    unknowns = []
    integers = [f"in{at}" for at, x in enumerate(args) if isinstance(x, Input) and not x.dtype.is_floating_point]
    if integers:
        unknowns.append(f"The values of {', '.join(integers)} are unknown, so a bad index will not repeat.")
    if symbols > NUMBERS:
        unknowns.append("The sizes and scalars are those of an earlier call with the same kernels.")
    elif scalars and layouts.count(None) > len(scalars):
        unknowns.append(f"The scalars after the first {len(scalars)} are those of an earlier call.")
    script = render(replace(call, args=args), titled.title, [*titled.comments, *unknowns])
    return RecentCall(inert(titled.title), script, age, call.device, unknowns)
