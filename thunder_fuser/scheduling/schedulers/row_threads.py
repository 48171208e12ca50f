"""How many threads share one row, and how many rows share one block."""

from __future__ import annotations

import math

from ...indexing.integers import ceil_div, next_power_of_two
from ..target import WARP, Target


def row_threads_for(vectors: int, wanted: float, most_vectors: int, target: Target, most_threads: int) -> int | None:
    """The thread count that leaves the fewest threads idle while each takes about `wanted` of the row's vectors.

    None if even `most_threads` threads would each need more than `most_vectors`.
    """
    tuning = target.tuning.rows

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        penalty = 0.0
        if threads < min(tuning.min_threads, vectors):
            penalty += tuning.too_few_threads_penalty
        if threads > WARP:
            penalty += tuning.barrier_penalty
        if threads != next_power_of_two(threads):
            penalty += tuning.uneven_block_penalty
        slots_per_vector = threads * each / vectors
        return slots_per_vector + tuning.share_penalty * abs(math.log2(each / wanted)) + penalty

    # Shuffles need a row to take whole warps, or an even part of one.
    counts = [1, 2, 4, 8, 16, *range(WARP, min(most_threads, target.max_threads) + 1, WARP)]
    fitting = [threads for threads in counts if ceil_div(vectors, threads) <= most_vectors]
    return min(fitting, key=badness, default=None)


def rows_per_block(row_threads: int, block_threads: int, target: Target) -> int:
    """The rows that fill a block of up to `block_threads` threads, and at least one."""
    return max(min(block_threads, target.max_threads) // row_threads, 1)
