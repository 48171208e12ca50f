"""The files that our commands are given, and checks that keep us from overwriting any that is the user's."""

from __future__ import annotations

import os
import re
import shlex
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from ..diagnostics.script_text import BEGIN, is_unedited
from . import UsageError


def quoted(path: Path) -> str:
    """Quotes `path` for a shell command, in a way that cannot be mistaken for an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


@contextmanager
def repro_file(name: str | None) -> Iterator[Path]:
    """The file of that name. With no name, or with -, a temporary one that holds standard input."""
    if name is not None and name != "-":
        yield Path(name)
        return
    if sys.stdin is None or (name is None and sys.stdin.isatty()):
        raise UsageError("name a file with a repro, or pipe one in")
    if not (text := sys.stdin.buffer.read()):
        raise UsageError("standard input is empty; name a file with a repro, or pipe one in")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "standard_input.py")
        path.write_bytes(text)
        yield path


def unused(stem: str, suffix: str = "") -> str:
    """A name that nothing in the current folder has."""
    names = (f"{stem}{number if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def destination(path: Path) -> Path:
    """The file that writing to `path` would replace. For new/../x that is x, even before `new` has been created."""
    return Path(os.path.realpath(path.parent), path.name)


def why_keep(script: Path) -> str | None:
    """Why `script` must not be replaced, or None if it is absent or an unedited repro."""
    return _why_keep(script, _is_unedited, "is not an unedited repro")


def why_keep_data(script: Path) -> str | None:
    """The same for the .npz beside `script`, which may be replaced only if it holds that repro's saved inputs."""

    def belongs(data: Path) -> bool:
        owner = destination(script)
        if not owner.is_file() or b"\n    saved_inputs=" not in owner.read_bytes():
            return False
        try:
            with ZipFile(data) as archive:
                return all(re.fullmatch(r"in\d+\.npy", name) for name in archive.namelist())
        except BadZipFile:
            return False

    return _why_keep(script.with_suffix(".npz"), belongs, f"is not the saved inputs of {script}")


def _why_keep(path: Path, is_ours: Callable[[Path], bool], otherwise: str) -> str | None:
    if not os.path.lexists(place := destination(path)):
        return None
    mode = place.lstat().st_mode
    if not stat.S_ISREG(mode):
        kinds = {stat.S_IFDIR: "a folder", stat.S_IFLNK: "a symbolic link"}
        return f"{path} is {kinds.get(stat.S_IFMT(mode), 'not a regular file')}"
    if not (mode & 0o222 and os.access(place, os.W_OK)):  # For root, `os.access` is always true.
        return f"{path} is read-only"
    return None if os.access(place, os.R_OK) and is_ours(place) else f"{path} {otherwise}"


def _is_unedited(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(BEGIN)) == BEGIN and is_unedited(BEGIN + file.read())
