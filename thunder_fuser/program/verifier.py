"""Checks what every pass may assume of a program, and has to leave true."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import GraphError
from .ops import type_rule
from .printer import Printer
from .statements import Call, Op, Program, Region, Statement, Value


class ProgramError(ValueError):
    """A program is malformed, which is a fault in the frontend or the pass that made it."""


def verify(program: Program) -> None:
    """For a program whose forward comes before its backward, as it does after each pass."""
    _Verifier(program).run()


class _Verifier:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._defined: set[Value] = set()  # Anywhere so far, inside regions too.
        self._region_of: dict[int, Region | None] = {}  # By id, for the statements so far.
        self._all_ids = {statement.id for statement in program.flattened()}

    def run(self) -> None:
        program = self._program
        directions = [statement.backward for statement in program.statements]
        self._require(directions == sorted(directions), "a statement of the forward follows one of the backward")
        visible: set[Value] = set()
        for given, statements, returned in (
            (program.arguments, program.forward, program.results),
            (program.cotangents, program.backward, program.gradients),
        ):
            self._define(given, None)
            visible.update(given)
            for statement in statements:
                self._check(statement, visible, None)
            self._require(visible.issuperset(returned), "it returns a value that is not defined by then")

    def _check(self, statement: Statement, visible: set[Value], region: Region | None) -> None:
        self._require(visible.issuperset(statement.inputs), "it reads a value that is not defined there", statement)
        if isinstance(statement, Region):
            self._check_region(statement)
        else:
            self._check_order(statement, region)
            self._define(statement.results, statement)
        if isinstance(statement, Op) and statement.fusible:
            self._check_type(statement)
        if isinstance(statement, Call):
            self._require(statement.inputs == statement.operands, "a call takes only values", statement)
        visible.update(statement.results)

    def _check_region(self, region: Region) -> None:
        visible = set(region.inputs)
        made = {op.result for op in region.ops}
        for op in region.ops:
            self._require(isinstance(op, Op) and op.fusible, "it cannot be fused, but is in a region", op)
            self._require((op.backward, op.device) == (region.backward, region.device), "it is in the wrong region", op)
            self._check(op, visible, region)
        self._require(made.issuperset(region.results), "no op of the region makes one of its results", region)

    def _check_order(self, statement: Statement, region: Region | None) -> None:
        self._require(statement.id not in self._region_of, "another statement has its id", statement)
        for other in self._all_ids.intersection((*statement.after, *statement.apart)):
            self._require(other in self._region_of, "it runs before a statement that it has to follow", statement)
        for other in self._all_ids.intersection(statement.apart):
            is_apart = region is None or self._region_of[other] is not region
            self._require(is_apart, "it shares a region with a statement that it has to be apart from", statement)
        self._region_of[statement.id] = region

    def _check_type(self, op: Op) -> None:
        try:
            inferred = type_rule(op.name)(*op.operands, **op.attrs)
        except (GraphError, TypeError) as error:
            self._require(False, f"its type rule refuses it: {error}", op)
        self._require(inferred == (op.result.shape, op.result.dtype), f"its type rule gives {inferred}", op)

    def _define(self, values: Iterable[Value], statement: Statement | None) -> None:
        for value in values:
            self._require(value not in self._defined, "a value is defined twice", statement)
            self._defined.add(value)

    def _require(self, holds: bool, complaint: str, statement: Statement | None = None) -> None:
        if not holds:
            place = f"`{Printer(self._program).line(statement)}`: " if statement else ""
            raise ProgramError(place + complaint)
