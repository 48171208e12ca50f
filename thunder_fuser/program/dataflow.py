"""Who makes a value, and what a value depends on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..indexing.sizes import symbols_in
from .ops import is_free, is_op
from .statements import AnyStatement, Op, Operand, Program, Scalar, Statement, Value

_READ_TOGETHER = {
    op: pair for pair in (("mean", "var"), ("amax", "argmax"), ("amin", "argmin"), ("topk", "argtopk")) for op in pair
}


def producers(statements: Iterable[AnyStatement]) -> dict[Value, AnyStatement]:
    return {result: statement for statement in statements for result in statement.results}


def loaded_tensors(statements: Iterable[Statement]) -> dict[Value, Value]:
    """For each result of views and widening casts, the tensor behind them, which a kernel really loads."""
    loaded: dict[Value, Value] = {}
    for statement in statements:
        if is_free(statement) and statement.inputs:
            loaded[statement.result] = loaded.get(statement.inputs[0], statement.inputs[0])
    return loaded


def from_one_read(statements: Iterable[Statement]) -> dict[Statement, list[Statement]]:
    """For each op, those that one read of its operand gives too: a mean and its variance, or a peak and its place."""
    groups: dict[object, list[Statement]] = defaultdict(list)
    for op in statements:
        if isinstance(op, Op) and op.name in _READ_TOGETHER:
            attrs = tuple(item for item in sorted(op.attrs.items()) if item[0] != "correction")
            groups[_READ_TOGETHER[op.name], op.operands[0], attrs, op.after].append(op)
    return {op: group for group in groups.values() for op in group}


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


def downstream(statements: Iterable[Statement], values: Iterable[Value]) -> set[Value]:
    """`values`, and all that the statements compute from them."""
    found = set(values)
    for statement in statements:
        if not found.isdisjoint(statement.inputs):
            found.update(statement.results)
    return found


def zeros_of(statements: Iterable[Statement]) -> set[Operand]:
    """The literals that are 0, and the tensors that are filled with one."""
    found: set[Operand] = set()
    for statement in statements:
        literals = (x for x in statement.operands if isinstance(x, Scalar) and type(x.source) in (int, float))
        found.update(x for x in literals if x.source == 0)
        if is_op(statement, "full", "broadcast", "cast") and statement.operands[0] in found:
            found.add(statement.result)
    return found


def tensors(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_tensor]


def only_for_backward(program: Program) -> set[Value]:
    """The results of the forward's regions and calls that it neither returns nor needs any further."""
    live = set(program.results)
    for statement in reversed(program.forward):
        if statement.has_effects or not live.isdisjoint(statement.results):
            live.update(statement.inputs)
    return {result for statement in program.forward for result in statement.results} - live


def symbols_of(statement: Statement, program: Program) -> set[str]:
    """The names of the symbols whose values it takes to run an op or a call."""
    values = (*statement.inputs, *statement.results)
    parts = [dict(getattr(statement, "attrs", {})), *(program.formulas.get(value, value.shape) for value in values)]
    return {symbol.text for symbol in symbols_in(parts)}
