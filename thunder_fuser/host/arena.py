"""Lays small temporaries out in one allocation, where each reuses the bytes of those that are dead."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..indexing.integers import ceil_div

# A larger temporary gets its own allocation, which a library's result can take over once it is freed.
MAX_BYTES = 2**20
_ALIGNMENT = 512  # As torch's allocator has it.


class Lifetime(NamedTuple):
    key: Hashable
    nbytes: int
    first: int  # The numbers of the first and the last launch that use it.
    last: int


def lay_out(lifetimes: Iterable[Lifetime]) -> tuple[dict[Hashable, int], int]:
    """The offset of each temporary, which is the lowest that is free, and the bytes of the whole."""
    offsets: dict[Hashable, int] = {}
    alive: list[tuple[int, int, int]] = []  # The start, the end and the last use of each.
    total = 0
    for key, nbytes, first, last in sorted(lifetimes, key=lambda lifetime: lifetime.first):
        alive = sorted(block for block in alive if block[2] >= first)
        size, offset = ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT, 0
        for start, end, _ in alive:
            if start - offset >= size:
                break
            offset = end
        alive.append((offset, offset + size, last))
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total
