"""Prints the rows of a profile as one table."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from .rows import Row

_HEADINGS = {
    "kernel": "Our kernels",
    "library": "Library calls",
    "unfused": "Left unfused",
    "idle": "Idle",
    "compilation": "Compilations",
}
_NAME_WIDTH = 44
_BAR_WIDTH = 16
_MOST_DETAILS = 3


def format_table(rows: Sequence[Row], title: str, *, on_terminal: bool, block: str = "#") -> str:
    """On a terminal it has bars, and source lines are cut to the width."""
    width = max((len(row.name) for row in rows if row.kind != "unfused"), default=0)
    width = 2 + min(max(width, *map(len, _HEADINGS.values())), _NAME_WIDTH)
    columns = shutil.get_terminal_size().columns if on_terminal else None
    lines = [title, f"{'':<{width}}{'calls':>7}{'ms':>11}{'share':>8}{'of copy':>9}"]

    def add(name: str, calls: int, seconds: float, share: float, copy_share: float | None = None) -> None:
        if len(name) > width:
            lines.append(name)
            name = ""
        of_copy = "" if copy_share is None else f"{copy_share:.0%}"
        bar = block * round(min(share, 1) * _BAR_WIDTH) if on_terminal else ""
        lines.append(f"{name:<{width}}{calls or '':>7}{seconds * 1e3:>11,.3f}{share:>8.1%}{of_copy:>9}  {bar}".rstrip())

    for kind, heading in _HEADINGS.items():
        if not (section := [row for row in rows if row.kind == kind]):
            continue
        if kind == "idle":
            add(section[0].name, 0, section[0].seconds, section[0].share)
        elif kind == "unfused":
            lines += [heading, *(f"  {_printable(row.name)}" for row in section)]
        else:
            add(heading, *(sum(getattr(row, column) for row in section) for column in ("calls", "seconds", "share")))
            for row in section:
                add(f"  {_printable(row.name)}", row.calls, row.seconds, row.share, row.copy_share)
                lines += [f"      {_printable(detail)}"[:columns] for detail in row.details[:_MOST_DETAILS]]
                if len(row.details) > _MOST_DETAILS:
                    lines.append(f"      and {len(row.details) - _MOST_DETAILS} more")
    return "\n".join(lines)


def _printable(text: str) -> str:
    """The user's source may hold a terminal's escape codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
