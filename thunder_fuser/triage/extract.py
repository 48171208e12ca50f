"""Finds repros in a log, despite line prefixes, colour codes and interleaved ranks. It never runs what it finds."""

from __future__ import annotations

import ast
import codecs
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from ..diagnostics.script_text import BEGIN, END, SECOND_LINE, checksum

_CHUNK = 2**20
_LONGEST_LINE = 2**20
_LONGEST_PREFIX = 500
_MOST_OPEN = 1024  # This many repros may be open at once. An interleaved log has one for each rank.
_MOST_HELD = 2**24  # The open repros may hold this many characters together.
_LINE_OVERHEAD = 64  # A line counts as this many more, since even an empty one takes memory.
_TAIL = 2**23  # `last` looks first at this many bytes at the end of a file.
_CHUNK_TAIL = 2**17  # `_skim` looks first at this many characters at the end of a chunk.

_NEWLINE = re.compile(r"\r*\n|\r")
_COLOUR = r"(?:\x1b|\^\[)(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([AB0])"
_INVISIBLE = re.compile(_COLOUR + "|[\ufeff\u200b]|\udcff\udcfe|\udcfe\udcff")  # The last two are UTF-16's BOM.
_HARD_SPACE = re.compile("[\xa0\udca0\u202f]")
# Hosts and jobs, such as ip-10-0-0-1, job.1.0 and 10.0.0.1:22, whose numbers tell writers apart.
_ADDRESS = r"\b(?:[A-Za-z_]\w*(?:[.-]\d+)*|\d{1,3}(?:[.-]\d{1,3}){3}(?![.-]?\d))(?::\d+(?![:.,]?\d))?"
_TIME = r"\d+[-/:.,T]\d\d(?:[-/:.,T]\d+)+|\d+:\d\d\b|(?<![\d.])\d+\.\d+(?!\.?\d)"
_ADDRESS_OR_TIME = re.compile(f"{_ADDRESS}|(?P<time>{_TIME})")
_CHECKSUM = re.compile(r"checksum (\w{8})")
_SCRIPT_LINE = re.compile(
    r"# (>>> thunder_fuser |thunder_fuser |Options: |Source:|Minified |  \S)|import torch$|from \S+ import "
    r"|(g|in\d+|t\d+|graph|repro) = (g\.|GraphBuilder|Repro)|g\.update\(|\)$|def test_repro|if __name__"
    r"| {4}(graph,|args=\[|\],|\w+=.*,|repro\.\w+\(\))$| {8}.*,$|$"
)


@dataclass(frozen=True)
class Found:
    """A repro that began in the log. Its text is None if too little of it is there to run."""

    title: str
    text: str | None
    note: str | None = None  # What is wrong with it, as the rest of a sentence.


class _Prefix:
    """Matches the prefix that a logger puts before one rank's lines. Its rank is fixed, but times and counters vary."""

    def __init__(self, text: str, other: str = "") -> None:
        """`other` is another prefix from the same rank. Numbers that differ between the two are taken for counters."""
        self.text = text
        stem = text.rstrip()
        times = [match.span() for match in _ADDRESS_OR_TIME.finditer(stem) if match["time"]]
        pieces, others = re.findall(r"\d+|\s+|[^\d\s]+", stem), re.findall(r"\d+", other)
        comparable = _shape(other) == _shape(text)
        pattern, position, number = "", 0, 0
        for piece in pieces:
            if piece.isdecimal():
                counts = comparable and others[number] != piece
                varies = counts or any(start <= position < stop for start, stop in times)
                pattern += r"\s*\d+" if varies else piece
                number += 1
            else:
                pattern += r"\s*" if piece.isspace() else re.escape(piece)
            position += len(piece)
        # Editors trim the space after the prefix of a blank line.
        self.match = re.compile(pattern + "(?:" + re.escape(text[len(stem) :]) + r"|\s*$)").match


def _shape(prefix: str) -> str:
    return re.sub(r"\d+", "0", prefix).replace(" ", "")


@dataclass
class _Open:
    """A repro whose first line has been read, and whose last has not."""

    prefix: _Prefix
    lines: list[str] = field(default_factory=list)
    size: int = 0

    @property
    def title(self) -> str:
        return self.lines[0].removeprefix(BEGIN).strip(": ")[:100]

    def cut_off(self) -> Found:
        return Found(self.title, None, "is cut off")

    def close(self, last: str) -> Found:
        stated = _CHECKSUM.search(last)
        ours = [line for line in self.lines if _SCRIPT_LINE.match(line)]
        for lines in (self.lines, ours):
            if stated and checksum(lines) == stated[1]:
                return Found(self.title, "\n".join([*lines, last[: stated.end()], ""]))
        text = "\n".join([*self.lines, last, ""]).encode(errors="replace").decode()
        if "Repro(" in text and _parses(text):
            return Found(self.title, text, "differs from what was printed: it was edited, or lines were lost or added")
        return Found(self.title, None, "is damaged: lines were wrapped, lost or mixed with other output")


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


