"""Turns a sum into the positions that a sort has ordered into a gather, which needs neither atomics nor a second sort.

    order = argsort(experts)                     order = argsort(experts)
    rows = order // 4                     ->     places = the inverse of order
    y = scatter(base, x, rows, add)              y = base + sum(reshape(take(x, places), [-1, 4]), axes=[1])

Such are the gradients with which a mixture of experts hands its tokens out and takes them back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...indexing.sizes import known_equal, upper
from ...ir.graph import Shape
from ..builder import ProgramBuilder
from ..ops import CONTIGUOUS, COPIES, is_torch_call
from ..statements import UNKNOWN_SIZE, Op, Operand, Program, Scalar, Statement, Value
from ..storage import Storage

_ALIAS_OR_COPY = ("alias", *COPIES)


@dataclass(frozen=True, eq=False)
class _Positions:
    """A tensor that has `order // divisor % modulus` along one axis, and repeats that along the others."""

    order: Value  # A vector that has each number below its length once.
    axis: int = 0
    divisor: int = 1
    modulus: int | None = None


# What is known of an integer tensor: its positions, or the one value of all its elements.
_Known = _Positions | int | None


def gather_through_permutations(program: Program) -> Program:
    if not any(is_torch_call(statement, "sort", "argsort") for statement in program.statements):
        return program
    rewriter = _Rewriter(program)
    return program.with_statements([new for statement in program.statements for new in rewriter.rewritten(statement)])


class _Rewriter:
    """It takes the forward's statements first, so the backward finds the inverses that the forward has made."""

    def __init__(self, program: Program) -> None:
        self._storage = Storage(program)
        self._returned = set(map(self._storage.root, program.results))
        self._known: dict[Value, _Known] = {}
        self._counting: set[Value] = set()  # The vectors 0, 1, 2 and so on.
        self._inverses: dict[Value, Value] = {}

    def rewritten(self, statement: Statement) -> list[Statement]:
        values = (*statement.inputs, *statement.results)
        if is_torch_call(statement, "sort", "argsort"):
            order = statement.results[-1]
            if order.fusible and len(order.shape) == 1 and UNKNOWN_SIZE not in order.shape and order.numel:
                self._known[order] = _Positions(order) if self._stays_as_it_is(order) else None
        elif isinstance(statement, Op) and statement.fusible and not any(map(self._storage.is_written, values)):
            if statement.name == "scatter":
                return self._scatter(statement) or [statement]
            self._note(statement)
        return [statement]

    def _stays_as_it_is(self, order: Value) -> bool:
        """The caller may write to a result before the backward, since eager's backward would not read it."""
        return not self._storage.is_written(order) and self._storage.root(order) not in self._returned

    def _note(self, op: Op) -> None:
        is_copy = op.name in _ALIAS_OR_COPY and op.inputs[0] in self._counting
        counts = op.name == "iota" and known_equal((op.attrs["start"], op.attrs["step"]), (0, 1))
        if is_copy or (counts and _holds(op.result.dtype, op.result.numel)):
            self._counting.add(op.result)
        if not op.result.is_float:
            self._known[op.result] = _result_of(op, *map(self._of, op.operands))

    def _of(self, operand: Operand) -> _Known:
        if isinstance(operand, Scalar):
            return int(operand.source) if type(operand.source) in (int, bool) else None  # type: ignore[arg-type]
        return self._known.get(operand)

    def _scatter(self, op: Op) -> list[Statement] | None:
        base, values, *indices = op.inputs
        positions, axis = self._known.get(indices[0]), op.attrs["axes"][0]
        if len(indices) > 1 or not isinstance(positions, _Positions) or positions.axis != axis:
            return None
        groups = _grouped(positions, values.shape, base.shape)
        if groups is None:
            return None
        inverts = op.attrs["combine"] == "set" and values in self._counting and known_equal(base.shape, values.shape)
        if inverts and self._stays_as_it_is(op.result):
            self._known[op.result] = _Positions(op.result)
            self._inverses[op.result] = positions.order
            self._inverses.setdefault(positions.order, op.result)
        if op.attrs["combine"] != "add":
            return None
        b = ProgramBuilder()
        gathered = b.take(values, self._inverse(b, positions.order), axis=axis)
        if not known_equal(values.shape, base.shape):
            shape, summed = groups
            gathered = b.sum(b.reshape(gathered, shape=shape), axes=(summed,))
        b.lay_out(b.add(base, gathered), layout=CONTIGUOUS)
        return b.in_place_of(op)

    def _inverse(self, b: ProgramBuilder, order: Value) -> Value:
        if order not in self._inverses:
            counting = b.iota(length=order.numel, start=0, step=1, dtype=order.dtype, device=order.device)
            self._inverses[order] = b.scatter(counting, counting, order, axes=(0,), combine="set", ordered=False)
        return self._inverses[order]


