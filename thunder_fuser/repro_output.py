"""Gets a repro out of a process that may be about to die: in the order of the calls, and into a folder."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .repro_inputs import save_tensors
from .repro_text import atomically, file_name
from .runtime import streams

_running: dict[torch.device, Any] = {}


def exclusive(device: torch.device) -> Any:
    """A lock to hold from printing a repro to the end of its kernels, or another thread's repro could come last."""
    return _running.setdefault(device, threading.RLock())


def save(folder: str | os.PathLike[str], text: str, args: Sequence[Any] | None = None) -> None:
    """Replaces the file of this fusion, and its inputs if `args` are given, so that both are of its last call."""
    path = Path(folder).expanduser() / file_name(text, by_rank=args is not None)
    try:
        if args is not None:
            save_tensors(path.with_suffix(".npz"), args)
        with atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        problem = f"save_repros cannot write to {os.fspath(folder)!r}"
        # A wrong folder shows at the first call, but a disk may fill up hours into a job.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, f"{problem}: {error.strerror}") from error
        streams.warn_once(problem, error)
