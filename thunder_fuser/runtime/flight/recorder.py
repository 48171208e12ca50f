"""Writes this process's flight record. A call only stores to mapped memory, which the system keeps after any signal."""

from __future__ import annotations

import fcntl
import itertools
import json
import mmap
import multiprocessing.util
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import disk_cache, streams
from ..cuda import driver
from . import records
from .layout import (
    HALF_BYTES,
    HEADER_BYTES,
    LENGTH,
    MAGIC,
    RETURNED,
    RING_END,
    SLOT_BYTES,
    SLOTS,
    SUFFIX,
    Stage,
    slot_format,
)

Begin = Callable[..., int]  # It takes a call's scalars, and returns the mark that `finish` takes.


class _Recorder:
    """Its file is made for the first description. After a failure it writes to plain memory."""

    def __init__(self) -> None:
        self.ring: mmap.mmap | bytearray = bytearray(RING_END)
        self.epoch = object()  # It changes when a description may no longer be where it was put.
        self._lock = threading.RLock()
        self._path = Path()
        self._descriptor: int | None = None
        self._has_started = False
        self._half = self._used = 0
        self._header: dict[str, Any] = {}

    def add(self, description: bytes) -> tuple[int, int, object]:
        """Returns the description's offset and checksum, and the epoch in which they hold."""
        entry = LENGTH.pack(len(description)) + description[: HALF_BYTES - LENGTH.size]
        with self._lock:
            if self._used + len(entry) > HALF_BYTES:
                self._half, self._used, self.epoch = 1 - self._half, 0, object()
            offset = RING_END + self._half * HALF_BYTES + self._used
            self._used += len(entry)
            try:
                if not self._has_started:
                    self._start()
                self._update_header(**_rank())
                self._write(entry, offset)
            except OSError as error:
                self._give_up(error)
            return offset, zlib.crc32(description), self.epoch

    def _start(self) -> None:
        self._has_started = True
        folder = disk_cache.make_private(records.folder())
        records.prune()
        self._path = folder / f"{os.getpid()}-{os.urandom(4).hex()}{SUFFIX}"
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # It lasts as long as the process, and so tells that it lives.
        self._write(bytes(RING_END), 0)  # On a full disk, a store to a page with no block behind it would be a SIGBUS.
        program = os.path.basename(sys.argv[0] if getattr(sys, "argv", None) else "")[:100]
        is_worker = multiprocessing.current_process().daemon
        self._update_header(pid=os.getpid(), host=socket.gethostname(), program=program, is_worker=is_worker)
        self.ring = mmap.mmap(self._descriptor, RING_END)
        # Unlike atexit, this also runs in the children of multiprocessing.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def _write(self, data: bytes, offset: int) -> None:
        while data and self._descriptor is not None:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written

    def _update_header(self, **entries: Any) -> None:
        if (header := self._header | entries) != self._header:
            self._header = header
            self._write((MAGIC + json.dumps(header).encode()).ljust(HEADER_BYTES, b"\0"), 0)

    def _give_up(self, error: OSError) -> None:
        """Removes the file, since a record that is no longer written would name the wrong fusion."""
        self.ring = bytearray(RING_END)
        self._remove()
        disk_cache.note_warning_given()  # Both folders lie under one root.
        warn(f"it cannot write in {records.folder()}: {error}. THUNDER_FUSER_CACHE_DIR names another folder")

    def _remove(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.close(descriptor)
            with suppress(OSError):
                self._path.unlink()

    def _at_exit(self) -> None:
        with self._lock, suppress(OSError):
            if self._descriptor is not None:
                fault, exception = driver.lasting_fault(), _uncaught_exception()
                calls, _ = records.calls_in(bytes(self.ring))
                if fault or exception or (calls and not calls[-1].has_returned):
                    self._update_header(fault=fault, exception=exception, has_exited=True)
                else:
                    self._remove()

    def leave_to_parent(self) -> None:
        """A forked child must neither write its parent's file nor hold the lock on it."""
        if isinstance(self.ring, mmap.mmap):
            self.ring.close()
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        self.__init__()  # type: ignore[misc]


_recorder = _Recorder()
_STARTS = [HEADER_BYTES + number % SLOTS * SLOT_BYTES for number in range(1, SLOTS + 1)]
# Each call's number, slot and mark. These iterators run no Python code, so no other thread comes between them.
_turns = zip(itertools.count(1), itertools.cycle(_STARTS), itertools.cycle([start + RETURNED for start in _STARTS]))
os.register_at_fork(after_in_child=_recorder.leave_to_parent)


def call_site(description: bytes, stage: Stage, letters: str = "") -> Begin:
    """A function that records the start of a call with this description. `letters` are the types of its scalars."""
    recorder, pack, now, stage_number = _recorder, slot_format(letters).pack_into, time.time, int(stage)
    place: tuple[int, int, object] = 0, 0, None

    def begin(*scalars: Any) -> int:
        nonlocal place
        offset, checksum, epoch = place
        if epoch is not recorder.epoch:
            offset, checksum, _ = place = recorder.add(description)
        number, slot, mark = next(_turns)
        if scalars:
            pack(recorder.ring, slot, number, now(), offset, checksum, *scalars, number, stage_number)
        else:  # A call with a star takes twice as long.
            pack(recorder.ring, slot, number, now(), offset, checksum, number, stage_number)
        return mark

    return begin


def finish(mark: int) -> None:
    _recorder.ring[mark] = 1


def warn(cause: object) -> None:
    streams.warn_once("the flight record of this process is incomplete or missing", cause)


def _rank() -> dict[str, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank()}
    return {"rank": int(rank)} if (rank := os.environ.get("RANK", "")).isdecimal() else {}


def _uncaught_exception() -> str | None:
    """Only its type, since a message may quote data. At a prompt, the last exception is not why the process ends."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return None if error is None or isinstance(error, SystemExit) else type(error).__name__[:100]
