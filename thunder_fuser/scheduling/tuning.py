"""The numbers that were found by timing kernels, in one record for each architecture.

Only the H100 has a record so far, and the defaults below are its values. A record for another card gives the fields in
which it differs. None of these numbers decides whether a kernel is correct.

Those marked H200 were chosen on that card, which shares the H100's record. Those for scans, expansions and resident
clusters are estimates: their kernels were timed on an H100, but no other values were.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CostTuning:
    # The card moves about this many bytes for each of its SMs in the 3 microseconds that a launch costs.
    launch_bytes_per_sm: int = 64 * 1024
    # A kernel that moves up to this many bytes for each SM is short enough for its launch to count.
    short_kernel_bytes_per_sm: int = 512 * 1024
    # One SM can draw about this many times its even share of the bandwidth.
    sm_overdraw: int = 2
    # A thread's load or store takes at least as long as moving this many bytes.
    instruction_bytes: int = 3
    # Fetching a sector from L2 for one element takes about as long as moving this many bytes.
    sector_bytes: int = 12
    # A launch takes as long as about this many arithmetic instructions do.
    instructions_per_launch: int = 10**8
    # Up to this many instructions for an element hide behind its memory accesses, so recomputing them is free.
    free_instructions: int = 40
    # The taps of a filter may repeat this many instructions for an element. Neighbouring lanes share some of them.
    tapped_instructions: int = 160
    # A tensor counts as large if L2 cannot hold this many of its size.
    large_tensors_per_l2: int = 4


@dataclass(frozen=True)
class VectorTuning:
    """For ranking vector widths by their memory instructions. An instruction that hits the cache counts as 1."""

    # A load of a stream counts this many times.
    streamed_load_weight: int = 2
    # A store counts this many times, since a narrow one writes only part of a sector.
    store_weight: int = 3
    # A gather or scatter costs this many times what a contiguous scalar access does.
    gather_weight: float = 1.5
    # A run needs this many vectors before single elements at its edges are worth their code.
    min_vectors_with_edges: int = 4


@dataclass(frozen=True)
class PointwiseTuning:
    # A block has this many threads.
    threads: int = 128
    # A thread loads this many bytes before it uses any.
    bytes_in_flight: int = 32
    # A thread of a flat kernel takes at most this many vectors.
    max_unroll: int = 8
    # Unrolling, and mapping by columns, pay only once one vector a thread would fill every SM this many times.
    full_waves: int = 2
    # Where maps share a table, a block takes at most this many batches.
    table_batches: int = 8
    # It takes fewer where each SM would otherwise get under this many blocks.
    table_blocks_per_sm: int = 64
    # Mapping by rows has to bring the memory instructions below this share of the flat form's.
    row_instruction_share: float = 0.7
    # Mapping by rows needs rows of at least this many elements.
    min_row_elements: int = 256
    # A thread that is mapped by rows takes this many times the vectors of one in a flat kernel.
    row_unroll_factor: int = 2
    # Mapping by columns needs at least this many rows.
    min_column_rows: int = 32
    # A block that is mapped by columns has this many threads.
    column_threads: int = 128  # H200
    # A thread that is mapped by columns takes this many rows.
    column_unroll: int = 4


@dataclass(frozen=True)
class TransposeTuning:
    # A block has this many threads.
    threads: int = 128
    # It has this many if there are broadcast operands, so that each thread uses its loads of them more often.
    threads_with_broadcasts: int = 64  # H200
    # Contiguous runs need this many elements, or most of a tile would be empty and the caches would do as well.
    min_run: int = 16
    # A vector of a tile has at most this many lanes.
    max_vector: int = 8


@dataclass(frozen=True)
class RowTuning:
    """For every kernel that reduces along its rows."""

    # A row that is held between passes normally gets at most this many threads.
    max_threads: int = 512
    # A row gets at least this many threads, since fewer do not fill the 64 bytes that DRAM delivers at once.
    min_threads: int = 4
    # This many bytes of a block's shared memory are left free for the reductions along a row.
    scratch_bytes: int = 1024
    # A thread count below `min_threads` is as bad as this share of idle threads.
    too_few_threads_penalty: float = 0.3
    # A thread count above one warp needs a barrier, which is as bad as this share of idle threads.
    barrier_penalty: float = 0.02
    # A thread count that is not a power of two is as bad as this share of idle threads.
    uneven_block_penalty: float = 0.01
    # Giving a thread twice or half the wanted vectors is as bad as this share of idle threads.
    share_penalty: float = 0.1


@dataclass(frozen=True)
class ReductionTuning:
    # A thread loads this many bytes before it uses any.
    bytes_in_flight: int = 64
    # A thread has at most this many vectors in flight.
    max_unroll: int = 8
    # A block normally has at most this many threads.
    threads: int = 256
    # Short rows share a block until it has this many threads.
    min_threads: int = 128
    # From this many vectors in a row on, twice the threads with twice the bytes in flight are a little faster.
    long_row_vectors: int = 6144
    # From this many vectors in a row on, few rows are better split over usual blocks than given the largest.
    split_row_vectors: int = 2**15
    # A thread takes in at least this many vectors for each word of its states, unless a row has only a warp.
    vectors_per_state_word: int = 2  # H200
    # A row of up to this many bytes may go to a single thread.
    one_thread_row_bytes: int = 32
    # Across rows, a block is a warp wide once the results make this many vectors.
    wide_block_vectors: int = 256
    # Across rows, each thread has rows of its own if that still makes this many waves.
    unshared_waves: int = 8
    # A split grid is one wave of this many threads on each SM, or of as many as their registers allow.
    threads_per_sm: int = 1024
    # Along rows, a thread is assumed to need this many registers.
    row_registers: int = 64
    # Across rows, a thread needs about this many registers for indices and temporaries.
    base_registers: int = 20
    # With fewer threads than this, an SM has too few loads in flight to draw what the cost model assumes.
    saturating_threads: int = 512
    # Across rows, the lanes of one state take at most this many bytes.
    max_state_bytes: int = 96
    # Each block of a split grid loops at least this often, or the second launch would not pay.
    min_trips: int = 4


@dataclass(frozen=True)
class NormalizationTuning:
    # A thread holds this many bytes of its row in registers, if it has the choice.
    held_bytes: int = 64
    # A thread holds at most this many vectors of its row, if it has the choice.
    max_wanted_vectors: int = 8
    # A row of up to this many vectors gets twice the threads, so that a warp's loads stay whole cache lines.
    short_row_vectors: int = 16
    # With fewer rows than this for each SM, latency counts for more than throughput.
    few_rows_per_sm: int = 2
    # A thread has registers to spare for broadcast operands if it holds at most this many vectors of its row.
    max_vectors_beside_broadcasts: int = 2
    # A thread holds at most this many bytes of its row in registers.
    max_held_bytes: int = 128
    # A thread holds at most this many vectors of its row in registers.
    max_held_vectors: int = 16
    # A thread holds up to this many bytes where the reduced axis is not innermost, since a second read costs more.
    max_held_column_bytes: int = 256
    # A thread holds at most this many vectors where the reduced axis is not innermost.
    max_held_column_vectors: int = 8
    # To hold rows that are not contiguous, a block is made narrower and deeper by these pairs of factors, in turn.
    column_reshapings: tuple[tuple[int, int], ...] = ((1, 1), (2, 2))
    # A block may also be made narrower and deeper by these factors if each of its states is one register.
    small_state_column_reshapings: tuple[tuple[int, int], ...] = ((4, 4), (8, 16))
    # A thread of the largest block holds at most this many values, since more would spill from its 64 registers.
    largest_block_values: int = 32
    # Short rows share a block of this many threads.
    block_threads: int = 128
    # A long row goes to as many blocks of a cluster as bring each one's share down to this many bytes.
    cluster_block_bytes: int = 32 * 1024
    # A block's share of a long row is brought down to this many bytes if the card would otherwise be mostly idle.
    idle_card_block_bytes: int = 8 * 1024
    # A cluster that looks ahead asks L2 for the row that lies this many bytes further on for each SM.
    lookahead_bytes_per_sm: int = 32 * 1024  # H200
    # A cluster that holds its row in registers is bounded to this many threads on an SM, if whole blocks make them.
    cluster_threads_per_sm: int = 1024  # H200
    # For a row of more than this many vectors, autotuning also tries a cluster of two blocks.
    cluster_trial_vectors: int = 2048


@dataclass(frozen=True)
class ResidentTuning:
    """For a norm's backward, whose resident grid sums columns in registers."""

    # Short rows share a block of this many threads.
    block_threads: int = 256
    # They share a block of this many if they are not prefetched, since smaller blocks leave fewer registers unused.
    loading_block_threads: int = 128  # H200
    # A thread takes this many columns, if it has the choice and rows are prefetched.
    few_columns: int = 8
    # A thread takes this many columns if rows are not prefetched, so that only its own loads are in flight.
    few_loaded_columns: int = 11
    # A thread takes this many columns where that fills an SM better.
    more_columns: int = 16
    # A thread takes at most this many columns.
    max_columns: int = 32
    # A thread's column sums take at most this many registers.
    max_column_registers: int = 64
    # A thread needs about this many registers for indices and temporaries.
    base_registers: int = 32
    # This many threads on an SM hide the wait at a row's barrier, and leave each of them 80 registers.
    threads_per_sm: int = 768
    # This many threads on an SM are enough where a row is prefetched, fits in a warp and needs no barrier.
    threads_per_sm_without_barrier: int = 512
    # An SM gets at most this many threads, since more only add partial sums.
    max_threads_per_sm: int = 1024
    # Prefetching keeps this many bytes in flight on each SM.
    prefetch_bytes: int = 48 * 1024
    # A row that is too long for one block goes to as many blocks of a cluster as leave each this many columns.
    cluster_block_columns: int = 8192
    # A cluster lies within one group of SMs, and the groups differ in size. So clusters fill only this share of them.
    cluster_sm_share: float = 0.91
    # A block has at most this many rows in flight.
    max_stages: int = 8
    # Rows count as few if there is less than one for this many SMs.
    few_rows_sms: int = 4
    # With few rows, the cost model counts each byte of the partial sums this many times.
    few_rows_partial_weight: int = 4


