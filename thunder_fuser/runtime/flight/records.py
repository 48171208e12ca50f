"""Finds, reads and prunes the flight records of this user's processes. Nothing in a record is trusted."""

from __future__ import annotations

import fcntl
import json
import os
import stat
import struct
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .. import disk_cache
from .layout import (
    HALF_BYTES,
    HEADER_BYTES,
    LENGTH,
    MAGIC,
    NUMBERS,
    RETURNED,
    RING_END,
    SLOT_BYTES,
    SLOTS,
    SUFFIX,
    Stage,
    slot_format,
)

MAX_AGE_SECONDS = 7 * 24 * 3600
MAX_BYTES = 256 * 2**20  # Of all the records of dead processes.
_SLOT = slot_format("q" * NUMBERS)


class DamagedRecord(ValueError):
    """A record, or a part of one, cannot be read."""


@dataclass(frozen=True)
class RecordedCall:
    number: int
    time: float
    description: tuple[int, int]  # Its offset and its checksum.
    words: tuple[int, ...]  # The bits of its scalars.
    stage: Stage
    has_returned: bool

    def scalar(self, position: int, letter: str) -> int | float:
        return struct.unpack(letter, struct.pack("q", self.words[position]))[0]


@dataclass(frozen=True)
class Record:
    path: Path
    is_live: bool
    pid: int
    host: str
    program: str
    rank: int | None
    fault: str | None  # The error that the GPU reported when the process exited.
    exception: str | None  # The type of the exception that ended it.
    calls: list[RecordedCall]  # The oldest comes first.
    is_torn: bool  # Some slot was only partly written.
    has_exited: bool = False  # No signal ended it.
    is_worker: bool = False  # Its parent kills it when the work is done, as a pool does.

    @property
    def may_have_ended_well(self) -> bool:
        return not (self.fault or self.exception) and (
            self.has_exited or (self.is_worker and self.calls[-1].has_returned)
        )

    def description(self, call: RecordedCall) -> bytes:
        offset, checksum = call.description
        with self.path.open("rb") as file:
            file.seek(offset)
            (length,) = LENGTH.unpack(file.read(LENGTH.size).ljust(LENGTH.size, b"\0"))
            description = file.read(min(length, HALF_BYTES))
        if not description or zlib.crc32(description) != checksum:
            raise DamagedRecord("a call's description is damaged or overwritten")
        return description


def folder() -> Path:
    return disk_cache.folder().with_name(f"flight-{os.geteuid()}")


def paths() -> list[Path]:
    """Those of the records that no other user can have written."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        if disk_cache.is_private(folder().lstat(), stat.S_IFDIR):
            for path in folder().glob(f"*{SUFFIX}"):
                with suppress(FileNotFoundError):  # Its process has just exited.
                    if disk_cache.is_private(path.lstat(), stat.S_IFREG):
                        found.append(path)
    return found


def read(path: Path) -> Record:
    with path.open("rb") as file:
        is_live, data = _is_locked(file), file.read(RING_END)
    try:
        if not data.startswith(MAGIC):
            raise ValueError
        header = json.loads(data[len(MAGIC) : HEADER_BYTES].rstrip(b"\0"))
        process = int(header["pid"]), str(header["host"]), str(header["program"])
        rank = int(header["rank"]) if "rank" in header else None
        fault, exception = (header.get(key) and str(header[key]) for key in ("fault", "exception"))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        if is_live:  # It is being made.
            return Record(path, True, 0, "", "", None, None, None, [], False)
        raise DamagedRecord(f"{path} is damaged, or from another release") from None
    ending = (bool(header.get(key)) for key in ("has_exited", "is_worker"))
    return Record(path, is_live, *process, rank, fault, exception, *calls_in(data), *ending)


def calls_in(data: bytes) -> tuple[list[RecordedCall], bool]:
    """The calls in the ring of a file that starts with `data`, and whether any slot is torn."""
    calls, is_torn = [], len(data) < RING_END
    for index, start in enumerate(range(HEADER_BYTES, min(len(data), RING_END) - SLOT_BYTES + 1, SLOT_BYTES)):
        number, when, offset, checksum, *words, again, stage = _SLOT.unpack_from(data, start)
        if number == again and number % SLOTS == index and stage in tuple(Stage) and 0 < when < 2**35:
            has_returned = bool(data[start + RETURNED])
            calls.append(RecordedCall(number, when, (offset, checksum), tuple(words), Stage(stage), has_returned))
        elif number or again:
            is_torn = True
    return sorted(calls, key=lambda call: call.number), is_torn


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def prune() -> None:
    """Removes the records of dead processes that are too old, and then the oldest while all take too much room."""
    entries = []
    for path in paths():
        with suppress(OSError):
            entries.append((path.stat(), path))
    room, oldest = MAX_BYTES, time.time() - MAX_AGE_SECONDS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0 or status.st_mtime < oldest:
            with suppress(OSError), path.open("rb") as file:
                if _is_locked(file):
                    continue
                # A store to mapped memory need not change the time of the file.
                calls, _ = calls_in(file.read(RING_END))
                if room < 0 or not calls or calls[-1].time < oldest:
                    path.unlink()
