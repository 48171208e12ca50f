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
from dataclasses import replace

from ...ir import Kind
from ..dataflow import producers, tensors
from ..ops import CONTIGUOUS, SUGGESTED, alias_in_place_of, has_kind, is_op
from ..statements import Attention, Call, Convolution, Op, Program, Statement, Value

# Who sees a tensor's strides: a convolution, given by its weight, or anyone.
Viewers = dict[Value, None]  # An ordered set.
_ANYONE = Value()


def relax_unseen_layouts(program: Program) -> Program:
    made_by = producers(program.statements)
    born = {result: position for position, statement in enumerate(program.statements) for result in statement.results}
    viewers: dict[Value, Viewers] = defaultdict(dict, {result: {_ANYONE: None} for result in program.results})

    def relaxed(op: Op, seen_by: Viewers) -> Op:
        is_contiguous = op.attrs["layout"] == CONTIGUOUS
        if op.backward or not (seen_by or is_contiguous):
            return alias_in_place_of(op, op.inputs[0])
        if not is_contiguous or not seen_by or _ANYONE in seen_by:
            return op
        if all(born.get(w, -1) < born[op.result] and len(w.shape) == len(op.result.shape) for w in seen_by):
            return replace(op, operands=(op.inputs[0], *seen_by), attrs={"layout": SUGGESTED})
        return op

    def stored_weight(weight: Value) -> Value:
        while is_op(maker := made_by.get(weight), "cast", "alias"):
            weight = maker.inputs[0]
        return weight

    statements = []
    for statement in reversed(program.statements):
        seen_by = {viewer: None for result in statement.results for viewer in viewers[result]}
        if is_op(statement, "lay_out"):
            statement = relaxed(statement, seen_by)
        statements.append(statement)
        if statement.backward:
            continue
        if isinstance(statement, Convolution):
            image, weight = statement.inputs[:2]
            viewers[weight][_ANYONE] = None
            viewers[image][stored_weight(weight)] = None
            continue
        for operand in _deciding_operands(statement):
            viewers[operand].update(seen_by if statement.fusible and not statement.written else {_ANYONE: None})
    return program.with_statements(reversed(statements))


def _deciding_operands(statement: Statement) -> Iterable[Value]:
    """Those whose strides may decide the strides of a result."""
    if is_op(statement, "lay_out"):
        return statement.inputs[1:]
    if isinstance(statement, Attention):
        return statement.inputs[:3]
    if isinstance(statement, Call) and not statement.sees_strides:
        return ()
    if has_kind(statement, Kind.REDUCTION, Kind.INDIRECT) or is_op(statement, "contiguous"):
        return ()
    return tensors(statement.inputs)
