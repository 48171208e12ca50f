"""Lowers a TileSchedule: transposed operands go through shared memory, and the rest is pointwise.

out = a + b.T      ->      for each line of b:    tile0.put(line, load(b))
                           sync_block()
                           for each line of out:  store(out, load(a) + a column of tile0)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..indexing import Expr, Var, extent_of, unravel
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.axes import tile_axes
from ..scheduling.loops.lanes import Lanes
from ..scheduling.loops.terms import Substitution, Term, topological_order
from ..scheduling.schedules import TileSchedule
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .emitter import load_vector, packed_type_of, vector_access_of
from .indices import index_expression, placeholder
from .kernel_ir.expressions import BLOCK_INDEX, THREAD_INDEX, Aggregate, Expression, Variable
from .kernel_ir.statements import Comment
from .kernel_ir.types import Array, Tile, stored_type
from .phases import LOADS, pass_phase
from .work import Work, emit_work, stores_of


@dataclass(frozen=True)
class _Side:
    """One of the two directions through a tile: that in which it is read, or that in which the results are written."""

    lanes: Lanes  # These run along a line.
    line: Var
    axis_values: dict[Var, Expr]
    line_tile: Expr  # The tile's number in the direction in which the lines follow each other.
    lane_tile: Expr  # The tile's number along a line.


def lower_tile(analysis: Analysis, schedule: TileSchedule, builder: KernelBuilder) -> list[Kernel]:
    written_axes, read_axes = tile_axes(analysis)
    other_axes = [axis for axis in analysis.axes if axis not in (*written_axes, *read_axes)]
    read_tiles, written_tiles = (Var("tile", ceil_div(extent_of(a), schedule.edge)) for a in (read_axes, written_axes))
    block = Var("block", extent_of([*other_axes, read_tiles, written_tiles]))
    outer = unravel(block.expr, [*other_axes, read_tiles, written_tiles])
    read_tile, written_tile = outer.pop(read_tiles), outer.pop(written_tiles)

    def side(lane_axes: Sequence[Var], line_axes: Sequence[Var], line_tile: Expr, lane_tile: Expr) -> _Side:
        lanes, line = Lanes(analysis, lane_axes, schedule.vector), Var("line", extent_of(line_axes))
        return _Side(lanes, line, outer | lanes.values | unravel(line.expr, line_axes), line_tile, lane_tile)

    reading = side(read_axes, written_axes, written_tile, read_tile)
    writing = side(written_axes, read_axes, read_tile, written_tile)
    builder.widen_index(block.extent * schedule.edge**2)
    threads = _TileThreads(builder, schedule, builder.define("thread", THREAD_INDEX))
    builder.define_index(block, BLOCK_INDEX)

    transposed = _transposed_loads(analysis, reading, writing)
    tiles = {load: _declare_tile(builder, schedule, load) for load in transposed}
    from_tiles = {load: _read_from_tile(analysis, threads, writing, load, tile) for load, tile in tiles.items()}
    work = Work(stores_of(analysis, Level.FULL, [Substitution(analysis.body.terms, writing.axis_values, from_tiles)]))
    streamed = {access.node for access in analysis.streams}
    direct = [t for t in topological_order(work.terms) if t.op == "load" and t.detail.node in streamed and not t.args]

    builder.add(Comment("Every load starts before the first one is needed."))
    with builder.phase(LOADS):
        for_tiles = threads.load_into_registers(reading, list(transposed.values()))
        held = threads.load_into_registers(writing, direct)
        with threads.each_vector(reading):
            line, at = builder.value_of(threads.local_line), builder.value_of(threads.at)
            for load, tile in tiles.items():
                vector, _ = for_tiles[transposed[load]]
                builder.run(intrinsics.tile_put(tile, line, at, builder.resolve(vector)))
    with builder.phase("barrier"):
        builder.run(intrinsics.sync_block())
    with builder.phase(pass_phase(0)), threads.each_vector(writing):
        for load, (vector, place) in held.items():
            builder.scope.known[load] = vector[index_expression(place)]
        emit_work(builder, writing.lanes, work)
    return [builder.finish(block.extent, schedule.threads)]


class _TileThreads:
    """How a block's threads cover a tile, which is the same on both sides."""

    def __init__(self, builder: KernelBuilder, schedule: TileSchedule, thread: Expression) -> None:
        self._builder, self._schedule, self._thread = builder, schedule, thread
        self._per_line = schedule.edge // schedule.vector  # Vectors in a line, and so threads on it.
        self._slot = Var("u", schedule.edge * self._per_line // schedule.threads)
        self.local_line = Var("local_line", schedule.edge)  # The line within the tile.
        self.at = Var("at", schedule.edge)  # Where the thread's vector begins in that line.

    @contextmanager
    def each_vector(self, side: _Side) -> Iterator[None]:
        """Opens the loop over the thread's vectors, without those that lie beyond the tensor."""
        builder, schedule, thread, per_line = self._builder, self._schedule, self._thread, self._per_line
        with builder.unrolled_loop(self._slot) as slot:
            lines_per_slot = schedule.threads // per_line
            local_line = builder.define_index(self.local_line, thread // per_line + slot * lines_per_slot)
            builder.define_index(self.at, thread % per_line * schedule.vector)
            line = builder.define("line", builder.index(side.line_tile * schedule.edge) + local_line)
            position = builder.define("i", builder.index(side.lane_tile * per_line) + thread % per_line)
            lines, vectors = (builder.size("", n, dynamic=False) for n in (side.line.extent, side.lanes.count))
            with builder.when(line < lines, position < vectors):
                builder.bind(side.line, line)
                builder.bind(side.lanes.position, position)
                yield

    def load_into_registers(self, side: _Side, loads: Sequence[Term]) -> dict[Term, tuple[Expression, Expr]]:
        """For each load that is a vector access: the current slot's vector, and a lane's place in it."""
        builder = self._builder
        accesses = {load: found for load in loads if (found := vector_access_of(side.lanes, load))}
        vectors = {}
        for access in dict.fromkeys(access for access, _ in accesses.values()):
            array = builder.declare("held", Array(packed_type_of(access), self._slot.extent))
            vectors[access] = array[placeholder(self._slot)]
        if vectors:
            with self.each_vector(side):
                for access, vector in vectors.items():
                    builder.assign(builder.resolve(vector), load_vector(builder, access))
        return {load: (vectors[access], place) for load, (access, place) in accesses.items()}


def _transposed_loads(analysis: Analysis, reading: _Side, writing: _Side) -> dict[Term, Term]:
    """The streamed loads that are contiguous on the reading side only, each with its form on that side."""
    on_reading_side = Substitution(analysis.body.terms, reading.axis_values)
    transposed = {}
    for term in topological_order(analysis.body.values.values()):
        if term.op == "load" and not term.args and term.detail in analysis.streams:
            read_step, written_step = (term.detail.offset.coefficient(s.lanes.axes[-1]) for s in (reading, writing))
            found = vector_access_of(reading.lanes, moved := on_reading_side(term))
            if read_step == 1 and written_step not in (0, 1) and found and found[0].width == reading.lanes.vector:
                transposed[term] = moved
    return transposed


def _declare_tile(builder: KernelBuilder, schedule: TileSchedule, load: Term) -> Variable:
    element = stored_type(load.dtype)
    memory = intrinsics.shared_array(element, builder.allocate_shared(schedule.edge**2 * element.nbytes))
    return builder.temporary("tile", Aggregate(Tile(element, schedule.edge, schedule.vector), (memory,)))


def _read_from_tile(analysis: Analysis, threads: _TileThreads, writing: _Side, load: Term, tile: Variable) -> Term:
    """The term that replaces `load` on the writing side, where lines and positions in a line have changed places."""
    lane = writing.lanes.lane
    line = placeholder(threads.at) + placeholder(lane) if lane else placeholder(threads.at)
    value = intrinsics.tile_get(tile, line, placeholder(threads.local_line))
    return analysis.body.terms.named(value, load.dtype, [writing.line.expr, writing.lanes.element])
