"""Expressions: immutable trees in which every node has a type.

Python's operators build index arithmetic, so that a lowering reads like the code that it makes:

    first = part * 256 + thread             Binary("+", Binary("*", part, Literal(256)), thread)
    all_of(first < count, active)           Binary("&&", Binary("<", first, count), active)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .types import BOOL, COUNTER, INDEX, UNSIGNED, Signature, Type, common_type, element_of

COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">="})
LOGICAL = frozenset({"&&", "||"})
# As in C++: an operator with a higher number binds more tightly, and each groups from the left.
PRECEDENCE = {
    operator: level
    for level, operators in enumerate(("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %"), 1)
    for operator in operators.split()
}

TemplateArgument = Type | int | bool


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    type: Type

    def __add__(self, other: Operand) -> Expression:
        return binary("+", self, other)

    def __radd__(self, other: int) -> Expression:
        return binary("+", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return binary("-", self, other)

    def __mul__(self, other: Operand) -> Expression:
        return binary("*", self, other)

    def __rmul__(self, other: int) -> Expression:
        return binary("*", other, self)

    def __floordiv__(self, other: Operand) -> Expression:
        """C++ rounds towards zero, which is the same since no index that is divided is negative."""
        return binary("/", self, other)

    def __mod__(self, other: Operand) -> Expression:
        return binary("%", self, other)

    def __lt__(self, other: Operand) -> Expression:
        return binary("<", self, other)

    def __ge__(self, other: Operand) -> Expression:
        return binary(">=", self, other)

    def equals(self, other: Operand) -> Expression:
        return binary("==", self, other)

    def __getitem__(self, index: Operand) -> Expression:
        return Subscript(element_of(self.type), self, as_expression(index))

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has a value only when the kernel runs; use `is None`, or emit an `If`")

    def __iter__(self) -> NoReturn:
        raise TypeError("an expression is not a sequence")  # Python would otherwise subscript it for ever.


Operand = Expression | int


@dataclass(frozen=True, eq=False, slots=True)
class Variable(Expression):
    """Its identity is the object. The name is only for the printer, and comes from `Names`."""

    name: str
    mutable: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Global(Expression):
    """A name that CUDA or the prelude defines."""

    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder(Expression):
    """Stands for a variable that is not declared yet, such as that of a loop which is opened several times."""

    key: Hashable


@dataclass(frozen=True, eq=False, slots=True)
class Literal(Expression):
    value: bool | int | float


@dataclass(frozen=True, eq=False, slots=True)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Binary(Expression):
    operator: str
    left: Expression
    right: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Select(Expression):
    predicate: Expression
    if_true: Expression
    if_false: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Cast(Expression):
    operand: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Subscript(Expression):
    container: Expression
    index: Expression


@dataclass(frozen=True, eq=False, slots=True)
class Member(Expression):
    """A field, or a method if its type is a Signature."""

    owner: Expression
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Call(Expression):
    callee: Expression  # Its type is a Signature.
    arguments: tuple[Expression, ...]
    template: tuple[TemplateArgument, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Aggregate(Expression):
    """The braces that initialise a struct."""

    fields: tuple[Expression, ...]


# Grids and blocks have one dimension. The structs themselves never occur apart from their `x`.
THREAD_INDEX, BLOCK_INDEX, GRID_SIZE = (
    Member(UNSIGNED, Global(UNSIGNED, name), "x") for name in ("threadIdx", "blockIdx", "gridDim")
)


def as_expression(operand: Operand) -> Expression:
    """A Python int is an index."""
    if isinstance(operand, Expression):
        return operand
    assert isinstance(operand, int), "a size that changes has to be a parameter"
    return Literal(COUNTER if abs(operand) < 2**31 else INDEX, operand)


def binary_type(operator: str, left: Type, right: Type) -> Type:
    if operator in COMPARISONS or operator in LOGICAL:
        return BOOL
    return common_type(left, left if operator in ("<<", ">>") else right)


def binary(operator: str, left: Operand, right: Operand) -> Expression:
    left, right = as_expression(left), as_expression(right)
    return Binary(binary_type(operator, left.type, right.type), operator, left, right)


def select(predicate: Expression, if_true: Operand, if_false: Operand) -> Expression:
    if_true, if_false = as_expression(if_true), as_expression(if_false)
    type = if_true.type if if_true.type == if_false.type else common_type(if_true.type, if_false.type)
    return Select(type, predicate, if_true, if_false)


def all_of(*predicates: Expression | None) -> Expression | None:
    """The conjunction. None stands for a predicate that always holds."""
    present = [predicate for predicate in predicates if predicate is not None]
    return functools.reduce(lambda left, right: binary("&&", left, right), present) if present else None


def call(callee: Expression, *arguments: Operand, template: Sequence[TemplateArgument] = ()) -> Call:
    assert isinstance(callee.type, Signature)
    return Call(callee.type.result, callee, tuple(map(as_expression, arguments)), tuple(template))


def operands_of(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Binary():
            return expression.left, expression.right
        case Subscript():
            return expression.container, expression.index
        case Call():
            return expression.callee, *expression.arguments
        case Unary() | Cast():
            return (expression.operand,)
        case Select():
            return expression.predicate, expression.if_true, expression.if_false
        case Member():
            return (expression.owner,)
        case Aggregate():
            return expression.fields
    return ()


def substitute(expression: Expression, value_of: Callable[[Any], Expression]) -> Expression:
    """Replaces each placeholder by the value for its key."""
    if isinstance(expression, Placeholder):
        return value_of(expression.key)
    operands = [substitute(operand, value_of) for operand in operands_of(expression)]
    match expression:
        case Binary():
            return binary(expression.operator, *operands)
        case Subscript():
            return operands[0][operands[1]]
        case Call():
            return call(*operands, template=expression.template)
        case Unary():
            return Unary(expression.type, expression.operator, *operands)
        case Cast():
            return Cast(expression.type, *operands)
        case Select():
            return select(*operands)
        case Member():
            return Member(expression.type, operands[0], expression.name)
        case Aggregate():
            return Aggregate(expression.type, tuple(operands))
    return expression
