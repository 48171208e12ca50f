"""The normalization scheduler: kernels that pass over each row several times, or reduce both along and across rows.

    softmax(x), x of [8192, 4096] in bfloat16
    ->  128 threads on each row, and each holds 4 vectors of it in registers between the two passes

The aim is to read each row from memory once. In order of preference, a row is held in the registers of one block, in
those of a cluster, or in shared memory. A row that fits in none of them is read again in every pass.
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import typical_extent
from ...indexing.integers import ceil_div, clamp, next_power_of_two
from ..analysis import Analysis, Level, demand
from ..cost import Choice, cost
from ..loops.lanes import Lanes, best_lanes, widest_vector
from ..reducers import state_words
from ..schedules import ColumnSchedule, RowSchedule
from ..target import WARP, Target
from .reduction import across_rows, along_rows
from .resident import resident_rows
from .row_threads import row_threads_for, rows_per_block


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    choice = resident_rows(analysis, target) if analysis.reductions(Level.COLUMN) else _in_passes(analysis, target)
    if analysis.reductions(Level.CHUNK):
        choice.schedule.check(analysis, target)
    return choice


def _in_passes(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.passes > 1 or analysis.reductions(Level.CHUNK), "one pass is enough")
    if analysis.rows_are_contiguous:
        looped_form, held = along_rows, _HeldRows(analysis, target).choice()
    else:
        looped_form, held = across_rows, _held_across_rows(analysis, target)
    if held is not None:
        return held
    looped = looped_form(analysis, target, splittable=False)
    return replace(looped, reasons=("a row is too long to hold, so each pass reads it again", *looped.reasons))


class _HeldRows:
    """Chooses how contiguous rows are held between passes. Each decision is a method, and notes its reason."""

    def __init__(self, analysis: Analysis, target: Target) -> None:
        self.analysis, self.target, self.tuning = analysis, target, target.tuning.normalization
        self.lanes, self.peel = best_lanes(analysis, analysis.reduction_axes, target, edges=True)
        self.rows = typical_extent(analysis.kept_axes)
        self.has_few_rows = self.rows < self.tuning.few_rows_per_sm * target.sms
        self.vector_bytes = self.lanes.loaded_bytes()
        # The most vectors that fit in one thread's registers.
        self.most_vectors = clamp(self.tuning.max_held_bytes // self.vector_bytes, 1, self.tuning.max_held_vectors)
        self.usual_most_threads = min(target.tuning.rows.max_threads, target.max_threads)
        self.reasons: list[str] = []

    def choice(self) -> Choice | None:
        """None if a row fits neither in registers nor in shared memory."""
        blocks = self._blocks_per_row()
        chosen = self._in_registers(blocks) or self._in_shared_memory(blocks)
        if chosen is None:
            return None
        chosen = replace(chosen, lookahead=self._lookahead(blocks))
        grid = ceil_div(self.rows, chosen.rows) * blocks
        estimate = cost(self.target, self.analysis.bytes_moved + self.lanes.wasted_bytes(self.target), grid)
        return Choice(chosen, estimate, self._alternatives(chosen), tuple(self.reasons))

    def _blocks_per_row(self) -> int:
        target, tuning = self.target, self.tuning
        row_bytes = self.lanes.typical_count * self.vector_bytes
        if self.rows * target.max_cluster <= target.sms and row_bytes > tuning.cluster_block_bytes:
            block_bytes, why = tuning.idle_card_block_bytes, "so few rows would leave the card idle"
        elif self.lanes.typical_count > self.most_vectors * self.usual_most_threads:
            block_bytes = min(tuning.cluster_block_bytes, target.shared_per_block // 2)
            why = f"a row of {row_bytes:,} bytes exceeds the registers of a usual block"
        else:
            self.reasons.append(f"a row of {row_bytes:,} bytes fits in the registers of one block")
            return 1
        blocks = min(next_power_of_two(ceil_div(row_bytes, block_bytes)), target.max_cluster)
        outcome = f"so a cluster of {blocks} blocks shares each row" if blocks > 1 else "but it gets no cluster"
        self.reasons.append(f"{why}, {outcome}")
        return blocks

    def _lookahead(self, blocks: int) -> int:
        """Only a cluster with sums of neighbours gains. Other kernels have enough threads to keep memory busy."""
        row_bytes = self.lanes.typical_count * self.vector_bytes
        ahead = ceil_div(self.tuning.lookahead_bytes_per_sm * self.target.sms, row_bytes)
        if blocks == 1 or not self.analysis.reductions(Level.CHUNK) or self.rows <= ahead:
            return 0
        self.reasons.append("its many sums leave room for few clusters, so each asks L2 for a later row first")
        return ahead

    def _in_registers(self, blocks: int) -> RowSchedule | None:
        vectors = ceil_div(self.lanes.typical_count, blocks)
        wanted, why = self._wanted_vectors(blocks)
        row_threads = row_threads_for(vectors, wanted, self.most_vectors, self.target, self._most_threads(vectors))
        if row_threads is None:
            return None
        held = ceil_div(vectors, row_threads)
        self.reasons.append(f"{why}; a thread holds {held} of the row's vectors")
        if row_threads > self.usual_most_threads:
            self.reasons.append("the block is larger than usual, since in shared memory only one would fit on an SM")
        return RowSchedule(
            inner_axes=0,
            vector=self.lanes.vector,
            peel=self.peel,
            row_threads=row_threads,
            rows=self._rows_per_block(row_threads, blocks),
            blocks=blocks,
            hold="registers",
            hold_cached=self._holds_broadcast_operands(held),
        )

    def _wanted_vectors(self, blocks: int) -> tuple[int, str]:
        """The vectors that a thread would best hold, and why."""
        tuning = self.tuning
        if self.has_few_rows:
            return 1, "too few rows fill the card, so more threads on each cut the latency"
        if blocks > 1:
            return self.most_vectors, "a cluster's threads hold as much as they can"
        vectors, why = tuning.held_bytes // self.vector_bytes, f"about {tuning.held_bytes} bytes a thread are best"
        if self.lanes.typical_count <= tuning.short_row_vectors:
            vectors, why = vectors // 2, "a very short row gets twice the threads, so that loads stay whole cache lines"
        elif self.analysis.has_op("uniform"):
            vectors, why = vectors * 2, "random numbers cost many instructions, so fewer threads should have to join"
        return clamp(vectors, 1, tuning.max_wanted_vectors), why

    def _most_threads(self, vectors: int) -> int:
        """A block's share that would have an SM's shared memory to itself is better off in a larger block."""
        target = self.target
        shared_bytes = vectors * self.vector_bytes + 2 * target.tuning.rows.scratch_bytes
        two_blocks_fit = 2 * shared_bytes <= target.shared_per_sm
        fits_largest_block = vectors * self.lanes.vector <= self.tuning.largest_block_values * target.max_threads
        return target.max_threads if fits_largest_block and not two_blocks_fit else self.usual_most_threads

    def _holds_broadcast_operands(self, held_vectors: int) -> bool:
        """Whether operands such as the weight are loaded with the row. That costs registers, and saves a later wait."""
        if held_vectors > self.tuning.max_vectors_beside_broadcasts:
            return False
        if self.has_few_rows:
            self.reasons.append("broadcast operands are loaded with the row, since no other rows hide their latency")
        elif self.analysis.has_row_dependent_broadcast:
            self.reasons.append("broadcast operands are loaded with the row, since one differs by row and misses L1")
        else:
            return False
        return True

    def _in_shared_memory(self, blocks: int) -> RowSchedule | None:
        row_threads = self.usual_most_threads
        held_bytes = ceil_div(self.lanes.typical_count, blocks * row_threads) * row_threads * self.vector_bytes
        if held_bytes > self.target.shared_per_block - self.target.tuning.rows.scratch_bytes:
            return None
        self.reasons.append(f"a block's {held_bytes:,} bytes do not fit in its registers, but do in shared memory")
        return RowSchedule(
            inner_axes=0,
            vector=self.lanes.vector,
            peel=self.peel,
            row_threads=row_threads,
            rows=1,
            blocks=blocks,
            hold="shared",
        )

    def _rows_per_block(self, row_threads: int, blocks: int) -> int:
        return rows_per_block(row_threads, self.tuning.block_threads, self.target) if blocks == 1 else 1

    def _alternatives(self, chosen: RowSchedule) -> tuple[RowSchedule, ...]:
        """For autotuning: other cluster sizes, other shares for a thread, and both places to hold them."""
        cluster_sizes = {1, max(chosen.blocks // 2, 1), chosen.blocks}
        if self.lanes.typical_count > self.tuning.cluster_trial_vectors:
            cluster_sizes.add(2)
        others = []
        for blocks in sorted(cluster_sizes):
            for held in (1, 2, 4, 8, 16):
                threads = ceil_div(self.lanes.typical_count, blocks * held)
                threads = next_power_of_two(threads) if threads < WARP else ceil_div(threads, WARP) * WARP
                other = replace(chosen, row_threads=threads, rows=self._rows_per_block(threads, blocks), blocks=blocks)
                if held * self.vector_bytes <= self.tuning.max_held_bytes:
                    others.append(replace(other, hold="registers"))
                if held >= 4:
                    others.append(replace(other, hold="shared"))
        return tuple(others)


def _held_across_rows(analysis: Analysis, target: Target) -> Choice | None:
    """For rows that are not contiguous: the widest block whose threads can hold their shares in registers, if any."""
    tuning = target.tuning.normalization
    looped = across_rows(analysis, target, splittable=False).schedule
    assert isinstance(looped, ColumnSchedule)
    lanes, length = Lanes(analysis, analysis.kept_axes, looped.vector), typical_extent(analysis.reduction_axes)
    most_vectors = clamp(tuning.max_held_column_bytes // lanes.loaded_bytes(), 1, tuning.max_held_column_vectors)
    narrowest = min(looped.width, target.tuning.rows.min_threads * widest_vector(analysis) // lanes.vector)

    # A narrower block is deeper, so each thread holds less. But it merges more states, so those have to be small.
    reshapings = tuning.column_reshapings
    if all(state_words([unit]) == 1 for unit in analysis.reductions()):
        reshapings += tuning.small_state_column_reshapings
    for narrower, deeper in reshapings:
        width, depth = looped.width // narrower, looped.depth * deeper
        if width >= narrowest and width * depth <= target.max_threads and length <= most_vectors * depth:
            held = replace(looped, width=width, depth=depth, hold=True)
            reason = f"rows are not contiguous, and their {length} elements fit in the registers of {depth} threads"
            estimate = cost(
                target, analysis.bytes_moved + lanes.wasted_bytes(target), ceil_div(lanes.typical_count, width)
            )
            return Choice(held, estimate, (looped,), (reason,))
    return None
