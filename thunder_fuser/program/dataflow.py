"""Who makes a value, and what a value depends on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .statements import AnyStatement, Value


def producers(statements: Iterable[AnyStatement]) -> dict[Value, AnyStatement]:
    return {result: statement for statement in statements for result in statement.results}


def needed(
    statements: Sequence[AnyStatement], values: Iterable[Value], roots: Iterable[AnyStatement] = ()
) -> list[AnyStatement]:
    """The statements that `values` and `roots` depend on, and `roots` themselves, in order."""
    wanted, kept = set(values), set(roots)
    for statement in reversed(statements):
        if statement in kept or not wanted.isdisjoint(statement.results):
            kept.add(statement)
            wanted.update(statement.inputs)
    return [statement for statement in statements if statement in kept]


def tensors(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_tensor]
