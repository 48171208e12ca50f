"""Lowers a TileSchedule: operands that lie the other way go through shared memory, and the rest is pointwise."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..indexing import Expr, Var, extent_of, unravel
from ..indexing.integers import ceil_div
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.axes import tile_axes
from ..scheduling.loops.lanes import Lanes
from ..scheduling.loops.terms import Substitution, Term, topological_order
from ..scheduling.schedules import TileSchedule
from .emitter import Emitter, vector_access_of
from .expressions import STORED_TYPES
from .kernel_ir import Comment, Declare, Do, If, Kernel, Let, Repeat
from .resources import Resources
from .work import Work, emit_work, stores_of


def lower_tile(analysis: Analysis, schedule: TileSchedule, resources: Resources) -> list[Kernel]:
    return [_Tile(analysis, schedule, resources).lower()]


class _Side:
    """One way through a tile: vectors run along `along`, and each line is one combination of `lines`."""

    def __init__(self, analysis: Analysis, along: tuple[Var, ...], lines: tuple[Var, ...], vector: int) -> None:
        self.lanes, self.line = Lanes(analysis, along, vector), Var("line", extent_of(lines))
        self.values = self.lanes.values | unravel(self.line.expr, lines)


class _Tile:
    def __init__(self, analysis: Analysis, schedule: TileSchedule, resources: Resources) -> None:
        self.analysis, self.schedule, self.resources = analysis, schedule, resources
        self.em = Emitter(resources, simplify=True)
        self.written, self.read = tile_axes(analysis)
        self.per_line = schedule.edge // schedule.vector
        self.count = schedule.edge * self.per_line // schedule.threads

    def lower(self) -> Kernel:
        em, analysis, edge, vector = self.em, self.analysis, self.schedule.edge, self.schedule.vector
        others = [axis for axis in analysis.axes if axis not in (*self.written, *self.read)]
        rows, columns = (Var("tile", ceil_div(extent_of(axes), edge)) for axes in (self.read, self.written))
        block = Var("block", extent_of([*others, rows, columns]))
        outer = unravel(block.expr, [*others, rows, columns])
        self.resources.reach(block.extent * edge * edge)
        em.define("thread", "threadIdx.x")
        em.define(block, "blockIdx.x")
        tile_row, tile_column = outer.pop(rows), outer.pop(columns)
        reading = _Side(analysis, self.read, self.written, vector)
        writing = _Side(analysis, self.written, self.read, vector)

        transposed = self._transposed_loads(reading, Substitution(analysis.body.terms, outer | reading.values))
        tiles = {load: self._declare_tile(load) for load in transposed}
        at, position = "at + e" if writing.lanes.lane else "at", [writing.line.expr, writing.lanes.element]
        fixed = {
            load: analysis.body.terms.named(f"{tile}.get({at}, local_line)", load.dtype, position)
            for load, tile in tiles.items()
        }
        work = Work(stores_of(analysis, Level.FULL, [Substitution(analysis.body.terms, outer | writing.values, fixed)]))

        em.add(Comment("Every load starts before the first one is needed."))
        staged = self._load(reading, tile_column, tile_row, list(transposed.values()))
        streamed = {access.node for access in analysis.streams}
        straight = [
            t for t in topological_order(work.terms) if t.op == "load" and t.detail.node in streamed and not t.args
        ]
        held = self._load(writing, tile_row, tile_column, straight)
        with self._each(reading, tile_column, tile_row):
            for load, tile in tiles.items():
                em.add(Do(f"{tile}.put(local_line, at, {staged[transposed[load]][0]})"))
        em.add(Do("sync_block()"))
        with self._each(writing, tile_row, tile_column):
            em.scope.known.update({term: f"{vector}[{place}]" for term, (vector, place) in held.items()})
            emit_work(em, writing.lanes, work)
        return self.resources.finish(em.scope.body, block.extent, self.schedule.threads)

    def _transposed_loads(self, reading: _Side, place: Substitution) -> dict[Term, Term]:
        """The loads that are contiguous along the read axes only, each with its form on that side."""
        transposed = {}
        for term in topological_order(self.analysis.body.values.values()):
            if term.op == "load" and not term.args and term.detail in self.analysis.streams:
                steps = term.detail.offset.coefficient(self.read[-1]), term.detail.offset.coefficient(self.written[-1])
                fit = vector_access_of(reading.lanes, moved := place(term))
                if steps[0] == 1 and steps[1] not in (0, 1) and fit and fit[0].width == self.schedule.vector:
                    transposed[term] = moved
        return transposed

    def _declare_tile(self, load: Term) -> str:
        edge, element, name = self.schedule.edge, STORED_TYPES[load.dtype], self.resources.name("tile")
        memory = f"{{shared_array<{element}>({self.resources.shared(edge * edge * load.dtype.itemsize)})}}"
        self.em.add(Let(f"const Tile<{element}, {edge}, {self.schedule.vector}>", name, memory))
        return name

    def _load(self, side: _Side, tile_line: Expr, tile_at: Expr, loads: list[Term]) -> dict[Term, tuple[str, str]]:
        """Brings `loads` into registers. For each, its vector and a lane's place in that."""
        em = self.em
        fits = {load: fit for load in loads if (fit := vector_access_of(side.lanes, load))}
        names = {vector_access: "" for vector_access, _ in fits.values()}
        for vector_access in names:
            names[vector_access] = self.resources.name("held")
            em.add(
                Declare(
                    f"Packed<{STORED_TYPES[vector_access.node.dtype]}, {vector_access.width}>",
                    f"{names[vector_access]}[{self.count}]",
                )
            )
        if names:
            with self._each(side, tile_line, tile_at):
                for vector_access, name in names.items():
                    em.add(Do(f"{name}[u] = {em.load_vector_access(vector_access)}"))
        return {load: (f"{names[vector_access]}[u]", repr(place)) for load, (vector_access, place) in fits.items()}

    @contextmanager
    def _each(self, side: _Side, tile_line: Expr, tile_at: Expr) -> Iterator[None]:
        em, edge, per_line = self.em, self.schedule.edge, self.per_line
        with em.inside(Repeat("u", self.count, self.count)):
            em.define("local_line", f"thread / {per_line} + u * {self.schedule.threads // per_line}")
            em.define("at", f"thread % {per_line} * {self.schedule.vector}")
            em.define("line", f"{em.index(tile_line * edge)} + local_line")
            em.define("i", f"{em.index(tile_at * per_line)} + thread % {per_line}")
            with em.inside(If(f"line < {side.line.extent} && i < {side.lanes.count}")):
                em.scope.variables |= {side.line, side.lanes.position}
                yield
