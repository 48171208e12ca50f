"""Keeps the infinite slope of a result that the loss does not use out of the gradients.

Zero times infinity is NaN. So a term that may hold that product is dropped where it joins the terms of other results,
unless its cotangent was given.

    a = div(g1, root)       ->      a = div(g1, root)
    dx = add(g0, a)                 dx = add(g0, where(used, a, 0))
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...program import Call, Op, Program, Scalar, Statement, Value
from .feeders import feeders_of
from .infinities import Infinities

# For some cotangents, by their positions, the number that is 1 if autograd has given any of them, and otherwise 0.
Flags = dict[frozenset[int], Value]


def gate_unused_results(
    program: Program, has_unknown_slope: Callable[[Call], bool], is_sum: Callable[[Call], bool]
) -> tuple[Program, Flags]:
    """The frontend has to define the flags. `is_sum` says that a call adds up what each of its tensors gives."""
    flags: Flags = {}
    if len(program.cotangents) < 2:
        return program, flags
    feeders, infinities = feeders_of(program, is_sum), Infinities(has_unknown_slope)
    statements: list[Statement] = []
    for statement in program.statements:
        terms = [x for x in dict.fromkeys(statement.inputs) if x in feeders]
        for term in terms:
            is_joined = any(feeders.get(result) != feeders[term] for result in statement.results)
            if is_joined and term in infinities and term.fusible and not statement.written:
                statements.append(gate := _gate(term, flags.setdefault(feeders[term], Value()), statement))
                statement = statement.reading({term: gate.result})
        infinities.add(statement, is_gradient=bool(terms))
        statements.append(statement)
    return program.with_statements(statements) if flags else program, flags


def _gate(term: Value, flag: Value, join: Statement) -> Op:
    assert term.dtype is not None
    operands = Scalar(flag, torch.bool), term, Scalar(0.0, term.dtype)
    return Op(name="where", operands=operands, results=(term.like(),), backward=True, source=join.source)
