"""`thunder-fuser last`: chooses a flight record, and turns its calls into repros."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..diagnostics.arguments import CpuScalar, Input, layouts_of
from ..diagnostics.call_data import TitledCall, decode
from ..diagnostics.script import render
from ..diagnostics.script_files import fingerprint
from ..diagnostics.script_text import inert
from ..runtime.flight import records
from ..runtime.flight.layout import Stage
from ..runtime.flight.records import DamagedRecord, Record, RecordedCall
from ..runtime.flight.sites import recorded_scalars

Warn = Callable[[str], None]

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
    """By default the newest of a dead process. Of the ranks of a job, the one that most likely failed first."""
    if pid is not None or rank is not None:
        named = (each for each in found if pid in (None, each.pid) and rank in (None, each.rank))
        return next(named, None)
    job: list[Record] = []
    for record in (each for each in found if not each.is_live):
        is_near = not job or job[0].calls[-1].time - record.calls[-1].time < _SAME_JOB_SECONDS
        if job and (not is_near or record.rank is None or any(each.rank in (None, record.rank) for each in job)):
            break
        job.append(record)
    return min(job, key=_innocence, default=None)


def _innocence(record: Record) -> tuple[bool, bool, bool]:
    """A peer's death ends a rank with an exception, or with the launcher's signal at any moment."""
    return not record.fault, record.calls[-1].has_returned, bool(record.exception)


def summary(record: Record) -> str:
    last = record.calls[-1]
    who = f"process {record.pid}" + ("" if record.rank is None else f", rank {record.rank}")
    who += f" ({record.program or 'python'}{'' if record.host == socket.gethostname() else ' on ' + record.host})"
    if record.is_live:
        fate = "is alive"
    else:
        cause = record.fault or record.exception
        fate = f"died of {cause}" if cause else "was killed or crashed"
    doing = {Stage.COMPILING: "while compiling", Stage.LAUNCHING: "inside a call of"}[last.stage]
    try:
        title = decode(record.description(last)).title
    except (DamagedRecord, OSError):
        title = "a fusion"
    return inert(f"{who} {fate}, {'after a call of' if last.has_returned else doing} {title}; {_ago(last.time)}")


def _ago(then: float) -> str:
    seconds = max(time.time() - then, 0)
    size, unit = next(
        pair for pair in ((86400, "days"), (3600, "hours"), (60, "minutes"), (0, "")) if seconds >= 2 * pair[0]
    )
    return f"that began {seconds / size:.0f} {unit} ago" if size else f"that began {seconds:.0f} s ago"


def recent_calls(record: Record, warn: Warn) -> Iterator[RecentCall]:
    """The newest call of each distinct fusion, from the last one back."""
    problem = "a call was only partly recorded" if record.is_torn and not record.is_live else None
    has_warned, seen, fingerprints = False, set(), set()
    # A compilation that ended is followed by its launch.
    calls = [c for c in record.calls if c.stage is Stage.LAUNCHING or not c.has_returned or c is record.calls[-1]]
    for age, call in enumerate(reversed(calls)):
        recent = None
        if call.description not in seen:
            seen.add(call.description)
            try:
                recent = _recent_call(decode(record.description(call)), call, age)
            except DamagedRecord as error:
                problem = str(error)
        if problem and not has_warned:
            warn(f"{problem}, so the record of process {record.pid} may lack its last calls")
            has_warned = True
        if recent and (key := fingerprint(recent.script)) not in fingerprints:
            fingerprints.add(key)
            yield recent


def _recent_call(titled: TitledCall, recorded: RecordedCall, age: int) -> RecentCall:
    """The description is of the first call with these layouts, and the slot has this call's own scalars."""
    call, args = titled.call, list(titled.call.args)
    layouts = tuple(layouts_of(call.graph, args, call.device))
    scalars = recorded_scalars(call.graph, layouts) if recorded.stage is Stage.LAUNCHING else {}
    for word, (position, letter) in enumerate(scalars.items()):
        first, value = args[position], recorded.scalar(word, letter)
        if isinstance(first, CpuScalar):
            args[position] = first if first.value == value else replace(first, value=value)
        elif first != value:
            args[position] = value
    unknowns = []
    integers = [f"in{at}" for at, x in enumerate(args) if isinstance(x, Input) and not x.dtype.is_floating_point]
    if integers:
        unknowns.append(f"The values of {', '.join(integers)} are unknown, so a bad index will not repeat.")
    if scalars and layouts.count(None) > len(scalars):
        unknowns.append(f"The scalars after the first {len(scalars)} are those of an earlier call.")
    script = render(replace(call, args=args), titled.title, [*titled.comments, *unknowns])
    return RecentCall(inert(titled.title), script, age, call.device, unknowns)
