"""Keeps each op behind the calls that tell its sizes. The data flow alone may not.

rows = call nonzero(x)       its length is the count u0
ones = full(1, [u0])         it reads nothing, and still has to wait
"""

from __future__ import annotations

from dataclasses import replace

from ..dataflow import producers, symbols_of
from ..statements import Program, Statement


def order_after_counts(program: Program) -> Program:
    if not program.counts:
        return program
    made_by = producers(program.statements)
    tellers = {name: made_by[value].id for name, (value, _) in program.counts.items()}

    def ordered(statement: Statement) -> Statement:
        ids = sorted({tellers[name] for name in symbols_of(statement, program) if name in tellers})
        return replace(statement, after=(*statement.after, *ids)) if statement.fusible and ids else statement

    return program.with_statements(map(ordered, program.statements))
