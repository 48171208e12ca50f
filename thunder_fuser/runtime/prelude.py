"""The headers that generated source includes."""

from __future__ import annotations

import functools
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "codegen" / "prelude"


@functools.cache
def headers() -> dict[str, str]:
    """The text of each header, by file name."""
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.cuh"))}
