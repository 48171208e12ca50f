"""Gets a repro out of a process that may be about to die: to standard output, or into a folder."""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .repro_inputs import save_tensors
from .repro_text import atomically, file_name

_writing = threading.RLock()
_running: dict[torch.device, Any] = {}


def exclusive(device: torch.device) -> Any:
    """A lock to hold from printing a repro to the end of its kernels, or another thread's repro could come last."""
    return _running.setdefault(device, threading.RLock())


def show(text: str) -> None:
    """Writes `text` in one piece and flushes it. It goes through `sys.stdout`, so that notebooks show it."""
    if (stream := sys.stdout) is None:
        return
    with _writing, _pipe_locked(stream):
        stream.flush()
        stream.write(text)
        stream.flush()


@contextmanager
def _pipe_locked(stream: Any) -> Iterator[None]:
    """Keeps other ranks out of a pipe, which splits a write of more than 4 KiB when its reader lags."""
    with ExitStack() as stack:
        with suppress(OSError, ValueError, AttributeError, TypeError):  # The stream has no file, or that no locks.
            descriptor = stream.fileno()
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN)
        yield


def save(folder: str | os.PathLike[str], text: str, args: Sequence[Any] | None = None) -> None:
    """Replaces the file of this fusion, and its inputs if `args` are given, so that both are of its last call."""
    path = Path(folder).expanduser() / file_name(text, by_rank=args is not None)
    try:
        if args is not None:
            save_tensors(path.with_suffix(".npz"), args)
        with atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise OSError(error.errno, f"save_repros cannot write to {os.fspath(folder)!r}: {error.strerror}") from error
