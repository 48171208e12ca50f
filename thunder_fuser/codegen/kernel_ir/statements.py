"""Statements, and the kernel that they make up."""

from __future__ import annotations

from dataclasses import dataclass, field

from .expressions import Call, Expression, Variable
from .types import ScalarType


@dataclass(frozen=True)
class Declare:
    """Without a value, a struct is default-constructed."""

    variable: Variable
    value: Expression | None = None


@dataclass(frozen=True)
class Assign:
    target: Expression
    value: Expression


@dataclass(frozen=True)
class Increment:
    variable: Variable


@dataclass(frozen=True)
class Evaluate:
    """A call that is made for its effect."""

    call: Call


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(kw_only=True)
class Block:
    """A scope. The statements that have a body derive from it."""

    body: list[Statement] = field(default_factory=list)


@dataclass
class If(Block):
    predicate: Expression


@dataclass
class UnrolledLoop(Block):
    """`variable` counts from 0 to `count`, and the compiler unrolls `unroll` iterations at a time."""

    variable: Variable
    count: int
    unroll: int


@dataclass
class StridedLoop(Block):
    """`variable` goes from `start` to `stop` by `step`. The loop is never unrolled."""

    variable: Variable
    start: Expression
    stop: Expression
    step: Expression


@dataclass
class Procedure(Block):
    """Declares `variable` as a lambda, which sees the variables that are declared before it."""

    variable: Variable
    parameters: tuple[Variable, ...]


Statement = Declare | Assign | Increment | Evaluate | Comment | Block


@dataclass(frozen=True)
class Function:
    """A `__global__` function."""

    name: str
    parameters: tuple[Variable, ...]
    written: frozenset[Variable]  # The pointers among the parameters that are stored through.
    body: list[Statement]
    index_type: ScalarType  # What INDEX is in this function.
    threads: int  # The threads of a block.
    cluster: int = 1  # The blocks of a cluster.
    blocks_per_sm: int | None = None  # So many blocks must fit on an SM at once, which limits the registers.
    starts_early: bool = False  # The kernel before it may still be writing what it reads.
    callees: tuple[Function, ...] = ()  # These are printed before it, as device functions.
