"""The layout of a record's file.

    header          the magic line, and then JSON about the process
    ring            a slot for each recent call, which the process has mapped into its memory
    descriptions    one for each fusion and plan: its length, and then compressed JSON

The descriptions fill two halves in turn, so those of the last half survive while the other is written again.
"""

from __future__ import annotations

import struct
from enum import IntEnum

MAGIC = b"thunder_fuser flight record 1\n"
SUFFIX = ".record"

HEADER_BYTES = 4096
SLOTS = 2048  # CUDA queues about 1,000 launches, so a fault can show that many calls late.
SLOT_BYTES = 128
RING_END = HEADER_BYTES + SLOTS * SLOT_BYTES
HALF_BYTES = 8 * 2**20

NUMBERS = 11  # A slot has room for this many of a call's sizes and scalar arguments.
RETURNED = SLOT_BYTES - 1  # This byte of a slot is set once the call has returned.
LENGTH = struct.Struct("<I")


class Stage(IntEnum):
    COMPILING = 1
    LAUNCHING = 2
    # The description is of another call in the same range of sizes. The slot's numbers start with this one's sizes.
    LAUNCHING_RESIZED = 3


def slot_format(letters: str) -> struct.Struct:
    """The call's number, the time, its description's offset and checksum, its scalars, its number again, and its stage.

    `letters` has a `q` or a `d` for each scalar. The two numbers differ in a slot that was only partly written.
    """
    return struct.Struct(f"<QdII{letters}{8 * (NUMBERS - len(letters))}xQB7x")
