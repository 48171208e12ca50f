"""Keeps the infinite slope of a result that the loss does not use out of the gradients.

Such a result gets a cotangent of zeros, and zero times infinity is NaN. So a term that may hold that product is
dropped where it joins the terms of other results, unless its cotangent was given.

    a = div(g1, root)               used, = call are_used(g1)
    dx = add(g0, a)         ->      a = div(g1, root)
                                    dx = add(g0, where(used, a, 0))
"""

from __future__ import annotations

import torch

from ...program import Call, Op, Program, Scalar, Statement, Value
from .execution.unused_cotangents import are_used
from .infinities import Infinities


def gate_unused_results(program: Program) -> Program:
    if len(program.cotangents) < 2:
        return program
    feeders = {cotangent: frozenset([at]) for at, cotangent in enumerate(program.cotangents)}
    infinities = Infinities()
    flags: dict[frozenset[int], Value] = {}
    statements: list[Statement] = []
    start = None
    for statement in program.statements:
        terms = [x for x in dict.fromkeys(statement.inputs) if x in feeders]
        if terms:
            start = len(statements) if start is None else start
            joined = frozenset().union(*(feeders[x] for x in terms))
            feeders.update(dict.fromkeys(statement.results, joined))
            for term in terms:
                if feeders[term] != joined and term in infinities and term.fusible and not statement.written:
                    statements.append(gate := _gate(term, flags.setdefault(feeders[term], Value()), statement))
                    statement = statement.reading({term: gate.result})
        infinities.add(statement, is_gradient=bool(terms))
        statements.append(statement)
    if start is None or not flags:
        return program
    statements.insert(start, _question(program, flags))
    return program.with_statements(statements)


def _gate(term: Value, flag: Value, join: Statement) -> Op:
    assert term.dtype is not None
    operands = Scalar(flag, torch.bool), term, Scalar(0.0, term.dtype)
    return Op(name="where", operands=operands, results=(term.like(),), backward=True, source=join.source)


def _question(program: Program, flags: dict[frozenset[int], Value]) -> Call:
    """One call answers for all gates, since each call costs the host time."""
    asked = sorted(frozenset().union(*flags))
    return Call(
        name=are_used.__name__,
        function=are_used,
        operands=tuple(program.cotangents[at] for at in asked),
        results=tuple(flags.values()),
        attrs={"groups": tuple(tuple(map(asked.index, sorted(group))) for group in flags)},
        backward=True,
        sees_strides=False,
    )
