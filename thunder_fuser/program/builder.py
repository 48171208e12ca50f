"""Builds a program, statement by statement."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..indexing.sizes import Formula
from ..ir import GraphError
from ..ir.builder import convert_number, frozen, number_dtype
from ..ir.graph import Number, Shape
from ..ir.infer import require
from .ops import type_rule
from .statements import Call, Op, Operand, Program, Scalar, Source, Statement, Value


class ProgramBuilder:
    """Has a method for each op, as `GraphBuilder` has: operands by position, attributes by name.

    A frontend sets the attributes `backward`, `source` and `grad_enabled` as it goes, and new statements take them.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.arguments: list[Value] = []
        self.cotangents: list[Value] = []
        self.counts: dict[str, tuple[Value, int | None]] = {}
        self._numbers: dict[str, tuple[Value, Formula]] = {}
        self.backward = False
        self.source: Source | None = None
        self.grad_enabled = False
        self._draw_scope: Hashable = object()  # Until `begin_draws`, no other builder has the same identities.
        self._draws_in_scope = 0

    def argument(self, value: Value) -> Value:
        self.arguments.append(value)
        return value

    def cotangent(self, value: Value) -> Value:
        self.cotangents.append(value)
        return value

    def number(self, formula: Formula) -> Value:
        """A number that the host computes from the symbols in each call."""
        return self._numbers.setdefault(str(formula), (Value(fusible=False), formula))[0]

    def build(
        self, results: Iterable[Value], gradients: Iterable[Value] = (), overlapping: Iterable[Iterable[Value]] = ()
    ) -> Program:
        results, gradients, formulas = tuple(results), tuple(gradients), dict(self._numbers.values())
        return Program(
            (*self.arguments, *formulas),
            tuple(self.statements),
            results,
            tuple(self.cotangents),
            gradients,
            tuple(map(tuple, overlapping)),
            formulas,
            dict(self.counts),
        )

    def apply(self, name: str, *operands: Operand | Number, device: torch.device | None = None, **attrs: Any) -> Value:
        """A Python number takes the other operands' dtype. `device` is needed only if no operand is on it."""
        attrs = {key: frozen(value) for key, value in attrs.items()}
        try:
            args = tuple(self._operand(x, name, operands) for x in operands)
            shape, dtype = type_rule(name)(*args, **attrs)
            device = device or device_among(args)
            require(device, "no operand tells the device; pass `device`")
        except (GraphError, TypeError) as error:
            raise GraphError(f"{name}: {error}") from None
        return self._add_op(name, args, Value(shape, dtype, device), attrs)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        try:
            type_rule(name)
        except GraphError as error:
            raise AttributeError(str(error)) from None
        return partial(self.apply, name)

    def alias(self, value: Value) -> Value:
        """Unlike `apply`, this accepts non-tensors and unsupported dtypes."""
        return self._add_op("alias", (value,), replace(value), {}, value.fusible)

    def write(self, source: Value, target: Value, *, differentiable: bool, fusible: bool = True) -> Value:
        """Autograd has to see a differentiable write to a leaf, so that one is left to torch."""
        fusible = fusible and target.fusible and not (differentiable and target.requires_grad)
        attrs = {"differentiable": differentiable}
        if fusible:
            type_rule("write")(source, target, **attrs)
        return self._add_op("write", (source, target), replace(target), attrs, fusible)

    def begin_draws(self, scope: Hashable) -> None:
        """The n-th draw from here on has the identity `(scope, n)`. A recomputation repeats its original's scope."""
        self._draw_scope, self._draws_in_scope = scope, 0

    def next_draw(self, shape: Shape, device: torch.device) -> Value:
        self._draws_in_scope += 1
        return self.apply("draw", shape=shape, identity=(self._draw_scope, self._draws_in_scope), device=device)

    def call(
        self, function: Callable[..., tuple[Any, ...]], *operands: Value, results: Sequence[Value], **attrs: Any
    ) -> tuple[Value, ...]:
        """A call of a pure function that returns new tensors."""
        name = function.__name__.strip("_")
        call = Call(name=name, function=function, operands=operands, results=tuple(results), attrs=attrs)
        return self.append(call)

    def append(self, statement: Statement) -> tuple[Value, ...]:
        self.statements.append(replace(statement, backward=self.backward, source=self.source))
        return statement.results

    def name_last(self, value: Value) -> None:
        """Has the last statement define `value`, in place of the result that it was given."""
        self.statements[-1] = replace(self.statements[-1], results=(value,))

    def in_place_of(self, old: Statement) -> list[Statement]:
        """The statements, as a pass puts them where `old` was. The last defines its result."""
        self.name_last(old.results[0])
        traits = {name: getattr(old, name) for name in ("backward", "source", "recomputable", "checkpoint")}
        return [replace(statement, **traits) for statement in self.statements]

    def _operand(self, given: Operand | Number, name: str, operands: tuple[Operand | Number, ...]) -> Operand:
        if isinstance(given, Value):
            return given
        scalar = given if isinstance(given, Scalar) else _literal(given, name, operands)
        source: Any = scalar.source
        return Scalar(self.number(source), scalar.dtype) if isinstance(source, Formula) else scalar

    def _add_op(
        self, name: str, operands: tuple[Operand, ...], result: Value, attrs: dict[str, Any], fusible: bool = True
    ) -> Value:
        self.statements.append(
            Op(
                name=name,
                operands=operands,
                results=(result,),
                attrs=attrs,
                fusible=fusible,
                backward=self.backward,
                source=self.source,
            )
        )
        return result


def device_among(operands: Iterable[Operand]) -> torch.device | None:
    """The device of the tensors. A CPU tensor of rank 0 may stand beside those of a GPU."""
    devices = [x.device for x in operands if isinstance(x, Value) and x.device is not None]
    return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


def _literal(number: Number, name: str, operands: tuple[Operand | Number, ...]) -> Scalar:
    dtype = number_dtype(name, operands)
    if dtype is None:
        raise GraphError("no operand tells the number's dtype; use Scalar(value, dtype)")
    return Scalar(number if isinstance(number, Formula) else convert_number(number, dtype), dtype)
