"""Lowers hundreds of independent maps, such as an optimizer's updates, to one kernel with a table of arguments.

Each map is lowered by itself to a device function. Most of those come out equal, since sizes are parameters, so the
kernel holds few. A block looks its part up in the table, and calls that part's function. The table's 8-byte words are:

    the number of parts
    an entry for each part: the end of its blocks, its function, and where its addresses and its constants start
    the constants of each part, and then padding
    the addresses and the scalars of each part, which change with each call
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..indexing import Var
from ..indexing.integers import ceil_div
from ..indexing.sizes import typical
from ..scheduling.analysis import Analysis, demand
from ..scheduling.schedules import MapSchedule
from . import intrinsics
from .builder import Kernel, KernelBuilder
from .kernel_ir.expressions import THREAD_INDEX, Expression, Global, Variable, as_expression, call, select
from .kernel_ir.printer import cuda_source
from .kernel_ir.statements import Function
from .kernel_ir.types import COUNTER, INDEX, VOID, Pointer, Signature, Table
from .kernel_ir.verifier import verify
from .kernel_plan import MAX_GRID, MAX_PARAMETER_BYTES, Constant, Launch, Parameter, Phases
from .lower_map import batches_of, block_number, emit_map, lanes_of
from .row_cover import RowThreads

_MAX_WORDS = MAX_PARAMETER_BYTES // 8
_ENTRY_WORDS = 4


@dataclass(frozen=True)
class _Part:
    kind: int  # Which of the kernel's functions computes it.
    blocks: int
    varying: Sequence[Parameter]
    constants: list[Constant]  # The first is the number of its first block, which is filled in last.
    phases: tuple[Phases, ...]

    @property
    def words(self) -> int:
        return _ENTRY_WORDS + len(self.varying) + len(self.constants)


def lower_map_table(maps: Sequence[tuple[Analysis, MapSchedule]], builder: KernelBuilder) -> list[Kernel]:
    """One launch for each table that the maps fill. The first map's schedule gives the block size and the direction."""
    _, first = maps[0]
    tuning = builder.target.tuning.pointwise
    batches = sum(typical(batches_of(lanes_of(*each), first.threads, each[1])) for each in maps)
    per_block = min(max(batches // (builder.target.sms * tuning.table_blocks_per_sm), 1), tuning.table_batches)
    kinds: dict[str, tuple[int, Function, int]] = {}  # By source: the kind, its function, and its varying parameters.
    parts = []
    for analysis, schedule in maps:
        kernel = _lower_part(analysis, schedule, first, per_block, builder.another(builder.name))
        varying = [x for x in kernel.launch.parameters if not isinstance(x, Constant)]
        constants = [x for x in kernel.launch.parameters if isinstance(x, Constant)]
        kind, *_ = kinds.setdefault(cuda_source([kernel.function]), (len(kinds), kernel.function, len(varying)))
        parts.append(_Part(kind, kernel.launch.grid, varying, constants, kernel.launch.phases))
    tables = list(_tables(parts))
    words = max(1 + sum(part.words for part in table) for table in tables)
    function = _dispatcher(builder, words, first, list(kinds.values()))
    return [Kernel(function, _launch(function, table, words)) for table in tables]


def _lower_part(
    analysis: Analysis, schedule: MapSchedule, first: MapSchedule, per_block: int, builder: KernelBuilder
) -> Kernel:
    """A block takes several batches, so that it pays once for the search and for any work on scalars."""
    first_block, lanes = builder.size("first_block", 0), lanes_of(analysis, schedule)
    part = Var("part", batches_of(lanes, first.threads, schedule))
    step, count = builder.size("batches_per_block", per_block), builder.size("batches", part.extent)
    builder.widen_index(part.extent + per_block)
    thread = builder.define("thread", THREAD_INDEX)
    block = builder.define("block", block_number(first)) - first_block
    start = builder.define("start", block * step)
    stop = builder.define("stop", select(start + step < count, start + step, count))
    with builder.strided_loop("part", start, stop, as_expression(1)) as batch:
        builder.bind(part, batch)
        emit_map(builder, analysis, schedule, lanes, RowThreads(first.threads, thread, part, cover_any_row=True))
    return builder.finish(ceil_div(part.extent, per_block), first.threads, block=block)


def _tables(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    table: list[_Part] = []
    words = 1
    for part in parts:
        if words + part.words > _MAX_WORDS:
            yield table
            table, words = [], 1
        table.append(part)
        words += part.words
    yield table


def _dispatcher(
    builder: KernelBuilder, words: int, first: MapSchedule, kinds: Sequence[tuple[int, Function, int]]
) -> Function:
    table = Variable(Table(words), "table")
    entry = builder.define("entry", intrinsics.find_entry(table, block_number(first), _ENTRY_WORDS), COUNTER)
    kind, varying, constants = (
        builder.define(name, intrinsics.word(table, entry + at, COUNTER), COUNTER)
        for at, name in enumerate(("kind", "varying", "constants"), 1)
    )
    callees = []
    for number, function, varying_count in kinds:
        callees.append(callee := replace(function, name=f"{function.name}_{number}"))
        arguments: list[Expression] = []
        for at, parameter in enumerate(callee.parameters):
            position = varying + at if at < varying_count else constants + (at - varying_count)
            if isinstance(parameter.type, Pointer):
                arguments.append(intrinsics.address(table, position, parameter.type))
            else:
                stored = callee.index_type if parameter.type is INDEX else parameter.type
                arguments.append(intrinsics.word(table, position, stored))
        signature = Signature(tuple(argument.type for argument in arguments), VOID)
        with builder.when(kind.equals(number) if len(kinds) > 1 else None):
            builder.run(call(Global(signature, callee.name), *arguments))
    function = Function(
        builder.name, (table,), frozenset(), builder.scope.body, COUNTER, first.threads, callees=tuple(callees)
    )
    verify(function)
    return function


def _launch(function: Function, parts: Sequence[_Part], words: int) -> Launch:
    entries: list[int] = [len(parts)]
    constants: list[Parameter] = []
    varying: list[Parameter] = []
    first_constant, first_varying = 1 + _ENTRY_WORDS * len(parts), words - sum(len(part.varying) for part in parts)
    grid = 0
    for part in parts:
        entries += grid + part.blocks, part.kind, first_varying + len(varying), first_constant + len(constants)
        constants += replace(part.constants[0], value=grid), *part.constants[1:]
        varying += part.varying
        grid += part.blocks
    demand(grid <= MAX_GRID, f"no grid has {grid} blocks")
    padding = [Constant(0, torch.int32)] * (first_varying - first_constant - len(constants))
    parameters = (*(Constant(number, torch.int32) for number in entries), *constants, *padding, *varying)
    phases = tuple(each for part in parts for each in part.phases)
    return Launch(function.name, grid, function.threads, 0, 1, parameters, is_table=True, phases=phases)
