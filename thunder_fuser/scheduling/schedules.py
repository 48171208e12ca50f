"""Schedules: the free choices for one kernel. Everything else is derived from them and from the analysis."""

from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from ..indexing import Var, extent_of
from ..indexing.integers import next_power_of_two
from ..ir import Node
from .analysis import Analysis, Level, demand
from .arguments import VECTOR_BYTES
from .loops.axes import across_axes, tile_axes
from .settings import Override
from .target import WARP, Target

Hold = Literal["none", "registers", "shared"]


def shares_results(analysis: Analysis) -> bool:
    """Whether the threads on a row need each other's results before the kernel ends."""
    return analysis.passes > 1 or bool(analysis.scans)


def _check_block(threads: int, target: Target) -> None:
    demand(threads % WARP == 0 and threads <= target.max_threads, f"no block has {threads} threads")


def _is_power_of_two(number: int) -> bool:
    return number == next_power_of_two(number)


def _check_vector(vector: int, extent: int, *, peel: bool = False) -> None:
    """At least one vector has to fit. Peeling can take up to a vector's length away."""
    demand(_is_power_of_two(vector) and vector <= VECTOR_BYTES, "a vector has 1, 2, 4, 8 or 16 lanes")
    usable = extent // 2 if peel else extent
    demand((vector == 1 and not peel) or usable >= vector, f"{vector} lanes do not fit {usable} elements")


def _check_whole_vectors(vector: int, extent: int) -> None:
    _check_vector(vector, extent)
    demand(extent % vector == 0, f"{vector} lanes do not fit {extent} elements")


def threads_on_chunk(chunk_sum: Node, vector: int) -> int:
    return chunk_sum.args[0].shape[-1] // vector


def _check_chunks(analysis: Analysis, vector: int, side_by_side: int, *, is_held: bool) -> None:
    demand(is_held, "sums of neighbours need held rows, with vectors along the innermost axis")
    for unit in analysis.reductions(Level.CHUNK):
        threads = threads_on_chunk(unit, vector)
        demand(0 < threads <= WARP and side_by_side % threads == 0, "a sum of neighbours has to lie within a warp")


@dataclass(frozen=True)
class MapSchedule:
    """The domain is one flat run of vectors, and a thread takes `unroll` of them."""

    vector: int  # The lanes of a vector.
    peel: bool  # Take single elements up to the first aligned address, and vectors from there on.
    threads: int
    unroll: int
    backwards: bool = False  # Start at the end, where the previous kernel left its data in L2.

    def check(self, analysis: Analysis, target: Target) -> None:
        demand(not analysis.reductions(), "a flat map cannot reduce")
        demand(not analysis.scans, "a flat map cannot scan")
        _check_block(self.threads, target)
        _check_vector(self.vector, extent_of(analysis.axes), peel=self.peel)


@dataclass(frozen=True)
class RowMapping:
    """What both schedules by rows say: vectors run along the rows, and a block takes `rows` rows at a time."""

    inner_axes: int  # Without a reduction, so many of the innermost axes make a row. With one, this is 0.
    vector: int
    peel: bool
    row_threads: int  # The threads of a block that are on one row.
    rows: int
    unroll: int = 1  # The vectors that a thread loads at once, if the row is not held.
    _: KW_ONLY
    hold: Hold = "none"  # Where the row stays between passes. With "none", each pass reads it again.
    hold_cached: bool = False  # Load broadcast operands into registers along with the row, not where they are used.
    lookahead: int = 0  # A block asks L2 for the rows of the group, or a resident block's trip, this much later.
    backwards: bool = False

    @property
    def threads(self) -> int:
        return self.row_threads * self.rows

    def row_axes(self, analysis: Analysis) -> tuple[Var, ...]:
        return analysis.reduction_axes if analysis.has_rows else analysis.axes[-self.inner_axes :]

    def check(self, analysis: Analysis, target: Target) -> None:
        _check_block(self.threads, target)
        _check_vector(self.vector, extent_of(self.row_axes(analysis)), peel=self.peel)
        fits_warps = self.row_threads % WARP == 0 or _is_power_of_two(self.row_threads)
        demand(fits_warps, "a row takes whole warps or an even part of one")
        demand(self.hold in get_args(Hold), f"a row cannot be held in {self.hold!r}")
        if analysis.reductions(Level.CHUNK):
            _check_whole_vectors(self.vector, extent_of(analysis.reduction_axes))
            is_plain = self.hold != "none" and not self.peel and analysis.rows_are_contiguous
            _check_chunks(analysis, self.vector, self.row_threads, is_held=is_plain)
        if analysis.scans:
            demand(self.hold != "shared", "a scan holds its rows in registers, or not at all")


@dataclass(frozen=True)
class RowSchedule(RowMapping):
    """Each block takes one group of rows, or `blocks` blocks share one row."""

    blocks: int = 1  # If they share results they are a cluster. Else a second kernel joins their partial results.

    def check(self, analysis: Analysis, target: Target) -> None:
        super().check(analysis, target)
        demand(self.blocks == 1 or self.rows == 1, "blocks that share a row take no other")
        demand(
            not shares_results(analysis) or self.blocks <= target.max_cluster, "the cluster is too large for this card"
        )
        demand(not analysis.scans or self.blocks == 1 or self.hold != "none", "blocks that share a scan must hold it")
        demand(not analysis.reductions(Level.COLUMN), "column sums need resident, held rows")