def _grouped(positions: _Positions, values: Shape, base: Shape) -> tuple[Shape, int] | None:
    """The shape in which the values for one position lie along one axis, and that axis. None unless they fit `base`."""
    axis, count = positions.axis, base[positions.axis]
    before, length, after = values[:axis], values[axis], values[axis + 1 :]
    if not known_equal((before, after), (base[:axis], base[axis + 1 :])):
        return None
    if positions.modulus is None:
        fits = known_equal(count * positions.divisor, length)
        return ((*before, count, positions.divisor, *after), axis + 1) if fits else None
    fits = positions.divisor == 1 and known_equal((count, length % positions.modulus), (positions.modulus, 0))
    return ((*before, length // count, count, *after), axis) if fits else None


def _result_of(op: Op, first: _Known = None, second: _Known = None, *others: _Known) -> _Known:
    """It follows just the ops that floor division and the wrapping of negative indices are made of."""
    if op.name in (*_ALIAS_OR_COPY, "full"):
        return first
    if op.name == "where" and isinstance(first, int):
        return second if first else others[0]
    if op.name == "bitwise_and" and 0 in (first, second):
        return 0
    if isinstance(first, _Positions):
        return _of_positions(op, first, second)
    if first is None:
        return None
    if op.name in ("broadcast", "reshape") or (op.name == "cast" and first in (0, 1)):
        return first
    comparisons: dict[str, Any] = {"ne": first.__ne__, "lt": first.__lt__}
    return int(comparisons[op.name](second)) if op.name in comparisons and isinstance(second, int) else None


def _of_positions(op: Op, x: _Positions, other: _Known) -> _Known:
    if op.name == "signbit" or (op.name == "lt" and other == 0):
        return 0
    if op.name in ("add", "sub") and other == 0:
        return x
    if op.name == "cast":
        return x if _holds(op.result.dtype, x.order.numel) else None
    if op.name in ("broadcast", "reshape"):
        axis = op.attrs["axes"][x.axis] if op.name == "broadcast" else _axis_after_reshape(op, x.axis)
        return replace(x, axis=axis) if axis is not None and known_equal(op.result.shape[axis], x.order.numel) else None
    if not isinstance(other, int) or other <= 0 or x.modulus is not None:
        return None
    if op.name == "div":
        return replace(x, divisor=x.divisor * other)
    return replace(x, modulus=other) if op.name in ("fmod", "remainder") else None


def _holds(dtype: torch.dtype | None, count: int) -> bool:
    """Whether it can index, and has room for the positions below `count`."""
    return dtype == torch.int64 or (dtype == torch.int32 and upper(count) <= 2**31)


def _axis_after_reshape(op: Op, axis: int) -> int | None:
    """Only for a vector that gains or loses axes of size 1."""
    length = op.inputs[0].shape[axis]
    if not known_equal(op.result.numel, length):
        return None
    return next((at for at, size in enumerate(op.result.shape) if known_equal(size, length)), None)
