"""Removes each `alias`, and has every statement read a tensor under the name that its latest write gave it.

    b = alias(a)
    a2 = write(x, b)     ->     a2 = write(x, a)
    y = exp(a)                  y = exp(a2)

The data flow then shows that `y` comes after the write, and the two can share a region.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..ops import is_op
from ..statements import Program, Statement, Value
from ..storage import Storage


def resolve_aliases(program: Program) -> Program:
    storage = Storage(program)
    latest: dict[Value, Value] = {}  # By first name.
    statements: list[Statement] = []

    def latest_name(value: Value) -> Value:
        tensor = storage.first_name(value)
        return latest.get(tensor, tensor)

    def resolve(direction: Iterable[Statement], returned: Iterable[Value]) -> tuple[Value, ...]:
        for statement in direction:
            if not is_op(statement, "alias"):
                statements.append(statement.reading({value: latest_name(value) for value in statement.inputs}))
            if is_op(statement, "write"):
                latest[storage.first_name(statement.result)] = statement.result
        return tuple(map(latest_name, returned))

    results = resolve(program.forward, program.results)
    gradients = resolve(program.backward, program.gradients)
    return replace(program, statements=tuple(statements), results=results, gradients=gradients)
