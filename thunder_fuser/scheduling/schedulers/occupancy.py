"""How many blocks an SM holds at once, by their registers and their shared memory."""

from __future__ import annotations

from ...indexing.integers import ceil_div
from ..target import RESERVED_SHARED_BYTES, WARP, WARP_SCHEDULERS, Target

MAX_BLOCKS_PER_SM = 16  # The lowest limit of any card from sm_80 on. ptxas ignores a bound above the card's.
_REGISTER_GRANULE = 8  # A thread gets registers in multiples of this.


def blocks_that_fit(threads: int, registers: int, target: Target) -> int:
    """The blocks that one SM holds at once, if each thread has so many registers."""
    per_warp = WARP * ceil_div(registers, _REGISTER_GRANULE) * _REGISTER_GRANULE
    # Each warp scheduler has its own share of the registers.
    warps = target.registers_per_sm // WARP_SCHEDULERS // per_warp * WARP_SCHEDULERS
    return min(warps * WARP, target.threads_per_sm) // threads


def shared_bytes_per_block(resident: int, target: Target) -> int:
    """The shared memory that a block may take if an SM is to hold `resident` of them."""
    return min(target.shared_per_sm // resident - RESERVED_SHARED_BYTES, target.shared_per_block)
