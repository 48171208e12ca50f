"""Relaxes each `lay_out` whose strides the caller cannot see.

    zeros = lay_out(full(0), x, layout=PRESERVED)    ->    zeros = alias(full(0))
    y = sum(zeros)                                         y = sum(zeros)

So a `zeros_like` may lose its operand, and become part of a constant attention mask.

A convolution with a channels-last weight converts its input to that layout. So a tensor that only convolutions see is
laid out after their weights, where eager would first make it contiguous, as it does a group norm's result on CUDA.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...ir import Kind
from ..dataflow import producers, tensors
from ..ops import CONTIGUOUS, SUGGESTED, alias_in_place_of, has_kind, is_op
from ..statements import Attention, Call, Convolution, Op, Program, Statement, Value

_CONTIGUOUS_KINDS = (Kind.REDUCTION, Kind.SCAN, Kind.SELECTION, Kind.INDIRECT, Kind.SCATTER)


@dataclass
class _StrideReaders:
    """What a tensor's strides can affect."""

    weights: dict[Value, None] = field(default_factory=dict)  # An ordered set: the convolutions with these weights.
    others: bool = False  # The caller, or any other call.

    def add(self, more: _StrideReaders) -> None:
        self.weights.update(more.weights)
        self.others |= more.others


def relax_unseen_layouts(program: Program) -> Program:
    made_by = producers(program.statements)
    born = {result: position for position, statement in enumerate(program.statements) for result in statement.results}
    readers: dict[Value, _StrideReaders] = defaultdict(_StrideReaders)
    for result in program.results:
        readers[result].others = True
    statements = []
    # One walk does both, since a `lay_out` that is dropped no longer reads the strides of its other operands.
    for statement in reversed(program.statements):
        if is_op(statement, "lay_out"):
            statement = _relaxed(statement, readers[statement.result], born)
        if not statement.backward:
            _note_stride_readers(statement, readers, made_by)
        statements.append(statement)
    return program.with_statements(reversed(statements))


def _relaxed(op: Op, readers: _StrideReaders, born: dict[Value, int]) -> Op:
    is_contiguous = op.attrs["layout"] == CONTIGUOUS
    if op.backward or not (is_contiguous or readers.others or readers.weights):
        return alias_in_place_of(op, op.inputs[0])
    only_for_convolutions = is_contiguous and readers.weights and not readers.others
    rank, position = len(op.result.shape), born[op.result]
    if only_for_convolutions and all(born.get(w, -1) < position and len(w.shape) == rank for w in readers.weights):
        return replace(op, operands=(op.inputs[0], *readers.weights), attrs={"layout": SUGGESTED})
    return op


def _note_stride_readers(
    statement: Statement, readers: dict[Value, _StrideReaders], made_by: dict[Value, Statement]
) -> None:
    """Notes who sees the strides of the statement's operands, from who sees those of its results."""
    if isinstance(statement, Convolution):
        stored_weight = statement.weight
        while is_op(maker := made_by.get(stored_weight), "cast", "alias"):
            stored_weight = maker.inputs[0]
        readers[statement.weight].others = True
        readers[statement.image].weights[stored_weight] = None
        return
    if is_op(statement, "write") and is_op(made_by.get(statement.inputs[0]), "lay_out"):
        readers[statement.inputs[1]].others = True  # The target keeps its own strides.
        return
    for operand in _deciding_operands(statement):
        if statement.fusible and not statement.written:
            readers[operand].add(readers[statement.results[0]])
        else:
            readers[operand].others = True


def _deciding_operands(statement: Statement) -> Iterable[Value]:
    """The operands whose strides may decide the strides of a result."""
    if is_op(statement, "lay_out"):
        return statement.inputs[1:]
    if isinstance(statement, Attention):
        return statement.query_key_value
    if isinstance(statement, Call) and not statement.sees_strides:
        return ()
    if has_kind(statement, *_CONTIGUOUS_KINDS) or is_op(statement, "contiguous"):
        return ()
    return tensors(statement.inputs)
