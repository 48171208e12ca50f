"""Copies, in the forward, the tensors that would have changed by the time that the backward reads them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..dataflow import producers, tensors
from ..ops import clone_beside, is_free, is_op
from ..statements import Op, Program, Statement, Value
from ..storage import Storage


def snapshot_overwritten_values(program: Program) -> Program:
    """The backward means by a value of the forward what it held when it got that name.

                                        old = clone(x)
    y = exp(x)                          y = exp(x)
    x2 = write(y, x)             ->     x2 = write(y, x)
    backward: dx = mul(grad, x)         backward: dx = mul(grad, old)
    """
    storage = Storage(program)
    forward = program.forward
    last_write = {storage.root(value): at for at, statement in enumerate(forward) for value in statement.written}
    wanted_before = _when_wanted(program, storage)
    overwritten: dict[int, list[Value]] = defaultdict(list)  # By the position that the copy has to precede.
    for value in tensors(program.saved()):
        if last_write.get(storage.root(value), -1) >= wanted_before[value]:
            overwritten[wanted_before[value]].append(value)
    if not overwritten:
        return program

    made_by = producers(forward)
    snapshots: dict[Value, Value] = {}
    statements: list[Statement] = []
    for position, statement in enumerate(forward):
        for value in overwritten[position]:
            statements.append(copy := clone_beside(made_by.get(value, statement), value))
            snapshots[value] = copy.result
        statements.append(statement)
    statements += (statement.reading(snapshots) for statement in program.backward)
    gradients = tuple(snapshots.get(value, value) for value in program.gradients)
    return replace(program, statements=tuple(statements), gradients=gradients)


def _when_wanted(program: Program, storage: Storage) -> dict[Value, int]:
    """For each value of the forward, the position of the statement before which it holds what the backward wants."""
    positions = dict.fromkeys(program.arguments, 0)
    shared = {storage.root(group[0]) for group in program.overlapping}
    for position, statement in enumerate(program.forward):
        positions.update(dict.fromkeys(statement.results, position + 1))
        # A write through an overlapping argument gives this one no new name. So its last read counts.
        positions.update((value, position) for value in statement.inputs if storage.root(value) in shared)
    return positions


def snapshot_buffers(program: Program) -> Program:
    """Offers rematerialization a copy of each small buffer that the caller may update before the backward.

                                        old = clone(centre)
    wide = broadcast(centre)     ->     wide = broadcast(old)
    y = sub(x, wide)                    y = sub(x, wide)

    Eager's backward of this does not read `centre`, but ours may compute `y` again. The copy costs nothing otherwise.
    """
    if not program.gradients:
        return program
    storage, made_by, arguments = Storage(program), producers(program.statements), set(program.arguments)
    returned = set(map(storage.root, program.results))

    def origin(value: Value) -> Value:
        while is_free(maker := made_by.get(value)) and maker.inputs:
            value = maker.inputs[0]
        return value

    saved = {origin(value) for statement in program.backward for value in statement.inputs}

    def is_unsaved_buffer(value: Value) -> bool:
        must_stay_a_view = storage.is_written(value) or storage.root(value) in returned
        is_buffer = value in arguments and value.is_float and value.numel > 0 and not value.requires_grad
        return is_buffer and value not in saved and not must_stay_a_view

    statements: list[Statement] = []
    for statement in program.statements:
        if is_op(statement, "broadcast") and not statement.backward and statement.inputs:
            small = statement.inputs[0]
            if small.numel < statement.result.numel and is_unsaved_buffer(origin(small)):
                # The buffer may be a CPU scalar, and its copy is on the device.
                copied = replace(statement.result, shape=small.shape)
                copy = Op(name="clone", operands=(small,), results=(copied,), source=statement.source, repeatable=False)
                statements.append(copy)
                statement = statement.reading({small: copy.result})
        statements.append(statement)
    return program.with_statements(statements)
