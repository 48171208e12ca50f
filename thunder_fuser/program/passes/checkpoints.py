"""Has the backward compute again what it reads from inside a checkpoint, just before it needs it.

    forward:  h = call matmul(x, w)   # checkpoint 1          forward:  h = call matmul(x, w)
              y = sin(h)              # checkpoint 1    ->              y = sin(h)
    backward: dh = mul(grad, cos(h))                          backward: h2 = call matmul(x, w)
                                                                        dh = mul(grad, cos(h2))

What leaves a checkpoint is saved, and so is what cannot be repeated. A draw keeps its identity, and so its numbers.
"""

from __future__ import annotations

from dataclasses import replace

from ..dataflow import producers
from ..statements import Program, Statement, Value, new_statement_id
from .dead_code import remove_dead_code


def recompute_checkpoints(program: Program) -> Program:
    if not program.gradients or all(statement.checkpoint is None for statement in program.statements):
        return program
    program = remove_dead_code(program)
    forward = program.forward
    position = {statement: at for at, statement in enumerate(forward)}
    inside = producers(s for s in forward if s.checkpoint is not None and s.recomputable and not s.written)
    for statement in forward:
        for value in statement.inputs:
            if value in inside and inside[value].checkpoint != statement.checkpoint:
                del inside[value]

    copies: dict[Value, Value] = {}
    statements: list[Statement] = []
    for statement in program.statements:
        if statement.backward:
            for original in sorted(_missing(statement, inside, copies), key=position.__getitem__):
                results = tuple(result.like() for result in original.results)
                copy = replace(original.reading(copies), results=results, backward=True, checkpoint=None)
                statements.append(replace(copy, id=new_statement_id()))
                copies.update((old, new) for old, new in zip(original.results, results, strict=True) if old in inside)
        statements.append(statement.reading(copies) if statement.backward else statement)
    return program.with_statements(statements)


def _missing(reader: Statement, inside: dict[Value, Statement], copies: dict[Value, Value]) -> set[Statement]:
    """The statements of checkpoints that `reader` needs, and that have no copy yet."""
    found: set[Statement] = set()
    pending = list(reader.inputs)
    for value in pending:
        if value in inside and value not in copies and inside[value] not in found:
            found.add(inside[value])
            pending += inside[value].inputs
    return found
