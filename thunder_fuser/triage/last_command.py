"""What `thunder-fuser last` prints, writes and runs. Only its result goes to standard output."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..diagnostics.script_files import file_name
from ..diagnostics.script_text import inert
from ..runtime import streams
from ..runtime.atomic_files import atomically
from ..runtime.flight import records
from . import Warn, display, files, last, trials
from .last import RecentCall

_MOST_LISTED = 16
_NO_DATA = "A record holds no tensor data. For a fault that depends on that, see save_repro_inputs."
_ON_A_GPU = (
    "A GPU reports a fault late, so the cause may be an earlier call: --run tries each. "
    "What a CUDA graph replayed is not recorded."
)


def list_records(warn: Warn) -> bool:
    found = last.all_records(warn)
    for record in found:
        display.say(last.summary(record))
    if not found:
        warn(_none_found())
    return bool(found)


def show(pid: int | None, rank: int | None, folder: Path | None, timeout: float | None, warn: Warn) -> bool:
    """With `folder` it writes all recent calls there, and with `timeout` it runs them."""
    found = last.all_records(warn)
    record = last.choose(found, pid, rank)
    if record is not None:
        warn(last.summary(record))
    elif found:
        warn("no process that is named so has a record" if (pid, rank) != (None, None) else "no process has died")
    else:
        warn(_none_found())
    if others := [each for each in found if each is not record]:
        lines = [f"  {last.summary(each)}" for each in others[:_MOST_LISTED]]
        more = [f"  and {len(others) - _MOST_LISTED} more; --list shows all"] if others[_MOST_LISTED:] else []
        streams.complain("\n".join(["--pid or --rank picks one of these:", *lines, *more]))
    if record is None:
        return False
    calls = last.recent_calls(record, warn)
    if (newest := next(calls, None)) is None:
        return False
    if folder is None and timeout is None:
        streams.complain(" ".join([_NO_DATA, *newest.unknowns, *([_ON_A_GPU] if newest.device == "cuda" else [])]))
        print(newest.script, end="")
        return True
    in_order = [newest, *calls][::-1]
    if folder is not None:
        _write(in_order, folder, warn, lists=timeout is None)
    return timeout is None or _run(in_order, timeout)


def _none_found() -> str:
    where = f"there is no record in {records.folder()}"
    return inert(f"{where}. A clean exit leaves none, and THUNDER_FUSER_CACHE_DIR must be as it was for the job.")


def _write(calls: Sequence[RecentCall], folder: Path, warn: Warn, *, lists: bool) -> None:
    for number, call in enumerate(calls, 1):
        path = folder / file_name(call.script).replace("test_", f"test_{number:04}_", 1)
        if cause := files.why_keep(path):
            warn(f"{cause}, so it is left alone and {call.title!a} is not written")
            continue
        with atomically(path) as file:
            file.write(call.script.encode())
        if lists:
            print(path)


def _run(calls: Sequence[RecentCall], timeout: float) -> bool:
    """Each runs in a process of its own, so no fault can be blamed on a later one."""
    with tempfile.TemporaryDirectory() as folder, trials.forked_trials() as trial:
        for number, call in enumerate(calls, 1):
            path = Path(folder, "repro.py")
            path.write_text(call.script)
            outcome = trial(path, timeout)
            verdict = inert(str(outcome).partition("\n")[0])
            streams.complain(f"{number} of {len(calls)}: {call.title}: {verdict}")
            if outcome.kind != "pass":
                when = f"{call.age} calls before the last" if call.age else "the last call"
                streams.complain(f"The first that fails is {call.title}. It was {when}.")
                print(call.script, end="")
                return False
    unknown = " So are the values of integer tensors." if any(call.unknowns for call in calls) else ""
    streams.complain(f"All {len(calls)} pass on made-up data. The real data is unknown.{unknown}")
    streams.complain(
        "The fault may also lie outside our kernels, or in the replay of a CUDA graph. This is the last call."
    )
    print(calls[-1].script, end="")
    return True
