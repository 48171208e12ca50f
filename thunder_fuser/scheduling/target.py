"""What the schedulers know about a card. They never ask a live device."""

from __future__ import annotations

from dataclasses import dataclass

from .tuning import Tuning, tuning_for

WARP = 32
CACHE_LINE_BYTES = 128
SECTOR_BYTES = 32  # The least that moves between L2 and an SM.
WARP_SCHEDULERS = 4  # An SM has this many, and each has its own share of the SM's registers.
RESERVED_SHARED_BYTES = 1024  # The card takes this much shared memory for each block.
PORTABLE_CLUSTER = 8  # The most blocks that CUDA allows in a cluster without an opt-in.


@dataclass(frozen=True)
class Target:
    """Repro scripts spell out these fields, so none may be renamed or removed."""

    name: str
    arch: int  # Compute capability without its dot: 90 for sm_90.
    sms: int
    shared_per_block: int  # The bytes of shared memory that a block gets after opting in.
    shared_per_sm: int
    l2_bytes: int
    threads_per_sm: int = 2048
    registers_per_sm: int = 65536
    max_threads: int = 1024  # The most threads in one block.
    cluster_limit: int = PORTABLE_CLUSTER  # A power of two. A small card, or a small slice of one, has a lower limit.

    @property
    def max_cluster(self) -> int:
        """The most blocks in a cluster. Cards before sm_90 have no clusters."""
        return self.cluster_limit if self.arch >= 90 else 1

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the one before it in the stream has ended."""
        return self.arch >= 90

    @property
    def tuning(self) -> Tuning:
        """The tuned numbers of this card's architecture, or those that it borrows."""
        return tuning_for(self.arch)


H100 = Target("NVIDIA H100 80GB HBM3", 90, 132, 232448, 233472, 50 * 2**20)
A100 = Target("NVIDIA A100-SXM4-80GB", 80, 108, 166912, 167936, 40 * 2**20)
# No such card exists: on it, tensors small enough for the emulator reach the split, cluster and looped paths.
TINY = Target("tiny", 90, 4, 8192, 9216, 2**16, threads_per_sm=128, registers_per_sm=8192, max_threads=64)