class _Scanner:
    """Sorts lines into the repros that are open, by the prefix that their writer gave them."""

    def __init__(self) -> None:
        self.open: list[_Open] = []
        self.held = 0

    def read(self, block: str) -> Iterator[Found]:
        if self.open or BEGIN in block:
            for line in _NEWLINE.split(block)[:-1]:
                if self.open or BEGIN in line:
                    yield from self._feed(line)

    def unfinished(self) -> list[Found]:
        return [repro.cut_off() for repro in self.open]

    def _feed(self, line: str) -> Iterator[Found]:
        line = line.rstrip()
        if (start := line.rfind(BEGIN)) >= 0:
            yield from self._begin(line[:start][-_LONGEST_PREFIX:], line[start:])
        elif self.open:
            owner, body = self._owner(line)
            if (start := line.find(SECOND_LINE, 0, _LONGEST_PREFIX)) >= 0 and not body.startswith(SECOND_LINE):
                owner, body = self._learn_prefix(line[:start]), line[start:]
            if owner is not None and body.startswith(END):
                yield self._remove(owner).close(body)
            elif owner is not None:
                owner.lines.append(body)
                owner.size += len(body) + _LINE_OVERHEAD
                self.held += len(body) + _LINE_OVERHEAD
        while self.held > _MOST_HELD or len(self.open) > _MOST_OPEN:
            yield self._remove(self.open[0]).cut_off()

    def _begin(self, prefix: str, line: str) -> Iterator[Found]:
        owner, body = self._owner(prefix + line)
        if owner is not None and body == line:
            yield self._remove(owner).cut_off()
        self.open.append(_Open(_Prefix(prefix), [line], len(line)))
        self.held += len(line)

    def _owner(self, line: str) -> tuple[_Open | None, str]:
        """The open repro with the longest prefix that fits, and the rest of the line."""
        owner, length = None, -1
        for candidate in self.open:
            if (match := candidate.prefix.match(line)) and match.end() >= length:
                owner, length = candidate, match.end()
        return owner, line[length:] if owner else ""

    def _learn_prefix(self, prefix: str) -> _Open | None:
        """Corrects a repro's prefix from its second line.

        That line shows which numbers vary, or that what preceded the first line was unrelated output.
        """
        for candidate in reversed(self.open):
            if len(candidate.lines) == 1:
                candidate.prefix = _Prefix(prefix, candidate.prefix.text)
                return candidate
        return None

    def _remove(self, repro: _Open) -> _Open:
        self.open = [other for other in self.open if other is not repro]
        self.held -= repro.size
        return repro


def scan(log: BinaryIO) -> Iterator[Found]:
    """Every repro in the log, in the order in which they end. Those that never end come last."""
    scanner = _Scanner()
    for block in _blocks(log):
        yield from scanner.read(block)
    yield from scanner.unfinished()


def _skim(log: BinaryIO) -> Iterator[Found]:
    """Like `scan`, but it passes over most of a chunk if a whole repro stands at its end."""
    scanner = _Scanner()
    for block in _blocks(log):
        fresh = _Scanner()
        at_the_end = list(fresh.read(block[-_CHUNK_TAIL:])) if len(block) > 2 * _CHUNK_TAIL else []
        if any(found.text and not found.note for found in at_the_end):
            scanner = fresh
            yield from at_the_end
        else:
            yield from scanner.read(block)
    yield from scanner.unfinished()


def _blocks(log: BinaryIO) -> Iterator[str]:
    """Yields the log in chunks of whole lines, without colour codes.

    A repro is ASCII, so dropping zero bytes reads it from UTF-16 and UTF-32 too, even where a log mixes encodings.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    rest = ""
    while chunk := log.read(_CHUNK):
        text = rest + decoder.decode(chunk.replace(b"\0", b""))
        cut = max(text.rfind("\n"), text.rstrip("\r").rfind("\r")) + 1
        yield _visible(text[:cut])
        rest = text[cut:][-_LONGEST_LINE:]
    yield _visible(rest + "\n")


def _visible(text: str) -> str:
    if text.isascii():
        return _INVISIBLE.sub("", text) if "\x1b" in text or "^[" in text else text
    return _HARD_SPACE.sub(" ", _INVISIBLE.sub("", text))


def last(log: BinaryIO, *, seek: bool = False) -> tuple[Found | None, Found | None]:
    """The last repro that can run, and the last one after it that cannot. With `seek` it looks at the end first."""
    if seek and log.seek(0, 2) > _TAIL:
        log.seek(-_TAIL, 2)
        if (result := last(log))[0] is not None:
            return result
    if seek:
        log.seek(0)
    whole = broken = None
    for found in _skim(log):
        whole, broken = (whole, found) if found.text is None else (found, None)
    return whole, broken
