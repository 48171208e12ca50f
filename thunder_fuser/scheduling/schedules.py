"""Schedules: the free choices for one kernel. Everything else is derived from them and from the analysis."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

from ..indexing import Var, extent_of
from ..indexing.integers import next_power_of_two
from .analysis import Analysis, Level, demand
from .arguments import VECTOR_BYTES
from .loops.axes import across_axes, tile_axes
from .settings import Override
from .target import WARP, Target

Hold = Literal["none", "registers", "shared"]


def _check_block(threads: int, target: Target) -> None:
    demand(threads % WARP == 0 and threads <= target.max_threads, f"no block has {threads} threads")


def _check_vector(vector: int, extent: int, *, exact: bool) -> None:
    demand(vector == next_power_of_two(vector) <= VECTOR_BYTES, "a vector has 1, 2, 4, 8 or 16 lanes")
    demand(extent % vector == 0 if exact else extent >= vector, f"{vector} lanes do not fit {extent} elements")


@dataclass(frozen=True)
class MapSchedule:
    """The domain as one flat run of vectors; a thread takes `unroll` of them."""

    vector: int
    peel: bool
    threads: int
    unroll: int
    backwards: bool = False  # Start at the end, where the previous kernel left its data in L2.

    def check(self, analysis: Analysis, target: Target) -> None:
        demand(not analysis.reductions(), "a flat map cannot reduce")
        _check_block(self.threads, target)
        _check_vector(self.vector, extent_of(analysis.axes) // (1 + self.peel), exact=False)


@dataclass(frozen=True)
class RowSchedule:
    """Vectors run along the rows. A block takes `rows` rows, or `blocks` blocks share one."""

    inner_axes: int  # How many of the innermost axes make a row where no reduction says so; else 0.
    vector: int
    peel: bool
    row_threads: int
    rows: int
    unroll: int = 1  # Vectors that a thread loads at once, where the row is not held.
    blocks: int = 1  # A cluster if there are several passes; else a second kernel joins their partial results.
    hold: Hold = "none"  # Where the row stays between passes; "none" reads it again.
    hold_cached: bool = False  # Load broadcast operands into registers along with the row, not where they are used.
    resident: int = 0  # If not 0, this many blocks on each SM stride over all the rows.
    stages: int = 1  # With a resident grid and shared memory: rows in flight, the current one included.
    backwards: bool = False

    def row_axes(self, analysis: Analysis) -> tuple[Var, ...]:
        return analysis.reduction_axes if analysis.reductions() else analysis.axes[-self.inner_axes :]

    def check(self, analysis: Analysis, target: Target) -> None:
        threads, extent = self.row_threads, extent_of(self.row_axes(analysis))
        _check_block(threads * self.rows, target)
        _check_vector(self.vector, extent // (1 + self.peel), exact=False)
        demand(
            threads % WARP == 0 or threads == next_power_of_two(threads),
            "a row takes whole warps or an even part of one",
        )
        demand(self.hold in ("none", "registers", "shared"), f"a row cannot be held in {self.hold!r}")
        demand(self.blocks == 1 or (self.rows == 1 and not self.resident), "blocks that share a row take no other")
        demand(analysis.passes == 1 or self.blocks <= target.max_cluster, "the cluster is too large for this card")
        demand(self.stages == 1 or (self.resident and self.hold == "shared"), "stages need resident, shared rows")
        if analysis.reductions(Level.COLUMN):
            demand(self.resident and self.hold != "none" and not self.peel, "column sums need resident, held rows")
            _check_vector(self.vector, extent, exact=True)


@dataclass(frozen=True)
class ColumnSchedule:
    """Vectors run across the rows. A block has `width` x `depth` threads, and `splits` blocks share their rows."""

    vector: int
    width: int
    depth: int
    unroll: int
    splits: int = 1
    hold: bool = False  # In registers between passes.
    backwards: bool = False

    def check(self, analysis: Analysis, target: Target) -> None:
        demand(not analysis.reductions(Level.COLUMN), "a thread's columns cannot be reduced in two directions")
        _check_block(self.width * self.depth, target)
        _check_vector(self.vector, extent_of(across_axes(analysis)), exact=True)
        demand(self.width == next_power_of_two(self.width), "the width must be a power of two")
        demand(self.splits == 1 or analysis.passes == 1, "several passes cannot be split across blocks")


@dataclass(frozen=True)
class TileSchedule:
    """A block turns one square tile in shared memory."""

    vector: int
    threads: int

    @property
    def edge(self) -> int:
        return max(8 * self.vector, WARP)

    def check(self, analysis: Analysis, target: Target) -> None:
        demand(
            not analysis.reductions() and not analysis.piece_axes, "a tile can neither reduce nor be split into pieces"
        )
        _check_block(self.threads, target)
        demand(
            self.threads == next_power_of_two(self.threads) <= self.edge**2 // self.vector, "threads must divide a tile"
        )
        for axes in tile_axes(analysis):
            _check_vector(self.vector, extent_of(axes), exact=True)


Schedule = MapSchedule | RowSchedule | ColumnSchedule | TileSchedule


def overridden(schedule: Schedule, override: Override, analysis: Analysis, target: Target) -> Schedule:
    """`schedule` with other values in some fields. Raises Refused if that is not a valid schedule."""
    fields = dataclasses.asdict(schedule)
    for name, value in override.items():
        demand(name in fields, f"a {type(schedule).__name__} has no field {name!r}, only {', '.join(fields)}")
        demand(type(value) is type(fields[name]), f"{name} takes a {type(fields[name]).__name__}")
        demand(type(value) is not int or value >= (name not in ("resident", "inner_axes")), f"{name} is too small")
    changed = type(schedule)(**{**fields, **override})
    changed.check(analysis, target)
    return changed
