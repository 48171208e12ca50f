"""The reduction scheduler: one pass, with any pointwise work before the reductions and on their results.

    sum(x, axis=1), x of [8192, 4096]  ->  along the rows: a block's threads share a row, and join their states
    sum(x, axis=0), x of [8192, 4096]  ->  across the rows: each lane has a state of its own, and loops over the axis

Where the results are too few to fill the card, several blocks share each reduction, and a second kernel joins their
partial results. The normalization scheduler borrows both forms for rows that are too long to hold.
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import typical_extent
from ...indexing.integers import ceil_div, clamp, next_power_of_two, previous_power_of_two
from ..analysis import Analysis, Level, demand
from ..arguments import VECTOR_BYTES
from ..cost import Choice, cost
from ..loops.lanes import REGISTER_BYTES, Lanes, best_lanes, widest_vector
from ..reducers import reducers_of, state_words
from ..schedules import ColumnSchedule, RowSchedule
from ..target import CACHE_LINE_BYTES, WARP, Target
from .row_threads import rows_per_block


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.reductions(), "it has no reduction")
    demand(analysis.passes == 1, "a reduction's result is needed along the whole row")
    demand(not analysis.reductions(Level.COLUMN), "it reduces both along and across rows")
    demand(not analysis.reductions(Level.CHUNK), "it also sums neighbours")
    if analysis.rows_are_contiguous:
        return along_rows(analysis, target, splittable=True)
    return across_rows(analysis, target, splittable=True)


def along_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    """Threads loop along contiguous rows. Unless `splittable` allows a second kernel, only a cluster shares a row."""
    tuning = target.tuning.reduction
    lanes, peel = best_lanes(analysis, analysis.reduction_axes, target, edges=True)
    rows = typical_extent(analysis.kept_axes)

    most_threads, unroll, why = _row_limits(lanes, rows, target)
    reasons = [why]
    vector_bytes = lanes.loaded_bytes() if analysis.streamed_loads else lanes.vector * REGISTER_BYTES
    is_tiny = lanes.typical_count * vector_bytes <= tuning.one_thread_row_bytes
    fewest_threads = 1 if is_tiny else min(next_power_of_two(lanes.typical_count), target.tuning.rows.min_threads)
    wanted_threads = next_power_of_two(ceil_div(lanes.typical_count, unroll))
    row_threads = clamp(wanted_threads, fewest_threads, min(most_threads, target.max_threads))
    if (fewer := _threads_worth_joining(lanes, rows, target)) < row_threads:
        row_threads = fewer
        reasons.append(f"its states are many, so joining those of more than {fewer} threads would outweigh the row")
    unroll = min(unroll, ceil_div(lanes.typical_count, row_threads))

    block_rows = rows_per_block(row_threads, tuning.min_threads, target)
    blocks, splits = ceil_div(rows, block_rows), 1
    if block_rows > 1:
        reasons.append(f"rows are short, so {block_rows} share a block")
    else:
        trips = lanes.typical_count // (row_threads * unroll)
        splits = _splits(blocks, row_threads, tuning.row_registers, trips, target)
    if not splittable:
        splits = min(previous_power_of_two(splits), target.max_cluster)
    if splits > 1:
        joiner = "a second kernel joins" if splittable else "a cluster joins"
        reasons.append(f"one block a row would leave the card idle, so {joiner} the results of {splits}")

    chosen = RowSchedule(
        inner_axes=0,
        vector=lanes.vector,
        peel=peel,
        row_threads=row_threads,
        rows=block_rows,
        unroll=unroll,
        blocks=splits,
    )
    others = [replace(chosen, row_threads=n, rows=1, unroll=u) for n in (128, 256, 512, 1024) for u in (2, 4, 8)]
    if splits > 1:
        others.append(replace(chosen, blocks=splits * 2))
    launches, traffic = 2 if splittable and splits > 1 else 1, streamed_traffic(lanes, target)
    if not analysis.streamed_loads:
        # The caches serve every load, so the instructions decide the time. The shuffles count among them.
        shuffles = rows * row_threads * (row_threads.bit_length() - 1)
        loads = lanes.instructions_along(analysis.reduction_axes) * typical_extent(analysis.axes)
        traffic = max(traffic, int(target.tuning.cost.instruction_bytes * (loads + shuffles)))
    return Choice(chosen, cost(target, traffic, blocks * splits, launches), tuple(others), tuple(reasons))


def _row_limits(lanes: Lanes, rows: int, target: Target) -> tuple[int, int, str]:
    """The most threads on a row, the most vectors in flight for each of them, and why."""
    tuning, unroll = target.tuning.reduction, _unroll(lanes, target)
    if rows < target.sms and lanes.typical_count < tuning.split_row_vectors:
        return target.max_threads, unroll, "there are fewer rows than SMs, so a row may take the largest block"
    if rows < target.sms:
        return tuning.threads, unroll, "there are fewer rows than SMs, but they are long enough for many usual blocks"
    if lanes.typical_count >= tuning.long_row_vectors and lanes.loaded_bytes() <= tuning.bytes_in_flight:
        why = f"a row of {lanes.typical_count:,} vectors is long, so it gets twice the threads and bytes in flight"
        return 2 * tuning.threads, min(2 * unroll, tuning.max_unroll), why
    return tuning.threads, unroll, f"a row of {lanes.typical_count:,} vectors gets at most {tuning.threads} threads"


def _threads_worth_joining(lanes: Lanes, rows: int, target: Target) -> int:
    """Each thread shuffles all its states at the end of a row, so it should first take in some vectors for each."""
    tuning = target.tuning.reduction
    vectors = lanes.typical_count * lanes.loaded_bytes() // VECTOR_BYTES
    worth_it = int(vectors / (tuning.vectors_per_state_word * max(state_words(lanes.analysis.reductions()), 1)))
    to_fill_the_card = ceil_div(tuning.threads_per_sm * target.sms, rows)
    return max(previous_power_of_two(max(worth_it, WARP)), next_power_of_two(to_fill_the_card))


def across_rows(analysis: Analysis, target: Target, *, splittable: bool) -> Choice:
    """Vectors run across rows that are not contiguous. `splittable` allows a second kernel."""
    tuning = target.tuning.reduction
    lanes = column_lanes(analysis, target)
    length, unroll = typical_extent(analysis.reduction_axes), _unroll(lanes, target)
    threads = min(tuning.threads, target.max_threads)

    width, why = _block_width(lanes, threads, ceil_div(length, unroll), target, splittable=splittable)
    reasons = [f"rows are not contiguous, so vectors run across them; {why}"]
    is_underfilled = (
        target.sms <= ceil_div(lanes.typical_count, width) < target.sms * tuning.saturating_threads / threads
    )
    if is_underfilled and not splittable and length >= 2 * threads // width * unroll * tuning.min_trips:
        threads = min(2 * threads, target.max_threads)
        reasons.append("its blocks are few and cannot split their rows, so they are twice as deep")
    depth = threads // width
    unroll = min(unroll, next_power_of_two(ceil_div(length, depth)))

    blocks, splits = ceil_div(lanes.typical_count, width), 1
    if splittable:
        trips = length // (depth * unroll)
        splits = _splits(blocks, threads, _column_registers(lanes, unroll, target), trips, target)
        if splits > 1:  # The second launch is paid for by now, so an idle SM may as well take a single trip.
            splits = max(splits, min(trips, target.sms // blocks))
    if splits > 1:
        reasons.append(f"the results alone would leave the card idle, so a second kernel joins {splits} parts of each")

    chosen = ColumnSchedule(vector=lanes.vector, width=width, depth=depth, unroll=unroll, splits=splits)
    split_counts = (max(splits // 2, 1), splits, splits * 2)
    others = [replace(chosen, unroll=u, splits=count) for u in (2, 4, 8) for count in split_counts]

    # An odd count of columns leaves narrow vectors, and then the instructions cost more than the bytes.
    per_element = lanes.instructions_along(analysis.reduction_axes)
    instruction_bytes = int(target.tuning.cost.instruction_bytes * per_element * typical_extent(analysis.axes))
    saturated_sms = blocks * splits * threads / min(tuning.saturating_threads, target.threads_per_sm)
    launches = 2 if splits > 1 else 1
    estimate = cost(target, max(streamed_traffic(lanes, target), instruction_bytes), saturated_sms, launches)
    return Choice(chosen, estimate, tuple(others), tuple(reasons))


def column_lanes(analysis: Analysis, target: Target) -> Lanes:
    """Each lane has states of its own, so a large state leaves room for few."""
    lanes, _ = best_lanes(analysis, analysis.kept_axes, target, edges=False)
    largest = max(
        (each.nbytes for each in reducers_of({unit: unit for unit in analysis.reductions()}).values()), default=1
    )
    most = previous_power_of_two(max(target.tuning.reduction.max_state_bytes // largest, 1))
    return lanes if lanes.vector <= most else Lanes(analysis, analysis.kept_axes, most)


def _block_width(lanes: Lanes, threads: int, useful_depth: int, target: Target, *, splittable: bool) -> tuple[int, str]:
    """How many of a block's threads lie side by side across the rows, and why. The others make its depth."""
    many_vectors = target.tuning.reduction.wide_block_vectors if splittable else WARP * target.sms
    if lanes.typical_count >= many_vectors:
        width, why = WARP, "there are many results, so a block is a warp wide"
    else:
        # Narrow blocks are more blocks, which leaves fewer partial results or none.
        line = CACHE_LINE_BYTES // VECTOR_BYTES * widest_vector(lanes.analysis) // lanes.vector
        width, why = min(line, WARP), "there are few results, so a block is at most a cache line wide"
    width_when_shallow = threads // next_power_of_two(useful_depth)
    if width_when_shallow > width:
        width, why = width_when_shallow, "the reduction is short, so a block is wide and shallow"
    if (
        width < threads
        and lanes.typical_count >= target.tuning.reduction.unshared_waves * target.sms * target.threads_per_sm
        and splittable
    ):
        width, why = threads, "the results alone fill the card many times, so no threads share a row"
    if next_power_of_two(lanes.typical_count) < width:
        width, why = next_power_of_two(lanes.typical_count), "one block is wide enough for all the results"
    return width, why


