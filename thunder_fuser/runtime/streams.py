"""Writes to standard output and standard error, without failing the job if they are closed, broken or full."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_writing = threading.RLock()
_warned: set[str] = set()


def show(text: str) -> None:
    """Writes `text` in one piece and flushes it. It goes through `sys.stdout`, so that notebooks show it."""
    try:
        _write(sys.stdout, text)
    except (OSError, ValueError) as error:
        warn_once("repros and dumps cannot be printed to standard output", error)


def complain(line: str) -> None:
    """Writes a line to standard error, if that works."""
    with suppress(OSError, ValueError):
        _write(sys.stderr, line + "\n")


def warn_once(problem: str, cause: object) -> None:
    """Unlike `warnings.warn`, it never raises, and leaves nothing in a buffer of a full disk."""
    with _writing:
        if problem not in _warned:
            _warned.add(problem)
            complain(f"thunder_fuser: {problem} ({cause}). The job goes on.")


def flush_or_discard(stream: Any) -> None:
    """Empties the stream's buffer. Otherwise Python would retry a failed write at exit, and exit with status 120."""
    with suppress(OSError, ValueError, AttributeError):  # The stream is absent or closed, or has no file.
        try:
            stream.flush()
        except OSError:
            with _redirected_to_null(stream.fileno()):
                stream.flush()


def _write(stream: Any, text: str) -> None:
    if stream is None:
        raise ValueError("it is closed")
    encoding = getattr(stream, "encoding", None) or "ascii"
    with _writing, _pipe_locked(stream):
        stream.flush()  # If this fails, the buffer holds the job's own output, so we must not discard it.
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError:
            flush_or_discard(stream)
            raise


@contextmanager
def _redirected_to_null(descriptor: int) -> Iterator[None]:
    """Points a descriptor at /dev/null, since Python can empty a buffer only by writing it somewhere."""
    with ExitStack() as stack:
        try:
            original = os.dup(descriptor)
        except OSError:  # The descriptor was closed beneath its stream.
            stack.callback(os.close, descriptor)
        else:
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor, os.get_inheritable(descriptor))
        null = os.open(os.devnull, os.O_WRONLY)
        if null != descriptor:
            os.dup2(null, descriptor)
            os.close(null)
        yield


@contextmanager
def _pipe_locked(stream: Any) -> Iterator[None]:
    """Locks a pipe against other ranks, since writes of more than 4 KiB interleave when its reader lags."""
    with ExitStack() as stack:
        with suppress(OSError, ValueError, AttributeError, TypeError):  # The stream may have no file, or no locks.
            descriptor = stream.fileno()
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN)
        yield
