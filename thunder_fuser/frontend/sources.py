"""The user's source lines behind a region."""

from __future__ import annotations

import linecache
from collections.abc import Iterable

from .steps import Source


def source_lines(sources: Iterable[Source]) -> list[tuple[str, int, str]]:
    return [(file, line, linecache.getline(file, line).strip()) for file, line in sources]
