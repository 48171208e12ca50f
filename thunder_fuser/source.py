"""Identifies the code that this process runs, by the package's source files."""

from __future__ import annotations

import hashlib
import sys
import time
from functools import cache, lru_cache
from pathlib import Path

FOLDER = Path(__file__).parent
_IMPORTED_AT_NS = time.time_ns()
_is_patched = False


def digest() -> str | None:
    """None if the files may not be what runs, or cannot be read, as in an archive."""
    return None if _is_patched else _digest_if_unchanged(len(sys.modules))


def note_patch() -> None:
    """The running code is no longer what its files say."""
    global _is_patched
    _is_patched = True


@lru_cache(maxsize=1)
def _digest_if_unchanged(module_count: int) -> str | None:
    """Modules are imported as they are needed, so after an edit or an upgrade a process may run parts of two versions.

    Only another import can bring that about, so the answer holds for as long as `module_count` does.
    """
    try:
        paths, found = _files()
        return found if paths and all(path.stat().st_ctime_ns < _IMPORTED_AT_NS for path in paths) else None
    except OSError:
        return None


@cache
def _files() -> tuple[list[Path], str]:
    # An editor's lock may be a link to nothing.
    paths = sorted(path for pattern in ("*.py", "*.cuh") for path in FOLDER.rglob(pattern) if path.is_file())
    hashed = hashlib.sha256()
    for path in paths:
        hashed.update(f"\0{path.relative_to(FOLDER)}\0".encode() + path.read_bytes())
    return paths, hashed.hexdigest()
