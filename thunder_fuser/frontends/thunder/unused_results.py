"""The gates on unused results, for a trace. Its backward takes only cotangents, so a call reads the flags off them."""

from __future__ import annotations

from ...program import Call, Program
from .. import unused_results
from .execution.unused_cotangents import are_used
from .torch_symbols import Role, role_of


def gate_unused_results(program: Program) -> Program:
    program, flags = unused_results.gate_unused_results(program, _is_torchs_gradient, is_sum=_is_torchs_gradient)
    if not flags:
        return program
    statements, cotangents = program.statements, set(program.cotangents)
    start = next(at for at, statement in enumerate(statements) if not cotangents.isdisjoint(statement.inputs))
    return program.with_statements([*statements[:start], _question(program, flags), *statements[start:]])


def _is_torchs_gradient(call: Call) -> bool:
    symbol = getattr(call.origin, "sym", None)
    return symbol is not None and role_of(symbol) is Role.BACKWARD


def _question(program: Program, flags: unused_results.Flags) -> Call:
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
