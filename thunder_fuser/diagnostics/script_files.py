"""Names the file of a repro script, so that each distinct fusion has one."""

from __future__ import annotations

import hashlib
import re

_DIRECTION = re.compile(r"\b(forward|backward)\b")
_RANK = re.compile(r", rank (\d+) of ")
# The parts of a script that may differ between calls of one fusion: scalars, integer values, saved inputs, comments.
_PER_CALL = re.compile(r", values?=.*|^ {8}(?!Input|CpuScalar| ).*|^ {4}saved_inputs=.*|^from pathlib .*|^#.*")


def fingerprint(text: str) -> str:
    """A hash that is equal for repros with the same graph, layouts, card and options."""
    lines = (_PER_CALL.sub("", line).rstrip(" ),") for line in text.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode(errors="replace")).hexdigest()[:12]


def file_name(text: str, *, by_rank: bool = False) -> str:
    """A name that pytest collects, one for each distinct fusion."""
    title = text.partition("\n")[0]
    rank = _RANK.search(title) if by_rank else None
    parts = ["test", *_DIRECTION.findall(title)[-1:], fingerprint(text), *([f"rank{rank[1]}"] if rank else [])]
    return "_".join(parts) + ".py"
