"""Replaces a product, and all that reads its result, by one chunk after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...builder import ProgramBuilder
from ...dataflow import needed, symbols_of
from ...statements import Call, Op, Product, Program, Statement, Value
from ..dead_code import remove_dead_code
from . import calls
from .chunk import Chunk, add_call
from .logits import End, LogitsFlow, Readers
from .rows import require
from .sizing import Bounds
from .surroundings import Surroundings


def in_chunks(program: Program, product: Product, bounds: Bounds) -> Program:
    """The product and its readers have to be in one direction."""
    flow = LogitsFlow(product, Readers(program))
    around = Surroundings(program, flow)
    chunks: list[Chunk] = []
    for start, stop in bounds:
        chunks.append(Chunk(around, start, stop, chunks[-1] if chunks else None))
    joining = around.new_builder()
    for end in flow.ends:
        joining.source = end.source
        _join(joining, flow, end, [chunk.parts[end] for chunk in chunks])
        joining.name_last(end.results[0])
    loop = [*around.builder.statements, *(s for chunk in chunks for s in chunk.statements), *joining.statements]

    # The loop takes the product's place. What it needs from further on, such as the shifted labels, moves before it.
    position = program.statements.index(product)
    later = [statement for statement in program.statements[position:] if statement not in flow.ends]
    moved = needed(later, (value for statement in loop for value in statement.inputs))
    require(all(_can_move(statement, program, around) for statement in moved), "the loss waits for an effect")
    staying = [statement for statement in later if statement not in moved]
    return remove_dead_code(program.with_statements([*program.statements[:position], *moved, *loop, *staying]))


def _can_move(statement: Statement, program: Program, around: Surroundings) -> bool:
    if statement.has_effects or (isinstance(statement, Call) and not statement.is_pure):
        return False
    is_written = any(map(around.storage.is_written, statement.inputs))
    return not is_written and symbols_of(statement, program).isdisjoint(program.counts)


def _join(b: ProgramBuilder, flow: LogitsFlow, end: Statement, parts: Sequence[Value]) -> Value:
    """It ends in an op that makes what `end` did."""
    kind, (result,) = flow.ends[end], end.results
    if kind is End.CLASS_PRODUCT:
        if (total := parts[-1]).dtype == result.dtype:
            return b.reshape(total, shape=result.shape)
        return b.cast(total, dtype=result.dtype)
    joined = replace(parts[0], shape=(sum(part.shape[0] for part in parts), *parts[0].shape[1:]))
    add_call(b, calls.join_chunks, parts, [joined])
    if kind is End.ROW_PRODUCT:
        return b.reshape(joined, shape=result.shape)
    if kind is End.CLASS_SUM:
        return b.reshape(b.sum(b.reshape(joined, shape=(len(parts), result.numel)), axes=(0,)), shape=result.shape)
    assert isinstance(end, Op)
    wide = end.inputs[0]
    rows = flow.wide[wide]
    for cut in rows.cuts:
        whole = b.reshape(joined, shape=cut.shape)
        joined = b.slice(whole, start=cut.start, stop=cut.stop, step=(1,) * len(cut.shape))
    if kind is End.ROW_NUMBER:
        return b.clone(b.reshape(joined, shape=result.shape))  # It may be returned, and eager's has no gaps.
    return b.sum(b.reshape(joined, shape=rows.with_one_class(wide.shape)), axes=end.attrs["axes"])
