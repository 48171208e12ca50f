"""ENABLE=wait_debugger: holds the process before its first launch."""

from __future__ import annotations

import functools
import os
import re
import signal
import time
from pathlib import Path

from . import streams

_STATUS = Path("/proc/self/status")


@functools.cache
def wait_once() -> None:
    pid = os.getpid()
    streams.complain(f"thunder_fuser: process {pid} waits for a debugger, such as `cuda-gdb -p {pid}`")
    if not _STATUS.exists():
        os.kill(pid, signal.SIGSTOP)  # Without /proc we cannot see a debugger attach, so it must resume us.
        return
    while re.search(rb"^TracerPid:\s*0$", _STATUS.read_bytes(), re.MULTILINE):
        time.sleep(0.1)