@dataclass(frozen=True)
class ScanTuning:
    # A block has this many threads, unless rows are too few or too long for that.
    threads: int = 256
    # A thread takes this many of a row's elements at a time.
    row_elements: int = 16
    # A thread holds at most this many bytes of a row, counting its loads and the operands of its scans.
    max_held_bytes: int = 192
    # With fewer rows than this for each SM, a row is spread over as many threads as can hold it.
    few_rows_per_sm: int = 2
    # Across rows, a thread takes this many elements at a time.
    column_elements: int = 32
    # Across rows, a block is at least this many bytes wide.
    min_width_bytes: int = 64
    # Across rows, blocks are made narrower until there are this many for each SM.
    blocks_per_sm: int = 4
    # A scan that leaves the card idle is cut into chunks if each block would take more elements than this.
    max_block_elements: int = 16384
    # A chunk has about this many elements where the scan runs along the innermost axis.
    row_chunk: int = 4096
    # A chunk has about this many elements where it does not.
    column_chunk: int = 256


@dataclass(frozen=True)
class ExpansionTuning:
    """For the ops that `expansions/` writes in terms of others."""

    # A reduction of up to this many elements becomes pointwise work, if it has many results.
    max_unrolled: int = 16
    # Results are many if there is one for this share of the card's threads.
    many_results_share: float = 0.125
    # A reduction takes two steps only if its operand has this many elements for each SM.
    two_step_elements_per_sm: int = 16 * 1024
    # Where its rows have short runs, the first step has to take this many elements.
    min_first_step: int = 64
    # A sum beside a norm starts with chunks of at most this many elements, if the norm's rows are contiguous.
    row_chunk: int = 128
    # Its chunks have at most this many elements if they lie across the norm's rows.
    column_chunk: int = 32
    # Smaller chunks than this would leave too many sums to store.
    min_chunk: int = 16
    # A scatter of up to this many values along its axis becomes a chain of selects.
    max_selects: int = 8
    # A sorted scatter first sums runs of this many equal indices, so that no thread has a long loop.
    run_length: int = 32
    # A linear layer on up to this many rows becomes reductions.
    max_linear_rows: int = 8
    # A thread computes a linear layer's input again for each row of the weight, if that takes this many instructions.
    max_repeated_instructions: int = 16
    # The norm of a computed input is repeated only in layers with up to this many weights in all. On an H200, that
    # cost 1.6 us at 6 million weights and 3 us at 34 million, and the norm's own kernel 1.4 us and a launch.
    max_normed_weights: int = 2**24


