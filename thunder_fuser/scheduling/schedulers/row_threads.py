"""How many threads hold one row."""

from __future__ import annotations

import math

from ...indexing.integers import ceil_div, next_power_of_two
from ..target import WARP, Target


def row_threads_for(vectors: int, wanted: float, most_vectors: int, target: Target, most_threads: int) -> int | None:
    """The threads that waste the fewest lanes while each takes about `wanted` vectors."""

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        too_few, needs_barrier = threads < min(target.tuning.rows.min_threads, vectors), threads > WARP
        awkward = 0.3 * too_few + 0.02 * needs_barrier + 0.01 * (threads != next_power_of_two(threads))
        return threads * each / vectors + 0.1 * abs(math.log2(each / wanted)) + awkward

    counts = [1, 2, 4, 8, 16, *range(WARP, min(most_threads, target.max_threads) + 1, WARP)]
    return min((n for n in counts if ceil_div(vectors, n) <= most_vectors), key=badness, default=None)


def rows_per_block(row_threads: int, block_threads: int, target: Target) -> int:
    return max(min(block_threads, target.max_threads) // row_threads, 1)
