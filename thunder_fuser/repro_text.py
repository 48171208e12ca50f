"""A repro as text: its markers, its checksum and its identity. Nothing here runs it."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

BEGIN = "# >>> thunder_fuser repro"
END = "# <<< thunder_fuser repro"
SECOND_LINE = "# thunder_fuser "  # How the line of versions begins.

_UNSAFE = re.compile(r"[^ -~]|`|(?<=>>)>|(?<=<<)<")
_DIRECTION = re.compile(r"\b(forward|backward)\b")
_RANK = re.compile(r", rank (\d+) of ")
# What may change from call to call of one fusion: numbers, the values of integers, and where real inputs lie.
_PER_CALL = re.compile(r", values?=.*|^ {8}(?!Input|CpuScalar| ).*|^ {4}saved_inputs=.*|^from pathlib .*|^#.*")


def inert(text: str) -> str:
    """`text` as printable ASCII that holds no marker and no Markdown fence. In a string literal it means the same."""
    return _UNSAFE.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def enclose(title: str, body: Iterable[str]) -> str:
    """The lines of `body` between the markers."""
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


def fingerprint(text: str) -> str:
    """The same for two repros with one graph, layouts, card and options."""
    lines = (_PER_CALL.sub("", line).rstrip(" ),") for line in text.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode(errors="replace")).hexdigest()[:12]


def file_name(text: str, *, by_rank: bool = False) -> str:
    """A name that pytest collects, one for each distinct fusion."""
    title = text.partition("\n")[0]
    rank = _RANK.search(title) if by_rank else None
    parts = ["test", *_DIRECTION.findall(title)[-1:], fingerprint(text), *([f"rank{rank[1]}"] if rank else [])]
    return "_".join(parts) + ".py"


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole, so that a crash leaves either the old one or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
