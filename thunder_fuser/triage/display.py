"""Output for people: rich on a terminal, plain and unwrapped when piped. No text is ever read as markup."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text


def encode_output(encoding: str | None = None, errors: str = "backslashreplace") -> None:
    """Sets the encoding of standard output. By default it keeps its own, and escapes what it cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors=errors)


def encode_paths() -> None:
    """For a command that prints paths, which have to come out with the bytes that the file system has."""
    encode_output(sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())


def say(text: str = "", style: str = "") -> None:
    if sys.stdout.isatty():
        Console(soft_wrap=True).print(Text(text, style))
    else:
        print(text, flush=True)


def heading(text: str) -> None:
    say()
    say(text, "bold cyan")


def code(source: str, language: str) -> None:
    if sys.stdout.isatty():
        # Lines are not wrapped, so that a script can be copied from the screen.
        text = Syntax(source, language, theme="ansi_dark", background_color="default").highlight(source.rstrip())
        Console(soft_wrap=True).print(text, end="")
    else:
        print(source.rstrip(), flush=True)


def table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> None:
    if sys.stdout.isatty():
        grid = Table(*header, show_header=bool(header), box=None, padding=(0, 0, 0, 2))
        for name, *cells in rows:
            grid.add_row(Text(name, "bold"), *map(Text, cells))
        Console().print(grid)
        return
    rows = [header, *rows] if header else rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("".join(f"  {cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def progress() -> Iterator[Callable[[str, bool], None]]:
    """Yields `show(message, stays)`. A message that does not stay appears only on a terminal, beside a spinner."""
    if not sys.stdout.isatty():
        yield lambda message, stays: say(message) if stays else None
        return
    console = Console(soft_wrap=True)
    with console.status("starting") as status:
        yield lambda message, stays: console.print(Text(message)) if stays else status.update(Text(message))
