"""Opens a log from a file or a pipe, plain or gzipped, and reads as much of it as is intact."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

from . import UsageError

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_PIECE = 2**13  # Reads are small, since compressed data may inflate a thousandfold.


class Stream:
    """A file that cannot seek, read from pieces of bytes. At corrupt data it ends early, and sets `damage`."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self.damage: str | None = None

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        """Returns about `size` bytes, since it does not split a piece."""
        data = bytearray()
        try:
            while len(data) < size and (piece := next(self._pieces, None)) is not None:
                data += piece
        except (zlib.error, EOFError) as error:
            self.damage = str(error).rpartition(": ")[2]
        return bytes(data)


@contextmanager
def opened(path: str) -> Iterator[Any]:
    """The log's bytes, as a file or a Stream. The path - is standard input."""
    if path == "-" and sys.stdin is None:
        raise UsageError("standard input is closed; give the log's path in place of -")
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        head = file.read(2)
        pieces = chain([head], iter(partial(file.read, _PIECE), b""))
        if head == _GZIP_MAGIC:
            yield Stream(_inflated(pieces))
        elif path != "-" and file.seekable():
            file.seek(0)
            yield file
        else:
            yield Stream(pieces)


def _inflated(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decompresses gzip data. Unlike the `gzip` module, it yields every byte that comes before any damage."""
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    for data in pieces:
        # Another member may follow the end of one, and zeros may pad it.
        while data := data.lstrip(b"\0") if inflater.eof else data:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP_WINDOW)
            before = inflater.copy()
            try:
                yield inflater.decompress(data)
            except zlib.error:
                yield from (before.decompress(bytes([byte])) for byte in data)
                raise
            data = inflater.unused_data
    if not inflater.eof:
        raise EOFError("it is cut off")
