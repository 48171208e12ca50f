"""Removes the statements that have no effect and whose results nothing reads. A region loses such ops and results.

a = exp(x)
b = sin(x)      ->      b = sin(x)
return b                return b
"""

from __future__ import annotations

from ..dataflow import needed
from ..statements import Program, Region


def remove_dead_code(program: Program) -> Program:
    wanted = set(program.returned)
    kept = []
    for statement in reversed(program.statements):
        results = [result for result in statement.results if result in wanted]
        if not results and not statement.has_effects:
            continue
        if isinstance(statement, Region):
            statement = Region.of(needed(statement.ops, results, (op for op in statement.ops if op.written)), results)
        wanted.update(statement.inputs)
        kept.append(statement)
    return program.with_statements(reversed(kept))
