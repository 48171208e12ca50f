"""Calls of the prelude's functions, each with its signature. The headers in `prelude/` say what they do.

The elementwise functions are not here, since the op table names them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .kernel_ir.expressions import Call, Expression, Global, Member, Operand, TemplateArgument, call
from .kernel_ir.types import (
    BOOL,
    COUNTER,
    FLOAT,
    INDEX,
    INT64,
    UINT8,
    UNSIGNED,
    VOID,
    Accumulator,
    Each,
    Packed,
    Pointer,
    ScalarType,
    Signature,
    Tile,
    Type,
    Vec,
    unpacked,
)

# An access has no shape for one element, (width,) for an aligned vector, and else (width, alignment in elements).
AccessShape = tuple[int, ...]
# The type of a parameter, and the argument that is passed for it.
_Argument = tuple[Type, Operand]

_SCRATCH = Pointer(UNSIGNED)
_PARTIALS = Pointer(UINT8)


def _function(name: str, result: Type, *arguments: _Argument, template: Sequence[TemplateArgument] = ()) -> Call:
    signature = Signature(tuple(type for type, _ in arguments), result)
    return call(Global(signature, name), *(value for _, value in arguments), template=template)


def _method(owner: Expression, name: str, result: Type, *arguments: _Argument) -> Call:
    signature = Signature(tuple(type for type, _ in arguments), result)
    return call(Member(signature, owner, name), *(value for _, value in arguments))


def _as_given(*values: Expression) -> list[_Argument]:
    """Arguments of a template, whose parameters take whatever types they have."""
    return [(value.type, value) for value in values]


# ---- numbers.cuh


def infinity() -> Call:
    return _function("infinity", FLOAT)


def not_a_number() -> Call:
    return _function("not_a_number", FLOAT)


def lowest(type: ScalarType) -> Call:
    return _function("lowest", type, template=[type])


def round_to(storage: ScalarType, value: Expression) -> Call:
    return _function(f"round_{storage.name}", FLOAT, (FLOAT, value))


def in_bfloat16(op: str, a: Expression, b: Expression) -> Call:
    return _function(f"{op}_bf16", FLOAT, (FLOAT, a), (FLOAT, b))


def approx_falling_logistic(x: Expression) -> Call:
    return _function("approx_falling_logistic", FLOAT, (FLOAT, x))


def coarse_tanh(x: Expression) -> Call:
    return _function("coarse_tanh", FLOAT, (FLOAT, x))


def checked_index(position: Expression, extent: Expression, failed: Expression) -> Call:
    return _function("checked_index", INDEX, (INT64, position), (INDEX, extent), (BOOL, failed), template=[INDEX])


def clamped_index(position: Expression, extent: Expression) -> Call:
    return _function("clamped_index", INDEX, (INT64, position), (INDEX, extent), template=[INDEX])


# ---- division.cuh


def _division(name: str, dividend: Expression, divisor: Expression, reciprocal: Expression) -> Call:
    return _function(name, INDEX, (INDEX, dividend), (INDEX, divisor), (INT64, reciprocal), template=[INDEX])


quotient, modulo = partial(_division, "quotient"), partial(_division, "modulo")


# ---- random.cuh


def uniform(seed: Expression, offset: Expression, element: Expression, width: int | None = None) -> Call:
    """With `width`, a vector of the numbers from `element` on."""
    arguments = (INT64, seed), (INT64, offset), (INDEX, element)
    if width is None:
        return _function("uniform", FLOAT, *arguments)
    return _function("uniform", Vec(FLOAT, width), *arguments, template=[width])


# ---- vectors.cuh


def _element(pointer: Expression) -> ScalarType:
    assert isinstance(pointer.type, Pointer) and isinstance(pointer.type.element, ScalarType)
    return pointer.type.element


def load(pointer: Expression, offset: Expression, shape: AccessShape, predicate: Expression | None) -> Call:
    """Gives zeros where `predicate` does not hold."""
    result = Packed(_element(pointer), shape[0]) if shape else unpacked(_element(pointer))
    address = (pointer.type, pointer), (INDEX, offset)
    if predicate is None:
        return _function("load", result, *address, template=shape)
    return _function("load_if", result, (BOOL, predicate), *address, template=shape)


def load_async(
    slot: Expression, pointer: Expression, offset: Expression, shape: AccessShape, predicate: Expression | None
) -> Call:
    arguments = (Packed(_element(pointer), shape[0]), slot), (pointer.type, pointer), (INDEX, offset)
    if predicate is None:
        return _function("load_async", VOID, *arguments, template=shape)
    return _function("load_async_if", VOID, (BOOL, predicate), *arguments, template=shape)


def prefetch_to_l2(pointer: Expression, offset: Expression) -> Call:
    return _function("prefetch_to_l2", VOID, (pointer.type, pointer), (INDEX, offset))


def store(
    pointer: Expression,
    offset: Expression,
    shape: AccessShape,
    value: Expression,
    combine: str = "set",
    *,
    streaming: bool = False,
) -> Call:
    """Any other `combine` joins the value with the one in memory, by the atomics of atomics.cuh."""
    element = unpacked(_element(pointer))
    stored = Vec(element, shape[0]) if shape else element
    name = f"atomic_{combine}" if combine != "set" else "store_streaming" if streaming else "store"
    return _function(name, VOID, (pointer.type, pointer), (INDEX, offset), (stored, value), template=shape)


def pack(type: Packed, vector: Expression) -> Call:
    return _function("pack", type, (Vec(unpacked(type.element), type.width), vector), template=[type.element])


def forget_origin(packed: Expression, *, from_ptxas: bool) -> Call:
    assert isinstance(packed.type, Packed)
    return _function("forget_origin", VOID, (packed.type, packed), template=[True] if from_ptxas else [])


def shared_array(element: Type, byte_offset: Operand) -> Call:
    return _function("shared_array", Pointer(element), (INDEX, byte_offset), template=[element])


def tile_put(tile: Expression, line: Expression, at: Expression, vector: Expression) -> Call:
    assert isinstance(tile.type, Tile)
    return _method(tile, "put", VOID, (INDEX, line), (INDEX, at), (Packed(tile.type.element, tile.type.width), vector))


def tile_get(tile: Expression, line: Expression, at: Expression) -> Call:
    assert isinstance(tile.type, Tile)
    return _method(tile, "get", unpacked(tile.type.element), (INDEX, line), (INDEX, at))


# ---- reducers.cuh


def accumulate(accumulator: Expression, value: Expression, position: Expression | None = None) -> Call:
    """Adds one value or a vector of them. ArgMax, ArgMin and Top take the positions too."""
    assert isinstance(accumulator.type, Accumulator)

    def per_lane(element: ScalarType) -> Type:
        return Vec(element, value.type.width) if isinstance(value.type, Vec) else element

    positions = [] if position is None else [(per_lane(INT64), position)]
    return _method(accumulator, "add", VOID, (per_lane(accumulator.type.element), value), *positions)


def read_result(accumulator: Expression, method: str, result: ScalarType, *arguments: Expression) -> Call:
    assert isinstance(accumulator.type, Accumulator)
    element = accumulator.type.element
    return _method(accumulator, method, result, *((element, argument) for argument in arguments))


def read_rank(accumulator: Expression, method: str, result: ScalarType, rank: int) -> Call:
    return _method(accumulator, method, result, (COUNTER, rank))


# ---- scans.cuh


def fill_with_identity(state: Accumulator, operands: Expression) -> Call:
    return _function("fill_with_identity", VOID, *_as_given(operands), template=[state])


def scan_row(
    row_threads: int, scratch: Expression, carry: Expression, operands: Expression, before: Expression
) -> Call:
    return _function("scan_row", VOID, (_SCRATCH, scratch), *_as_given(carry, operands, before), template=[row_threads])


def scan_cluster(blocks: int, mailbox: Expression, total: Expression, before: Expression) -> Call:
    return _function("scan_cluster", VOID, (_SCRATCH, mailbox), *_as_given(total, before), template=[blocks])


def scan_vector(before: Expression, operands: Expression) -> Call:
    return _function("scan_vector", operands.type, *_as_given(before, operands))


def scan_column(width: int, depth: int, scratch: Expression, carry: Expression, operands: Expression) -> Call:
    return _function("scan_column", VOID, (_SCRATCH, scratch), *_as_given(carry, operands), template=[width, depth])


# ---- collectives.cuh


def scratch(byte_offset: Operand) -> Call:
    """Shared memory through which threads exchange their accumulators."""
    return shared_array(UNSIGNED, byte_offset)


def _accumulators(*values: Expression) -> list[_Argument]:
    assert all(isinstance(value.type, Accumulator | Each) for value in values)
    return _as_given(*values)


def reduce_in_warp(row_threads: int, accumulators: Sequence[Expression]) -> Call:
    return _function("reduce_row", VOID, *_accumulators(*accumulators), template=[row_threads])


def reduce_in_block(row_threads: int, threads: int, scratch: Expression, accumulators: Sequence[Expression]) -> Call:
    arguments = (_SCRATCH, scratch), *_accumulators(*accumulators)
    return _function("reduce_row", VOID, *arguments, template=[row_threads, threads])


def reduce_in_cluster(blocks: int, mailbox: Expression, use: Operand, accumulators: Sequence[Expression]) -> Call:
    return _function(
        "reduce_cluster", VOID, (_SCRATCH, mailbox), (COUNTER, use), *_accumulators(*accumulators), template=[blocks]
    )


def reduce_column(
    width: int, depth: int, scratch: Expression, accumulators: Sequence[Expression], *, to_everyone: bool
) -> Call:
    arguments = (_SCRATCH, scratch), *_accumulators(*accumulators)
    return _function("reduce_column", VOID, *arguments, template=[width, depth, to_everyone])


def store_partial(partials: Expression, at: Expression, accumulator: Expression) -> Call:
    lanes = [accumulator.type.width] if isinstance(accumulator.type, Each) else []
    arguments: list[_Argument] = [(_PARTIALS, partials), (INDEX, at), *_accumulators(accumulator)]
    return _function("store_partial", VOID, *arguments, template=lanes)


def merge_partials(
    accumulator: Expression,
    partials: Expression,
    *,
    first_row: Expression,
    row_step: int,
    rows: Expression,
    column: Expression,
    columns: Expression,
) -> Call:
    place: list[_Argument] = [(INDEX, index) for index in (first_row, rows, column, columns)]
    return _function(
        "merge_partials", VOID, *_accumulators(accumulator), (_PARTIALS, partials), *place, template=[row_step]
    )


# ---- hardware.cuh


def report_index_out_of_range() -> Call:
    return _function("report_index_out_of_range", VOID)


def wait_for_earlier_kernel() -> Call:
    return _function("wait_for_earlier_kernel", VOID)


def sync_block() -> Call:
    return _function("sync_block", VOID)


def commit_copies() -> Call:
    return _function("commit_copies", VOID)


def wait_for_copies(pending: int) -> Call:
    return _function("wait_for_copies", VOID, template=[pending])


def read_clock() -> Call:
    return _function("read_clock", UNSIGNED)


def lap(cycles: Expression, last: Expression) -> Call:
    return _function("lap", VOID, (UNSIGNED, cycles), (UNSIGNED, last))


def wait_for_value(value: Expression) -> Call:
    return _function("wait_for_value", VOID, (value.type, value))


def open_mailbox(mailbox: Expression) -> Call:
    return _function("open_mailbox", VOID, (_SCRATCH, mailbox))


def cluster_arrive() -> Call:
    return _function("cluster_arrive", VOID)


def cluster_wait() -> Call:
    return _function("cluster_wait", VOID)


# ---- table.cuh


def word(table: Expression, position: Expression, type: Type) -> Call:
    return _function("word", type, (table.type, table), (COUNTER, position), template=[type])


def address(table: Expression, position: Expression, type: Pointer) -> Call:
    return _function("address", type, (table.type, table), (COUNTER, position), template=[type.element])


def find_entry(table: Expression, block: Expression, entry_words: int) -> Call:
    return _function("find_entry", COUNTER, (table.type, table), (COUNTER, block), template=[entry_words])
