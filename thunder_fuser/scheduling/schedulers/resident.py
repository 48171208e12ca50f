"""The normalization scheduler's form for a norm's backward: rows that are reduced both along and across.

    dx = f(row sums of dy * x),  dweight = sum(dy * x, axis=0)
    ->  only as many blocks as fit on the card at once, each of which strides over the rows

A thread has the same columns in every row, so it sums them in registers. A second kernel joins the blocks' sums.
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import typical_extent
from ...indexing.integers import ceil_div, next_power_of_two
from ..analysis import Analysis, Level, demand
from ..cost import Choice, cost
from ..loops.lanes import REGISTER_BYTES, Lanes, best_lanes
from ..reducers import state_words
from ..schedules import ResidentRowSchedule
from ..target import WARP, Target
from .occupancy import blocks_that_fit, shared_bytes_per_block
from .row_threads import row_threads_for, rows_per_block

_NARROWEST_ASYNC_COPY = 4  # In bytes.


def resident_rows(analysis: Analysis, target: Target) -> Choice:
    """Each thread keeps the same columns for all its rows, and sums them in registers."""
    lanes, _ = best_lanes(analysis, analysis.reduction_axes, target, edges=False)
    words = state_words(analysis.reductions(Level.COLUMN))
    prefetches, why_prefetching = _prefetches(lanes)
    wanted_columns, why_columns = _wanted_columns(lanes, target, prefetches=prefetches)
    registers_per_column = words + _operand_registers(analysis, prefetches=prefetches)

    # The first shape is preferred. The second has fewer threads with more columns each, which may fill an SM better.
    shapes = (wanted_columns, target.max_threads), (target.tuning.resident.more_columns, target.tuning.rows.max_threads)

    def candidates_for(blocks: int) -> list[ResidentRowSchedule]:
        attempts = (_candidate(lanes, *shape, words, registers_per_column, blocks, target) for shape in shapes)
        return [candidate for candidate in attempts if candidate]

    columns = lanes.typical_count * _columns_per_vector(lanes)
    cluster = min(
        next_power_of_two(ceil_div(columns, target.tuning.resident.cluster_block_columns)), target.max_cluster
    )
    candidates = candidates_for(1) or [
        each for each in candidates_for(max(cluster, min(2, target.max_cluster))) if each.row_threads > WARP
    ]
    demand(candidates, "a row's column sums fit in the registers of neither a block nor a cluster")
    schedule = max(candidates, key=lambda candidate: _rank(candidate, target))
    if schedule is not candidates[0]:
        why_columns = "threads take more columns than they would prefer, since that fills an SM better"
    if prefetches:
        schedule = _with_prefetching(schedule, lanes, words, target)
    staged = [replace(candidate, hold="shared", stages=stages) for candidate in candidates for stages in (2, 3)]
    reasons = "the rows are also reduced across, so a resident grid strides over them", why_prefetching, why_columns
    return Choice(schedule, _cost(lanes, schedule, words, target), (*staged, *candidates), reasons)


def blocks_per_sample(schedule: ResidentRowSchedule, samples: int, target: Target) -> int:
    """A block sums the columns of only one sample. Many samples make several waves. A cluster counts as one block."""
    sms = target.sms if schedule.blocks == 1 else int(target.sms * target.tuning.resident.cluster_sm_share)
    return max(schedule.resident * sms // (samples * schedule.blocks), 1)


def _prefetches(lanes: Lanes) -> tuple[bool, str]:
    """Whether later rows are copied to shared memory while this one is computed, and why."""
    analysis = lanes.analysis
    if any(load.node.dtype.itemsize * lanes.vector < _NARROWEST_ASYNC_COPY for load in analysis.streamed_loads):
        return False, "rows are not prefetched, since some loads are too narrow to be asynchronous"
    if analysis.has_row_dependent_broadcast:
        return False, "rows are not prefetched, since each would still wait for its row of a broadcast operand"
    return True, "rows are prefetched into shared memory"


def _columns_per_vector(lanes: Lanes) -> int:
    return lanes.vector * typical_extent(lanes.analysis.piece_axes)


def _wanted_columns(lanes: Lanes, target: Target, *, prefetches: bool) -> tuple[int, str]:
    """The columns that a thread takes if it has the choice, and why."""
    tuning = target.tuning.resident
    row_threads = lanes.typical_count * _columns_per_vector(lanes) / tuning.few_columns
    if WARP < row_threads < tuning.block_threads and lanes.vector > 1:
        return tuning.more_columns, "threads take more columns, since rows that share a block wait at its barrier"
    if lanes.analysis.has_op("uniform") and row_threads > WARP:
        return tuning.more_columns, "threads take more columns, since random numbers leave no time for joining many"
    if prefetches:
        return tuning.few_columns, "threads take few columns, since prefetching keeps enough bytes in flight"
    return tuning.few_loaded_columns, "threads take enough columns to keep their own loads in flight"


def _operand_registers(analysis: Analysis, *, prefetches: bool) -> int:
    """An estimate of the registers for each column, beside its sums."""
    packed = ceil_div(len(analysis.streamed_loads), 2 * typical_extent(analysis.piece_axes))
    between_passes = max(analysis.passes - 2, 0)
    return (packed if prefetches else 2 * packed) + between_passes


def _candidate(
    lanes: Lanes,
    wanted_columns: int,
    most_threads: int,
    words: int,
    registers_per_column: int,
    blocks: int,
    target: Target,
) -> ResidentRowSchedule | None:
    """Rows in registers, with at most `most_threads` on each. None if the columns do not fit."""
    tuning, per_vector = target.tuning.resident, _columns_per_vector(lanes)
    most_vectors = min(tuning.max_columns, tuning.max_column_registers // words) // per_vector
    vectors = ceil_div(lanes.typical_count, blocks)
    row_threads = row_threads_for(vectors, max(wanted_columns // per_vector, 1), most_vectors, target, most_threads)
    if not row_threads:
        return None
    prefetches, _ = _prefetches(lanes)
    block_threads = tuning.block_threads if prefetches or row_threads > WARP else tuning.loading_block_threads
    rows = rows_per_block(row_threads, block_threads, target) if blocks == 1 else 1
    threads, columns = row_threads * rows, ceil_div(vectors, row_threads) * per_vector
    fitting = blocks_that_fit(threads, tuning.base_registers + columns * registers_per_column, target)
    # The registers are only an estimate, so a block of ordinary size gets its chance even if they seem not to fit.
    if not fitting and row_threads > target.tuning.rows.max_threads:
        return None
    useful_threads = _useful_threads_per_sm(columns, target, waits=row_threads > WARP or not prefetches)
    resident = max(min(fitting, useful_threads // threads), 1)
    # Starting at the last row finds in L2 what the kernel before left there.
    return ResidentRowSchedule(
        inner_axes=0,
        vector=lanes.vector,
        peel=False,
        row_threads=row_threads,
        rows=rows,
        hold="registers",
        backwards=True,
        resident=resident,
        blocks=blocks,
    )


def _useful_threads_per_sm(columns: int, target: Target, *, waits: bool) -> int:
    """`waits` says that each row has a wait to hide, at a barrier or for its loads."""
    tuning = target.tuning.resident
    if columns <= tuning.few_columns:
        return tuning.max_threads_per_sm
    return tuning.threads_per_sm if waits else tuning.threads_per_sm_without_barrier


def _rank(schedule: ResidentRowSchedule, target: Target) -> tuple[int, bool]:
    """The threads of an SM, as far as more of them help, and then whether a second block works during a barrier."""
    return min(schedule.threads * schedule.resident, target.tuning.resident.threads_per_sm), schedule.resident > 1


def _with_prefetching(schedule: ResidentRowSchedule, lanes: Lanes, words: int, target: Target) -> ResidentRowSchedule:
    """Holds the rows in shared memory, and gives up blocks until each has room for two stages."""
    tuning = target.tuning.resident
    stage_bytes = (
        ceil_div(lanes.typical_count, schedule.row_threads * schedule.blocks) * schedule.threads * lanes.loaded_bytes()
    )
    scratch_bytes = target.tuning.rows.scratch_bytes
    if schedule.rows > 1:  # The block's rows join their column sums at the end.
        scratch_bytes += schedule.threads * lanes.vector * words * REGISTER_BYTES

    def stages_that_fit(resident: int) -> int:
        return (shared_bytes_per_block(resident, target) - scratch_bytes) // stage_bytes

    resident = schedule.resident
    while resident > 1 and stages_that_fit(resident) < 2:
        resident -= 1
    demand(stages_that_fit(resident) >= 1, "a row does not fit in shared memory")
    wanted = 1 + ceil_div(tuning.prefetch_bytes, resident * stage_bytes)
    stages = min(wanted, stages_that_fit(resident), tuning.max_stages)
    # Where too few threads hide the wait at the barrier, the copies have to find their rows in L2.
    is_exposed = schedule.row_threads > WARP and resident * schedule.threads < tuning.threads_per_sm
    return replace(schedule, hold="shared", resident=resident, stages=stages, lookahead=int(is_exposed))


def _cost(lanes: Lanes, schedule: ResidentRowSchedule, words: int, target: Target) -> float:
    analysis, tuning = lanes.analysis, target.tuning.resident
    samples = typical_extent(analysis.batch_axes)
    groups = samples * ceil_div(typical_extent(analysis.kept_axes) // samples, schedule.rows)
    grid = min(groups, samples * blocks_per_sample(schedule, samples, target))
    partial_bytes = grid * typical_extent(analysis.reduction_axes) * words * REGISTER_BYTES
    # Partial sums mostly stay in L2, so they count half. Few rows would stay there too, and a separate reduction that
    # reads them again is then cheaper than the partial sums.
    if schedule.rows == 1 and groups < target.sms // tuning.few_rows_sms:
        partial_traffic = partial_bytes * tuning.few_rows_partial_weight
    else:
        partial_traffic = partial_bytes // 2
    return cost(
        target, analysis.bytes_moved + lanes.wasted_bytes(target) + partial_traffic, grid * schedule.blocks, launches=2
    )
