"""Which values are names of one tensor, which may share memory, and which memory is written."""

from __future__ import annotations

from .ops import is_op, may_be_view
from .statements import Call, Program, Statement, Value


class Storage:
    """After `b = alias(a)`, `c = reshape(b)` and `d = write(x, c)`:

    value        a  b  c  d
    first_name   a  a  c  c
    root         a  a  a  a
    """

    def __init__(self, program: Program) -> None:
        self._roots = {argument: group[0] for group in program.overlapping for argument in group}
        self._first_names: dict[Value, Value] = {}
        self.written: set[Value] = set()  # Roots.
        for statement in program.flattened():
            for result, operand in _shared(statement):
                self._roots[result] = self.root(operand)
                if is_op(statement, "alias", "write"):
                    self._first_names[result] = self.first_name(operand)
            self.written.update(map(self.root, statement.written))

    def first_name(self, value: Value) -> Value:
        """The name that the tensor was made under, before any `alias` or `write` gave it another."""
        return self._first_names.get(value, value)

    def root(self, value: Value) -> Value:
        """The tensor that brought the memory of `value` into the program."""
        return self._roots.get(value, value)

    def is_written(self, value: Value) -> bool:
        return self.root(value) in self.written


def _shared(statement: Statement) -> list[tuple[Value, Value]]:
    """Each result that may share memory with an operand, and that operand."""
    if isinstance(statement, Call):
        return [(statement.results[result], statement.inputs[operand]) for result, operand in statement.aliases]
    if is_op(statement, "write"):
        return [(statement.result, statement.inputs[1])]
    return [(statement.result, statement.inputs[0])] if may_be_view(statement) else []
