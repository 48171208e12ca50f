"""The markers and the checksum that let a repro script be found in a log. Nothing here runs a script."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable

BEGIN = "# >>> thunder_fuser repro"
END = "# <<< thunder_fuser repro"
SECOND_LINE = "# thunder_fuser "  # How the line of versions begins.

_UNSAFE = re.compile(r"[^ -~]|`|(?<=>>)>|(?<=<<)<")


def inert(text: str) -> str:
    """Escapes `text` to printable ASCII with no marker or Markdown fence. A string literal keeps its meaning."""
    return _UNSAFE.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def enclose(title: str, body: Iterable[str]) -> str:
    """Puts the lines of `body` between the two markers."""
    # Python takes "coding: x" in the first line for the script's encoding.
    lines = [f"{BEGIN}: {re.sub('[:=]', ' ', inert(title))}", *body]
    return "\n".join([*lines, f"{END}, checksum {checksum(lines)}", ""])


def checksum(lines: Iterable[str]) -> str:
    """Tells a reader of logs whether lines were lost or mixed in. Blank lines and trailing spaces do not count."""
    return f"{zlib.crc32(chr(10).join(filter(None, map(str.rstrip, lines))).encode(errors='replace')):08x}"


def is_unedited(text: str) -> bool:
    """Whether `text` is one repro as `enclose` made it, with nothing before or after."""
    *lines, last = text.rstrip().split("\n")
    return text.startswith(BEGIN) and last == f"{END}, checksum {checksum(lines)}"
