"""Shows on a terminal what a long compilation is doing. It writes nothing to a pipe or a file."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..debug_options import current

QUIET_SECONDS = 2.0
_LONGEST_GAP_SECONDS = 1.0  # Steps with less between them belong to one compilation.
_TICK_SECONDS = 0.2
# The text stands after the cursor, which stays where it was, so the program's own output simply overwrites it.
_SHOW, _ERASE = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8", "\x1b[K"


class _Progress:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # The thread that holds it is the one that shows its step.
        self.started = self.ended = -float("inf")
        self.steps = 0


_progress = _Progress()
os.register_at_fork(after_in_child=_progress.__init__)  # type: ignore[misc]


@contextmanager
def showing(step: str) -> Iterator[None]:
    if not _is_wanted() or not _progress.lock.acquire(blocking=False):
        yield
        return
    is_done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(step, is_done), name="thunder_fuser progress", daemon=True)
    if time.monotonic() - _progress.ended > _LONGEST_GAP_SECONDS:
        _progress.started, _progress.steps = time.monotonic(), 0
    _progress.steps += 1
    with suppress(RuntimeError):  # No thread can be started.
        ticker.start()
    try:
        yield
    finally:
        is_done.set()
        _progress.ended = time.monotonic()
        _progress.lock.release()
        if ticker.is_alive():
            ticker.join()


def _is_wanted() -> bool:
    """The ranks of a machine share its terminal, so only the first writes."""
    if "progress" in current().disable or os.environ.get("TERM") == "dumb" or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    with suppress(AttributeError, ValueError):  # The stream is absent or closed.
        return sys.stderr.isatty()
    return False


def _tick(step: str, is_done: threading.Event) -> None:
    has_shown = False
    step = ascii(step)[1:-1]
    while True:
        if (seconds := time.monotonic() - _progress.started) >= QUIET_SECONDS:
            _write(_SHOW.format(f"thunder_fuser is compiling, step {_progress.steps}, {seconds:.0f} s: {step}"))
            has_shown = True
        if is_done.wait(_TICK_SECONDS):
            break
    if has_shown:
        _write(_ERASE)


def _write(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()
