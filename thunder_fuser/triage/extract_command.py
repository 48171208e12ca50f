"""What `thunder-fuser extract` prints and writes. Only its result goes to standard output."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..diagnostics.script_files import file_name
from ..runtime.atomic_files import atomically
from . import UsageError, Warn, display, extract, files, logs

_NONE_FOUND = "holds no complete repro. Run with THUNDER_FUSER_DEBUG=print_repros, and keep the standard output."
_MOST_WARNINGS = 10


def show(path: str, folder: Path | None, warn: Warn) -> bool:
    """Prints the last repro of the log at `path`, or writes all into `folder`. Returns whether the log has any."""
    name = "standard input" if path == "-" else path
    with logs.opened(path) as log:
        found = _write_all(extract.scan(log), folder, warn) if folder else _print_last(log, warn)
    if damage := getattr(log, "damage", None):
        problem = f"{name} is a damaged gzip file ({damage})"
        if not found:
            raise UsageError(f"{problem}, with no complete repro before the damage")
        warn(f"{problem}; any repro after the damage is lost")
    elif not found:
        warn(f"{name} {_NONE_FOUND}")
    return found


def _print_last(log: Any, warn: Warn) -> bool:
    whole, broken = extract.last(log, seek=log.seekable())
    if broken:
        instead = f"; this is the last complete one ({whole.title!a})" if whole else ""
        warn(f"the last repro ({broken.title!a}) {broken.note}{instead}")
    if whole is None:
        return False
    if whole.note:
        warn(f"this repro {whole.note}")
    display.encode_output("utf-8", "replace")  # Python reads a script as UTF-8 in every locale.
    print(whole.text, end="")
    return True


def _write_all(repros: Iterator[extract.Found], folder: Path, warn: Warn) -> bool:
    display.encode_paths()
    written: dict[str, int] = {}
    left_alone: set[str] = set()
    flawed = 0
    for found in repros:
        if found.note and (flawed := flawed + 1) <= _MOST_WARNINGS:
            warn(f"a repro ({found.title!a}) {found.note}")
        if not found.text or (file := file_name(found.text)) in left_alone:
            continue
        if file not in written and (cause := files.why_keep(folder / file)):
            warn(f"{cause}, so it is left alone and {found.title!a} is not written")
            left_alone.add(file)
        # A later call of a fusion replaces an earlier one, since the last is the one that may have crashed.
        elif written.get(file) != hash(found.text):
            with atomically(folder / file) as script:
                script.write(found.text.encode(errors="replace"))
            if file not in written:
                print(folder / file)
            written[file] = hash(found.text)
    if flawed > _MOST_WARNINGS:
        warn(f"{flawed - _MOST_WARNINGS} more repros are cut off, damaged or edited")
    return bool(written or left_alone)
