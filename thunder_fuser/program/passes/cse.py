"""Merges equal ops, and reads through casts that only widen.

    a = cast(x, float32)            a = cast(x, float32)
    b = cast(x, float32)
    c = cast(b, bfloat16)    ->
    return exp(a), sin(c)           return exp(a), sin(x)

Each direction is merged by itself: whether the backward loads a value or computes it is for rematerialization to say.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeGuard

from ...ir.numbering import ValueNumbering
from ..statements import Op, Operand, Program, Statement, Value
from ..storage import Storage


def eliminate_common_subexpressions(program: Program) -> Program:
    storage = Storage(program)
    # The caller may write to a result, so it needs its own memory. Autograd copies a gradient that it gets twice,
    # but cannot tell that of two views.
    own_memory = {storage.root(result) for result in program.results}
    own_memory |= {storage.root(gradient) for gradient in program.gradients if storage.root(gradient) is not gradient}
    numbering: ValueNumbering[Value] = ValueNumbering()
    merged: dict[Value, Value] = {}
    statements: list[Statement] = []
    for statement in program.statements:
        statement = statement.reading(merged)
        if _is_mergeable(statement, storage):
            equal = _earlier_equal(statement, numbering)
            if equal is not statement.result and storage.root(statement.result) not in own_memory:
                merged[statement.result] = equal
                continue
        statements.append(statement)
    return program.with_statements(statements, merged)


def _is_mergeable(statement: Statement, storage: Storage) -> TypeGuard[Op]:
    return statement.fusible and not any(map(storage.is_written, (*statement.inputs, *statement.results)))


def _earlier_equal(op: Op, numbering: ValueNumbering[Value]) -> Value:
    """The first value that is equal to the op's result, which may be that result itself."""
    if op.name == "cast" and isinstance(operand := op.operands[0], Value):
        narrow = numbering.before_widening(operand)
        if narrow is not operand and (narrow.dtype, narrow.device) == (op.result.dtype, op.device):
            return narrow
        numbering.note_cast(operand, op.result)
    key = numbering.key(op.name, (op.backward, op.device, *map(_operand_key, op.operands)), op.attrs)
    return numbering.values.setdefault(key, op.result)


def _operand_key(operand: Operand) -> Hashable:
    if isinstance(operand, Value):
        return operand
    return operand.source if isinstance(operand.source, Value) else repr(operand.source), operand.dtype
