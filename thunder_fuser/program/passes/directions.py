"""Makes the forward what its results and its effects need, and the backward all else that is live.

    y = exp(x)                      forward:  y = exp(x)
    slope = cos(x)          ->      backward: slope = cos(x)
    dx = mul(grad, slope)                     dx = mul(grad, slope)

Before this pass, `Statement.backward` is only what the frontend knew. It decides for effects and draws.
"""

from __future__ import annotations

from dataclasses import replace

from ..dataflow import from_one_read, needed
from ..ops import is_op
from ..statements import Program
from .dead_code import remove_dead_code


def split_directions(program: Program) -> Program:
    program = remove_dead_code(program)
    has_backward = bool(program.cotangents or program.gradients)
    from_cotangents = set(program.cotangents)
    effects = []
    for statement in program.statements:
        if not from_cotangents.isdisjoint(statement.inputs):
            from_cotangents.update(statement.results)
        elif (statement.has_effects or is_op(statement, "draw")) and not (statement.backward and has_backward):
            effects.append(statement)
    in_forward = set(needed(program.statements, program.results, effects))
    # The place of a maximum costs the forward nothing, while the backward would read the whole tensor for it.
    in_forward.update(
        other for op, group in from_one_read(program.statements).items() if op in in_forward for other in group
    )
    placed = (replace(statement, backward=statement not in in_forward) for statement in program.statements)
    return program.with_statements(sorted(placed, key=lambda statement: statement.backward))
