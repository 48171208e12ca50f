"""What a Python slice selects. Unlike `range`, this takes symbolic sizes."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from .integers import ceil_div
from .sizes import always_at_least, is_static


@dataclass(frozen=True)
class Selection:
    """The positions `range(start, stop, step)`, all of which lie within the axis. The step is positive."""

    start: int
    stop: int
    step: int = 1

    @property
    def count(self) -> int:
        return ceil_div(self.stop - self.start, self.step)

    @staticmethod
    def of(size: int, start: int | None, stop: int | None, step: int | None) -> Selection:
        first, end = _position(size, start, 0), _position(size, stop, size)
        return Selection(first, end, step or 1) if always_at_least(end, first) or first < end else Selection(0, 0)


def _position(size: int, index: int | None, default: int) -> int:
    if index is None:
        return default
    if is_static(index) and index >= sys.maxsize:  # This is how ATen writes an open end.
        return size
    return max(index + size, 0) if index < 0 else min(index, size)