@dataclass(frozen=True)
class FinishTuning:
    """For the second kernel, which joins partial results."""

    # A block takes this many columns where there are few: eight floats fill a 32-byte sector, and leave many blocks.
    narrow_width: int = 8
    # A block is a warp wide once that still leaves this many blocks for each SM.
    wide_blocks_per_sm: int = 2
    # A block normally has this many threads.
    threads: int = 256
    # A grid that leaves SMs idle gets the largest blocks once a thread would load more partial results than this.
    loads_per_thread: int = 8


@dataclass(frozen=True)
class LoweringTuning:
    # A loop over at most this many vectors is always unrolled whole.
    always_unrolled: int = 8
    # A longer loop over a row in shared memory is unrolled only this far, since shared memory takes any index.
    max_unroll_from_shared: int = 4
    # ptxas may keep this many values unpacked between passes; more would cost resident threads.
    max_unpacked: int = 32
    # A later pass computes a value again if that takes up to this many instructions, and saves no registers.
    max_repeated_instructions: int = 12
    # A loop over a segment has the loads of this many elements in flight.
    segment_batch: int = 4
    # Column states share one barrier if their scratch memory would fit this many times in a block's shared memory.
    column_scratches_per_block: int = 4


@dataclass(frozen=True)
class Tuning:
    tuned_on: str  # The card on which the kernels were timed.
    cost: CostTuning = CostTuning()
    vectors: VectorTuning = VectorTuning()
    pointwise: PointwiseTuning = PointwiseTuning()
    transpose: TransposeTuning = TransposeTuning()
    rows: RowTuning = RowTuning()
    reduction: ReductionTuning = ReductionTuning()
    normalization: NormalizationTuning = NormalizationTuning()
    resident: ResidentTuning = ResidentTuning()
    scan: ScanTuning = ScanTuning()
    expansions: ExpansionTuning = ExpansionTuning()
    finish: FinishTuning = FinishTuning()
    lowering: LoweringTuning = LoweringTuning()


# The records, by compute capability.
TUNINGS = {90: Tuning(tuned_on="NVIDIA H100 80GB HBM3")}
# Every architecture without a record, such as the A100's sm_80, borrows that of this one.
BORROWED_ARCH = 90


def tuning_for(arch: int) -> Tuning:
    return TUNINGS.get(arch, TUNINGS[BORROWED_ARCH])