@dataclass(frozen=True, kw_only=True)
class ResidentRowSchedule(RowMapping):
    """A grid that fits on the card at once strides over the rows. So it can sum their columns too."""

    resident: int  # The blocks on each SM.
    stages: int = 1  # The groups of rows that a block has in shared memory or on their way, with the current one.
    blocks: int = 1  # So many blocks of a cluster share each row.

    def check(self, analysis: Analysis, target: Target) -> None:
        super().check(analysis, target)
        demand(not analysis.scans, "a resident grid cannot scan")
        demand(not analysis.reductions(Level.CHUNK), "a resident grid cannot sum neighbours")
        if self.blocks > 1:
            demand(self.rows == 1, "blocks that share a row take no other")
            demand(self.blocks <= target.max_cluster, "the cluster is too large for this card")
            demand(self.row_threads > WARP, "a resident cluster needs a barrier in each block, and so several warps")
        demand(self.stages == 1 or self.hold == "shared", "stages need resident, shared rows")
        if analysis.reductions(Level.COLUMN):
            demand(self.hold != "none" and not self.peel, "column sums need resident, held rows")
            _check_whole_vectors(self.vector, extent_of(self.row_axes(analysis)))


@dataclass(frozen=True)
class ColumnSchedule:
    """Vectors run across the rows. A block has `width` x `depth` threads, and `splits` blocks share their rows."""

    vector: int
    width: int
    depth: int
    unroll: int  # The vectors that a thread loads at once, if they are not held.
    splits: int = 1
    hold: bool = False  # Keep the operands in registers between passes.
    backwards: bool = False

    def check(self, analysis: Analysis, target: Target) -> None:
        demand(not analysis.reductions(Level.COLUMN), "a thread's columns cannot be reduced in two directions")
        _check_block(self.width * self.depth, target)
        _check_whole_vectors(self.vector, extent_of(across_axes(analysis)))
        if analysis.reductions(Level.CHUNK):
            _check_chunks(analysis, self.vector, self.width, is_held=self.hold and not analysis.rows_are_contiguous)
        demand(_is_power_of_two(self.width), "the width must be a power of two")
        demand(
            self.splits == 1 or not shares_results(analysis), "scans or several passes cannot be split across blocks"
        )


@dataclass(frozen=True)
class TileSchedule:
    """A block transposes one square tile in shared memory."""

    vector: int
    threads: int

    @property
    def edge(self) -> int:
        return max(8 * self.vector, WARP)

    def check(self, analysis: Analysis, target: Target) -> None:
        is_plain = not analysis.has_rows and not analysis.piece_axes
        demand(is_plain, "a tile can neither reduce nor be split into pieces")
        _check_block(self.threads, target)
        vectors = self.edge**2 // self.vector
        demand(_is_power_of_two(self.threads) and self.threads <= vectors, "threads must divide a tile")
        for axes in tile_axes(analysis):
            _check_whole_vectors(self.vector, extent_of(axes))


Schedule = MapSchedule | RowSchedule | ResidentRowSchedule | ColumnSchedule | TileSchedule

# An override may give the fields of both schedules by rows, as stored repros do, and `resident` chooses between them.
# These are the values with which a field that the chosen one lacks has no effect.
_NEUTRAL_ROW_FIELDS = {"blocks": 1, "resident": 0, "stages": 1}
_MAY_BE_ZERO = ("inner_axes", "resident", "lookahead")


def overridden(schedule: Schedule, override: Override, analysis: Analysis, target: Target) -> Schedule:
    """`schedule` with other values in some fields. Raises Refused if that is not a valid schedule."""
    fields = dataclasses.asdict(schedule)
    if isinstance(schedule, RowMapping):
        fields = _NEUTRAL_ROW_FIELDS | fields
    for name, value in override.items():
        demand(name in fields, f"a {type(schedule).__name__} has no field {name!r}, only {', '.join(fields)}")
        demand(type(value) is type(fields[name]), f"{name} takes a {type(fields[name]).__name__}")
        if type(value) is int:
            demand(value >= (0 if name in _MAY_BE_ZERO else 1), f"{name} is too small")
    fields |= override
    changed = (
        _by_rows(fields, override, was_resident=isinstance(schedule, ResidentRowSchedule))
        if isinstance(schedule, RowMapping)
        else type(schedule)(**fields)
    )
    changed.check(analysis, target)
    return changed


def _by_rows(fields: dict[str, Any], override: Override, *, was_resident: bool) -> RowSchedule | ResidentRowSchedule:
    """Of the fields that the chosen schedule lacks, only those that `override` gives have to be neutral."""
    shared = {name: value for name, value in fields.items() if name not in _NEUTRAL_ROW_FIELDS}
    if fields["resident"]:
        blocks = fields["blocks"] if was_resident or "blocks" in override else 1
        return ResidentRowSchedule(**shared, resident=fields["resident"], stages=fields["stages"], blocks=blocks)
    demand(override.get("stages", 1) == 1, "stages need resident, shared rows")
    return RowSchedule(**shared, blocks=fields["blocks"])
