"""Offers rematerialization a copy of each small buffer that the caller may update before the backward.

                                    old = clone(centre)
wide = broadcast(centre)     ->     wide = broadcast(old)
y = sub(x, wide)                    y = sub(x, wide)

Eager's backward of this does not read `centre`, but ours may compute `y` again. The copy costs nothing otherwise.
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing.sizes import typical
from ..dataflow import loaded_tensors
from ..ops import is_op
from ..statements import Op, Program, Statement, Value
from ..storage import Storage


def snapshot_buffers(program: Program) -> Program:
    if not program.gradients:
        return program
    storage, loaded, arguments = Storage(program), loaded_tensors(program.statements), set(program.arguments)
    returned = set(map(storage.root, program.results))

    saved = {loaded.get(value, value) for statement in program.backward for value in statement.inputs}

    def is_unsaved_buffer(value: Value) -> bool:
        must_stay_a_view = storage.is_written(value) or storage.root(value) in returned
        is_buffer = value in arguments and value.is_float and value.numel > 0 and not value.requires_grad
        return is_buffer and value not in saved and not must_stay_a_view

    statements: list[Statement] = []
    for statement in program.statements:
        if is_op(statement, "broadcast") and not statement.backward and statement.inputs:
            small = statement.inputs[0]
            if typical(small.numel) < typical(statement.result.numel) and is_unsaved_buffer(loaded.get(small, small)):
                # The buffer may be a CPU scalar, and its copy is on the device.
                copied = replace(statement.result, shape=small.shape)
                copy = Op(name="clone", operands=(small,), results=(copied,), source=statement.source)
                statements.append(replace(copy, recomputable=False))
                statement = statement.reading({small: copy.result})
        statements.append(statement)
    return program.with_statements(statements)
