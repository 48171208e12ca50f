"""Copies, in the forward, the tensors that would have changed by the time that the backward reads them.

                                    old = clone(x)
y = exp(x)                          y = exp(x)
x2 = write(y, x)             ->     x2 = write(y, x)
backward: dx = mul(grad, x)         backward: dx = mul(grad, old)

The backward reads a value of the forward as it was when it got that name. So a frontend has to give a tensor a new
name, by `alias`, before the forward reads what a write through another view has left in it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..dataflow import producers, tensors
from ..ops import clone_beside
from ..statements import Program, Statement, Value
from ..storage import Storage


def snapshot_overwritten_values(program: Program) -> Program:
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
