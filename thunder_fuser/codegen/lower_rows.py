"""Lowers a RowSchedule: vectors run along the rows, and so do the reductions, but for the column sums of a backward."""

from __future__ import annotations

from contextlib import nullcontext

from ..indexing import Var, extent_of
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.lanes import Lanes
from ..scheduling.schedules import RowSchedule
from ..scheduling.target import WARP
from .emitter import Emitter
from .kernel_ir import INDEX, Comment, Declare, Do, If, Kernel, Let, Procedure, Stride
from .kernel_plan import Buffer
from .lower_finish import column_scratch, lower_finish
from .resources import Resources
from .row_cover import RowCover
from .row_passes import load_row_operands, run_passes, works_of
from .states import State, states_of
from .work import Feed, Work, emit_work, stores_of

MAILBOX_BYTES = 8


def lower_rows(analysis: Analysis, schedule: RowSchedule, resources: Resources) -> list[Kernel]:
    return _Rows(analysis, schedule, resources).lower()


class _Rows:
    def __init__(self, analysis: Analysis, schedule: RowSchedule, resources: Resources) -> None:
        self.analysis, self.schedule, self.resources = analysis, schedule, resources
        self.em = em = Emitter(resources, analysis.problem.settings.expr_simplify)
        self.row_axes = schedule.row_axes(analysis)
        self.kept_axes = tuple(axis for axis in analysis.axes if axis not in self.row_axes)
        self.row = Var("row", extent_of(self.kept_axes))
        self.threads = schedule.row_threads * schedule.rows
        self.groups = ceil_div(self.row.extent, schedule.rows)
        self.active = "active" if schedule.rows > 1 else None
        self.cluster = schedule.blocks if analysis.passes > 1 else 1
        self.states = states_of(analysis, resources)
        self.row_states = [state for state in self.states if state.level is Level.ROW]
        self.column_states = [state for state in self.states if state.level is Level.COLUMN]
        self.is_split = bool(self.row_states) and schedule.blocks > self.cluster
        counts_rows = self.active or schedule.resident or self.is_split or schedule.backwards
        self.rows = resources.size("rows", self.row.extent) if counts_rows else ""
        resources.reach(2 * self.groups * schedule.rows * max(schedule.blocks, schedule.stages))

        outer = em.axis_values(self.row.expr, self.kept_axes)
        lanes = Lanes(analysis, self.row_axes, schedule.vector, schedule.peel, outer)
        unroll = schedule.unroll if schedule.hold == "none" else None
        self.cover = RowCover(
            em, analysis, lanes, outer, schedule.row_threads, unroll, schedule.blocks, has_parts=schedule.blocks > 1
        )
        self.main = self.cover.main
        self.main.unroll_fully = schedule.hold != "shared" or bool(self.column_states)
        self.plans = [(s, works_of(s, self.states, across=False, active=self.active)) for s in self.cover.sweeps]
        self.works = self.plans[0][1]

    def lower(self) -> list[Kernel]:
        em, schedule, analysis = self.em, self.schedule, self.analysis
        em.define("thread", "threadIdx.x" if schedule.rows == 1 else f"threadIdx.x % {schedule.row_threads}")
        block = em.define("block", "blockIdx.x")
        if schedule.blocks > 1:
            parts = (
                "gridDim.x"
                if not self.kept_axes
                else self.resources.size("parts", schedule.blocks, dynamic=self.is_split)
            )
            em.define("part", "block" if not self.kept_axes else f"block % {parts}")
            block = "0" if not self.kept_axes else f"block / {parts}"
        grid = self.groups * schedule.blocks
        if schedule.resident:
            # Every block gets the same number of rows, give or take one.
            grid = ceil_div(self.groups, ceil_div(self.groups, schedule.resident * self.resources.target.sms))
        self._declare_column_sums()
        self.mailboxes = self._open_mailboxes() if self.cluster > 1 else {}
        self.reserved = (
            self.main.reserve_shared(self.works, self.threads, schedule.stages) if schedule.hold == "shared" else {}
        )
        partials: dict[State, Buffer] = {}
        if schedule.resident:
            self._resident_loop()
            partials = self._store_column_sums(grid)
        else:
            self._begin_row(block)
            self._row()
            partials = self._store_row_partials() if self.is_split else {}
        kernels = [self.resources.finish(em.scope.body, grid, self.threads, self.cluster, self._blocks_per_sm())]
        if self.is_split:
            kernels.append(lower_finish(analysis, Level.ROW, self.kept_axes, partials, schedule.blocks, self.resources))
        elif partials:
            axes = (*analysis.piece_axes, *self.row_axes)
            kernels.append(lower_finish(analysis, Level.COLUMN, axes, partials, grid, self.resources))
        return kernels

    def _blocks_per_sm(self) -> int:
        """For the launch bounds. With 0, ptxas may delay loads, or spill, to fit more threads than we need."""
        schedule = self.schedule
        if schedule.resident or schedule.hold_cached:
            return schedule.resident or 1
        # These fit in the 64 registers that half of an SM's threads leave, and ptxas was seen to spill them.
        held_bytes = self.main.walk.count * self.main.lanes.loaded_bytes()
        fits = (schedule.vector == 4 and held_bytes <= 64) or (schedule.peel and self.threads > 256 and held_bytes > 64)
        return self.resources.target.threads_per_sm // 2 // self.threads * (schedule.hold == "registers" and fits)

    def _open_mailboxes(self) -> dict[int, str]:
        """For each pass that feeds reductions, the place where the cluster's states arrive."""
        mailboxes = {}
        with self.em.inside(If("thread == 0")):
            for phase in sorted({state.phase for state in self.row_states}):
                nbytes = self.cluster * sum(state.nbytes for state in self.row_states if state.phase == phase)
                mailboxes[phase] = f"shared_array<unsigned>({self.resources.shared(MAILBOX_BYTES + nbytes)})"
                self.em.add(Do(f"open_mailbox({mailboxes[phase]})"))
        self.em.add(Do("cluster_arrive()"))
        return mailboxes

    def _begin_row(self, group: str) -> None:
        em, schedule, row = self.em, self.schedule, group
        if self.active:
            em.define("turn", f"{group} * {schedule.rows} + int(threadIdx.x / {schedule.row_threads})")
            em.add(Let("const bool", "active", f"turn < {self.rows}"))
            # Spare threads repeat the last row, since shuffles and barriers need them.
            row = f"active ? turn : {self.rows} - 1"
        em.define(self.row, f"{self.rows} - 1 - ({row})" if schedule.backwards else row)
        em.spell_out(self.row, self.kept_axes)
        self.cover.define_bounds()

    def _resident_loop(self) -> None:
        em, stages = self.em, self.schedule.stages
        groups = self.resources.size("groups", self.groups)
        em.define("blocks", "gridDim.x")
        if stages > 1:
            with em.inside(Procedure("prefetch", f"{INDEX} group, int stage")):
                with em.inside(If(f"group < {groups}"), sealed=True):
                    self._begin_row("group")
                    self.main.load_into_shared(self.reserved)
                em.add(Do("commit_copies()"))
            for stage in range(stages - 1):
                em.add(Do(f"prefetch(block{f' + {stage} * blocks' * (stage > 0)}, {stage})"))
        em.add(Let("int", "trip", "0"))
        with em.inside(Stride("group", "block", groups, "blocks"), sealed=not self.kept_axes):
            if stages > 1:
                em.add(Let("const int", "stage", f"trip % {stages}"))
                em.add(Do(f"prefetch(group + {stages - 1} * blocks, (trip + {stages - 1}) % {stages})"))
            self._begin_row("group")
            self._row()
            em.add(Do("++trip"))

    def _row(self) -> None:
        em, schedule, main = self.em, self.schedule, self.main
        if schedule.hold == "shared" and schedule.stages == 1:
            main.load_into_shared(self.reserved)
            em.add(Do("commit_copies()"))
        for sweep, works in self.plans if schedule.hold != "none" else ():
            if schedule.hold == "registers" or sweep is not main:
                sweep.load_into_registers(works, schedule.hold_cached)
                sweep.keep_between(works)
        load_row_operands(main, self.works)
        if schedule.hold == "shared":
            em.add(Do(f"wait_for_copies<{schedule.stages - 1}>()"))
        for state in self.row_states:
            em.add(Declare(state.type, state.name))
        run_passes(em, self.plans, self.states, schedule.hold != "none", self._combine)
        if not self.is_split and (stores := stores_of(self.analysis, Level.ROW, main.places[:1])):
            leads = ["thread == 0", *["part == 0"] * (self.cluster > 1), *["active"] * bool(self.active)]
            with em.inside(If(" && ".join(leads)), sealed=True):
                emit_work(em, None, Work(stores))

    def _combine(self, states: list[State]) -> None:
        em, count = self.em, self.schedule.row_threads
        names, nbytes = ", ".join(state.name for state in states), sum(state.nbytes for state in states)
        if count > WARP:
            size = self.threads // WARP * nbytes
            # Rows take turns at two scratch areas, so that a fast thread cannot overwrite what a slow one still reads.
            offset = self.resources.shared(size * (2 if self.schedule.resident else 1))
            place = f"{offset} + trip % 2 * {size}" if self.schedule.resident else offset
            em.add(Do(f"reduce_row<{count}, {self.threads}>(shared_array<unsigned>({place}), {names})"))
        elif count > 1:
            em.add(Do(f"reduce_row<{count}>({names})"))
        if self.cluster > 1:
            if states[0].phase == min(self.mailboxes):
                em.add(Do("cluster_wait()"))
            em.add(Do(f"reduce_cluster<{self.cluster}>({self.mailboxes[states[0].phase]}, {names})"))
        for state in states:
            em.results |= state.results_of(state.name)

    def _store_row_partials(self) -> dict[State, Buffer]:
        count = self.schedule.blocks * self.row.extent
        partials = {state: self.resources.memory.workspace(count * state.nbytes) for state in self.row_states}
        with self.em.inside(If("thread == 0")):
            for state, buffer in partials.items():
                pointer = self.resources.pointer(buffer, written=True)
                self.em.add(Do(f"store_partial({pointer}, part * {self.rows} + row, {state.name})"))
        return partials

    def _column_sum(self, state: State, piece: int) -> str:
        return f"{state.name}_{piece}" if self.analysis.piece_axes else state.name

    def _declare_column_sums(self) -> None:
        main = self.main
        for state in self.column_states:
            for piece, place in enumerate(main.places):
                name = self._column_sum(state, piece)
                self.em.add(
                    Declare(state.type_for(self.schedule.vector), name + main.slot.replace("u", str(main.walk.count)))
                )
                feed = Feed(name + main.slot, tuple(map(place, state.operands)), across=True, only_if=self.active)
                self.works[-1].feeds.append(feed)

    def _store_column_sums(self, grid: int) -> dict[State, Buffer]:
        em, schedule, main, states = self.em, self.schedule, self.main, self.column_states
        length, vector = main.lanes.extent, schedule.vector
        columns = length * len(main.places)
        self.resources.reach(grid * columns)
        partials = {state: self.resources.memory.workspace(grid * columns * state.nbytes) for state in states}
        if not partials:
            return partials
        em.add(Comment("This block's share of the column sums."))
        shape = f"{schedule.row_threads}, {schedule.rows}, false"
        nbytes = vector * sum(state.nbytes for state in states)
        scratch = column_scratch(self.resources, schedule.row_threads, schedule.rows, nbytes) if self.active else ""
        tests = [f"threadIdx.x < {schedule.row_threads}"] * bool(self.active) + [
            f"i < {main.walk.limit}"
        ] * main.walk.ragged
        with main.each(predicated=False):
            for piece in range(len(main.places)):
                sums = {state: self._column_sum(state, piece) + main.slot for state in states}
                if self.active:
                    em.add(Do(f"reduce_column<{shape}>({scratch}, {', '.join(sums.values())})"))
                    em.add(Do("sync_block()"))
                place = f"block * {columns} + i * {vector}" + f" + {piece * length}" * (piece > 0)
                with em.inside(If(" && ".join(tests))) if tests else nullcontext():
                    for state, buffer in partials.items():
                        pointer = self.resources.pointer(buffer, written=True)
                        em.add(Do(f"store_partial<{vector}>({pointer}, {place}, {sums[state]})"))
        return partials
