"""Runs repros in processes that may crash. `trials` starts this file as a script.

worker.py once SCRIPT RESULT [bench]    runs one, and writes what happened to RESULT as JSON
worker.py serve                         forks a child for each request on standard input
"""

from __future__ import annotations

import faulthandler
import json
import os
import resource
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

_POLL_SECONDS = 0.005


def _once(script: str, result: str, *, bench: bool = False, check_loads: bool = False) -> None:
    from thunder_fuser.debug_options import OptionError
    from thunder_fuser.diagnostics.validation import MismatchError
    from thunder_fuser.runtime import streams
    from thunder_fuser.runtime.errors import SetupError
    from thunder_fuser.triage import UsageError, display, trials
    from thunder_fuser.triage.timing import report_speed

    faulthandler.enable()
    display.encode_output()
    sys.argv = [script]
    try:
        if check_loads:  # A script that does not load is a usage error, and not a failure of the fusion.
            trials.load(Path(script))
        namespace = runpy.run_path(script, run_name="__main__")
        if bench:
            report_speed(namespace["repro"])
    except SystemExit as stop:
        if stop.code:
            streams.complain(str(stop.code))
            mismatch = isinstance(stop.__context__, MismatchError)
            _fail(result, "mismatch" if mismatch else "exception", stop.__context__ or stop)
    except BrokenPipeError as error:
        _fail(result, "broken pipe", error)
    except (UsageError, SetupError, OptionError, OSError) as error:
        _fail(result, "unable", error)
    except Exception as error:
        streams.complain(traceback.format_exc().rstrip())
        _fail(result, "mismatch" if isinstance(error, MismatchError) else "exception", error)
    _report(result, "pass", "")


def _fail(result: str, kind: str, error: BaseException) -> NoReturn:
    _report(result, kind, f"{type(error).__name__}: {error}" if kind == "exception" else str(error))
    os._exit(0)  # After a fault on the device, freeing a tensor can abort the process.


def _report(result: str, kind: str, detail: str) -> None:
    from thunder_fuser.runtime import streams

    streams.flush_or_discard(sys.stdout)
    streams.flush_or_discard(sys.stderr)
    Path(result).write_text(json.dumps({"kind": kind, "detail": detail}))


def _serve() -> None:
    """Answers each request with the child's exit status, or with null if it had to be killed."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Import all that a repro needs once, before forking. None of it starts CUDA, which a forked child could not use.
    from thunder_fuser.triage import timing, trials  # noqa: F401

    for line in sys.stdin:
        request = json.loads(line)
        if (child := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                replies.close()
                _once(request["script"], request["result"])
            finally:
                os._exit(0)
        print(json.dumps(_wait(child, time.monotonic() + request["timeout"])), file=replies)


def _wait(child: int, deadline: float) -> int | None:
    finished = status = 0
    try:
        while not finished and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            finished, status = os.waitpid(child, os.WNOHANG)
    finally:
        if not finished:
            os.setpgid(child, child)  # The child may not have made its process group yet.
            os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status) if finished else None


if __name__ == "__main__":
    here = Path(__file__).resolve()
    # Take this folder off the path and put the package on it, so that it imports even if it is not installed.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.parent] + [str(here.parents[2])]
    if sys.argv[1] == "serve":
        _serve()
    else:
        _once(sys.argv[2], sys.argv[3], bench="bench" in sys.argv[4:], check_loads=True)
