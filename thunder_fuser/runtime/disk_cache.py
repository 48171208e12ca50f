"""A cache on disk that a user's processes share. Entries have checksums, and a bad one is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import threading
import time
import warnings
from pathlib import Path

from ..debug_options import CACHE_DIR, Options

MAX_BYTES = 512 * 2**20
_FORMAT = b"thunder_fuser cache 1\n"
_UNFINISHED = ".unfinished"
_ABANDONED_AFTER_SECONDS = 3600
_BLOCK_BYTES = 4096  # Even a tiny file takes this much space on disk.

_lock = threading.Lock()
_warned: set[Path] = set()
_written_since_trim: dict[Path, int] = {}


def is_used(options: Options) -> bool:
    return not {"disk_cache", "kernel_reuse"} & options.disable


def folder() -> Path:
    """Each user has a folder of their own under the root, so the root itself may be shared."""
    root = os.environ.get(CACHE_DIR) or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "thunder_fuser")
    return Path(os.path.abspath(os.path.expanduser(root)), f"user-{os.geteuid()}")


def key_of(*parts: object) -> str:
    """A key for everything that an entry depends on, given as JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing, damaged, of another key or format, or writable by another user."""
    path = folder() / key
    try:
        if not is_private(path.parent.lstat(), stat.S_IFDIR) or not is_private(path.lstat(), stat.S_IFREG):
            return None
        with path.open("rb") as file:
            if not is_private(os.fstat(file.fileno()), stat.S_IFREG):
                return None
            header, payload = file.read(len(_header(key, b""))), file.read()
    except OSError:
        return None
    if header != _header(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Trimming drops the least recently used entries first.
    return payload


def write(key: str, payload: bytes) -> None:
    """Replaces the entry atomically. If the folder cannot be written, it warns once and carries on."""
    home = folder()
    try:
        make_private(home)
        _replace(home / key, _header(key, payload) + payload)
        _trim_now_and_then(home, len(payload))
    except OSError as error:
        with _lock:
            is_first = home not in _warned
            _warned.add(home)
        if is_first:
            warnings.warn(
                f"thunder_fuser cannot write its kernel cache in {home}: {error}. Each process will compile its "
                "kernels again. Set THUNDER_FUSER_CACHE_DIR to another folder, or THUNDER_FUSER_DISABLE=disk_cache.",
                stacklevel=2,
            )


def make_private(home: Path) -> Path:
    """Makes this user's folder under the root if it is missing, and raises OSError if others could write to it."""
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    home.mkdir(mode=0o700, exist_ok=True)
    if not is_private(home.lstat(), stat.S_IFDIR):
        raise PermissionError("it is a link, belongs to another user, or others may write to it")
    return home


def note_warning_given() -> None:
    """The caller has warned that the root cannot be written, so a failed write need not warn again."""
    with _lock:
        _warned.add(folder())


def _header(key: str, payload: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + payload).digest()


def is_private(status: os.stat_result, kind: int) -> bool:
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_IFMT(status.st_mode) == kind and status.st_uid == os.geteuid() and not others_write


def _replace(path: Path, content: bytes) -> None:
    descriptor, unfinished = tempfile.mkstemp(suffix=_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(unfinished, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
        raise


def _trim_now_and_then(home: Path, written: int) -> None:
    """Listing the folder is slow, so a process trims at its first write and then after each eighth of the limit."""
    margin = MAX_BYTES // 8
    with _lock:
        total = _written_since_trim.get(home, margin) + max(written, _BLOCK_BYTES)
        _written_since_trim[home] = total if total < margin else 0
    if total >= margin:
        _trim(home, MAX_BYTES - margin)


def _trim(home: Path, limit: int) -> None:
    entries = []
    for entry in os.scandir(home):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            status = entry.stat(follow_symlinks=False)
            if not entry.name.endswith(_UNFINISHED):
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), entry.path))
            elif time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                os.unlink(entry.path)
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
