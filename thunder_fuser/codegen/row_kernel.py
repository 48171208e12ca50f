"""What both lowerings by rows share: a block takes a group of neighbouring rows, and its vectors run along them."""

from __future__ import annotations

from collections.abc import Mapping

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import RowMapping
from ..scheduling.target import WARP
from . import intrinsics
from .builder import KernelBuilder
from .holding import SharedSlots, prefetch_streams
from .kernel_ir.expressions import THREAD_INDEX, Cast, Expression, Variable, select
from .kernel_ir.types import BOOL, COUNTER
from .phases import LOADS, barrier_phase
from .row_cover import RowCover, RowThreads
from .row_passes import RowPasses
from .scans import RowScans
from .states import State, states_of
from .work import Work, emit_work, stores_of


def define_with_spares(builder: KernelBuilder, wanted: Expression, limit: Expression) -> tuple[Expression, Expression]:
    """A thread's row or column, and whether the thread is active, which it is if `wanted` is below `limit`.

    A spare thread repeats the last one and stores nothing. It cannot leave, since shuffles and barriers need it.
    """
    turn = builder.define("turn", wanted)
    active = builder.define("active", turn < limit, BOOL)
    return select(active, turn, limit - 1), active


class RowKernel:
    """The steps of a row, for a lowering to call in this order: `begin_row`, `load_row`, `emit_pass`, `store_results`.

    Making one defines the thread's number in its row. `part` numbers the blocks that share a row, if several do.
    `needs_count` says that the lowering reads `row_count` itself.
    """

    def __init__(
        self, builder: KernelBuilder, analysis: Analysis, schedule: RowMapping, part: Var | None, *, needs_count: bool
    ) -> None:
        self.builder, self.analysis, self.schedule = builder, analysis, schedule
        self.row_axes = schedule.row_axes(analysis)
        self.kept_axes = tuple(axis for axis in analysis.axes if axis not in (*self.row_axes, *analysis.batch_axes))
        self.sample = Var("sample", extent_of(analysis.batch_axes))  # `row` counts within it.
        self.row = Var("row", extent_of(self.kept_axes))
        self.groups = ceil_div(self.row.extent, schedule.rows)
        self.looks_ahead = bool(schedule.lookahead and self.kept_axes and schedule.hold != "none")
        # A parameter that nothing reads would only cost time in the launch.
        is_read = needs_count or schedule.rows > 1 or schedule.backwards
        self.row_count = builder.size("rows", self.row.extent, dynamic=is_read)
        in_row = THREAD_INDEX if schedule.rows == 1 else THREAD_INDEX % schedule.row_threads
        self.thread = builder.define("thread", in_row)
        self.cover = self._cover(RowThreads(schedule.row_threads, self.thread, part))
        self.states = states_of(analysis)
        accumulators = {s: builder.reserve(s.name, s.type) for s in self.states if s.level is Level.ROW}
        self.passes = RowPasses(
            analysis, self.cover.main, self.cover.loops, accumulators, RowScans(schedule.row_threads, schedule.threads)
        )

    def _cover(self, threads: RowThreads) -> RowCover:
        builder, analysis, schedule = self.builder, self.analysis, self.schedule
        outer = builder.axis_values(self.row.expr, self.kept_axes)
        outer |= builder.axis_values(self.sample.expr, analysis.batch_axes)
        lanes = Lanes(analysis, self.row_axes, schedule.vector, schedule.peel, outer)
        batch = schedule.unroll if schedule.hold == "none" else None
        # An array in registers needs constant subscripts, and so a loop that is unrolled whole.
        has_register_arrays = (
            schedule.hold != "shared" or analysis.reductions(Level.COLUMN) or analysis.reductions(Level.CHUNK)
        )
        max_unroll = None if has_register_arrays else builder.target.tuning.lowering.max_unroll_from_shared
        return RowCover(builder, analysis, lanes, outer, threads, batch, max_unroll)

    def allocate_slots(self, stage: Var | None = None) -> SharedSlots | None:
        """The shared memory that holds the row, if the schedule holds it there."""
        if self.schedule.hold != "shared":
            return None
        main = self.cover.main
        slots = SharedSlots.allocate(main, self.passes.works[main], self.schedule.threads, stage)
        self.passes.held[main] = list(slots.loads.values())
        return slots

    def begin_row(self, group: Expression) -> Expression | None:
        """Defines the thread's row in `group`. Returns whether the thread is active, or None if all threads are."""
        builder, schedule = self.builder, self.schedule
        row, active = group, None
        if schedule.rows > 1:
            wanted = group * schedule.rows + Cast(COUNTER, THREAD_INDEX // schedule.row_threads)
            row, active = define_with_spares(builder, wanted, self.row_count)
        builder.define_index(self.row, self.row_count - 1 - row if schedule.backwards else row)
        builder.define_axes(self.row, self.kept_axes)
        self.cover.define_bounds()
        return active

    def look_ahead(self, group: Expression, groups: Expression) -> None:
        """Starts a later group's rows on their way to L2, so that memory works while this block computes and waits."""
        builder, main = self.builder, self.cover.main
        with builder.phase(LOADS), builder.when(group < groups, sealed=True):
            self.begin_row(group)
            prefetch_streams(main, self.passes.works[main])

    def load_row(self, slots: SharedSlots | None) -> None:
        """Starts all the loads that can be made ahead of the passes, and then waits for those into `slots`."""
        with self.builder.phase(LOADS):
            self._load_row(slots)
        self.passes.declare_accumulators()

    def _load_row(self, slots: SharedSlots | None) -> None:
        builder, schedule = self.builder, self.schedule
        # With several stages, the copies were started some rows ago.
        if slots and slots.stages == 1:
            slots.start_copies()
            builder.run(intrinsics.commit_copies())
        if schedule.hold != "none":
            for loop in self.cover.loops:
                # The few elements at the edges stay in registers even if the vectors are in shared memory.
                if not (slots and loop is slots.loop):
                    self.passes.hold_in_registers(loop, cached=schedule.hold_cached)
        self.passes.load_row_operands()
        if slots:
            builder.run(intrinsics.wait_for_copies(pending=slots.stages - 1))

    def emit_pass(self, pass_index: int, active: Expression | None, trip: Expression | None = None) -> None:
        """Emits one pass, and joins what it fed among the row's threads in this block.

        `trip` counts the groups that the block has done, if it does several.
        """
        if (fed := self.passes.emit(pass_index, active)) and self.schedule.row_threads > 1:
            kind = "barrier" if self.schedule.row_threads > WARP else "shuffles"
            with self.builder.phase(barrier_phase(pass_index, kind)):
                self._join_threads(fed, trip)
                self.builder.end_phase_with(*fed.values())
        for state, accumulator in fed.items():
            self.builder.results |= state.results(accumulator)

    def _join_threads(self, fed: Mapping[State, Variable], trip: Expression | None) -> None:
        builder, row_threads, threads = self.builder, self.schedule.row_threads, self.schedule.threads
        accumulators = list(fed.values())
        if row_threads > WARP:
            nbytes = threads // WARP * sum(state.nbytes for state in fed)
            if trip is None:
                scratch = intrinsics.scratch(builder.allocate_shared(nbytes))
            else:
                # Trips alternate between two areas, so that a fast thread cannot overwrite what a slow one still reads.
                scratch = intrinsics.scratch(builder.allocate_shared(2 * nbytes) + trip % 2 * nbytes)
            builder.run(intrinsics.reduce_in_block(row_threads, threads, scratch, accumulators))
        else:
            builder.run(intrinsics.reduce_in_warp(row_threads, accumulators))

    def store_results(self, *predicates: Expression | None) -> None:
        """The row's first thread stores the results that have one value for each row, if `predicates` hold."""
        if stores := stores_of(self.analysis, Level.ROW, self.cover.main.pieces[:1]):
            with self.builder.when(self.thread.equals(0), *predicates, sealed=True):
                emit_work(self.builder, None, Work(stores))
