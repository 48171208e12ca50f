"""Prints a program, for `THUNDER_FUSER_DUMP=program` and the verifier's errors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from ..ir.printer import literal
from .statements import Attention, Call, Op, Operand, Program, Region, Statement, Value


def format_program(program: Program) -> str:
    return "\n".join(Printer(program).lines())


class Printer:
    """Values are numbered in the order of their definitions, so equal programs print the same."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._statements = {statement.id: statement for statement in program.flattened()}
        made = (result for statement in program.flattened() for result in statement.results)
        self._names = {
            value: f"{prefix}{number}"
            for prefix, values in (("in", program.arguments), ("grad", program.cotangents), ("t", made))
            for number, value in enumerate(values)
        }

    def lines(self) -> Iterator[str]:
        program = self._program
        yield f"forward({self._typed(program.arguments)}):"
        for group in program.overlapping:
            yield f"  # {self._listed(group)} share memory"
        yield from self._body(program.forward, "  ")
        yield f"  return {self._listed(program.results)}".rstrip()
        if program.backward or program.gradients:
            yield f"backward({self._typed(program.cotangents)}):"
            yield f"  # saved: {self._listed(program.saved()) or 'nothing'}"
            yield from self._body(program.backward, "  ")
            yield f"  return {self._listed(program.gradients)}".rstrip()

    def name(self, operand: Operand) -> str:
        if isinstance(operand, Value):
            return self._names.get(operand, "undefined")
        return self.name(operand.source) if isinstance(operand.source, Value) else literal(operand.source)

    def line(self, statement: Statement) -> str:
        if isinstance(statement, Region):
            return f"{self._listed(statement.results) or '_'} = region({self._listed(statement.operands)}):"
        assert isinstance(statement, Op | Call)
        attrs = dict(statement.attrs)
        if isinstance(statement, Attention):
            attrs["is_causal"] = statement.is_causal
        arguments = [*map(self.name, statement.operands), *(f"{key}={value!r}" for key, value in attrs.items())]
        name = f"call {statement.name}" if isinstance(statement, Call) else statement.name
        notes = "; ".join(self._notes(statement))
        text = f"{self._typed(statement.results) or '_'} = {name}({', '.join(arguments)})"
        return f"{text}  # {notes}" if notes else text

    def _body(self, statements: Iterable[Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            yield indent + self.line(statement)
            if isinstance(statement, Region):
                yield from self._body(statement.ops, indent + "  ")

    def _notes(self, statement: Statement) -> Iterator[str]:
        if statement.source:
            yield f"{os.path.basename(statement.source[0])!r} line {statement.source[1]}"
        if isinstance(statement, Call) and statement.written:
            yield f"writes {self._listed(statement.written)}"
        for relation, ids in (("after", statement.after), ("apart from", statement.apart)):
            if others := [self._statements[other] for other in dict.fromkeys(ids) if other in self._statements]:
                yield f"{relation} {self._listed(result for other in others for result in other.results[:1])}"

    def _listed(self, operands: Iterable[Operand]) -> str:
        return ", ".join(map(self.name, operands))

    def _typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {repr(value)[1:-1]}" for value in values)