def _column_registers(lanes: Lanes, unroll: int, target: Target) -> int:
    """An estimate for one thread: its loads in flight, and the broadcast operands and states of all its lanes."""
    analysis = lanes.analysis
    broadcast_bytes = sum(load.node.dtype.itemsize for load in analysis.cached_loads)
    state_bytes = REGISTER_BYTES * state_words(analysis.reductions())
    held_bytes = unroll * lanes.loaded_bytes() + (broadcast_bytes + state_bytes) * lanes.vector
    return target.tuning.reduction.base_registers + held_bytes // REGISTER_BYTES


def _unroll(lanes: Lanes, target: Target) -> int:
    """The vectors that a thread loads before it uses any."""
    tuning = target.tuning.reduction
    return clamp(previous_power_of_two(tuning.bytes_in_flight // lanes.loaded_bytes()), 1, tuning.max_unroll)


def _splits(blocks: int, threads: int, registers: int, trips: int, target: Target) -> int:
    """How many blocks share the work of each of `blocks`: as many as make one wave, if each still has enough trips."""
    tuning = target.tuning.reduction
    threads_per_sm = min(tuning.threads_per_sm, target.threads_per_sm, target.registers_per_sm // registers)
    wave = target.sms * max(threads_per_sm // threads, 1)
    return max(min(wave // blocks, trips // tuning.min_trips), 1)


def streamed_traffic(lanes: Lanes, target: Target) -> int:
    """The bytes moved if no row is held, so that every pass loads its operands again."""
    analysis = lanes.analysis
    again = (analysis.passes - 1) * analysis.bytes_of(analysis.loads)
    return analysis.bytes_moved + again + analysis.passes * lanes.wasted_bytes(target)
