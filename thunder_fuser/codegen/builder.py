"""Builds one kernel: its statements and their scopes, its variables, and what it needs from the launch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from ..indexing import Expr, Predicate, Var, extent_of, unravel
from ..indexing.integers import ceil_div
from ..indexing.sizes import is_static
from ..ir import Node
from ..scheduling.analysis import demand
from ..scheduling.target import Target
from . import intrinsics
from .indices import Named, Reciprocal, comparison_with_zero, index_expression
from .kernel_ir.expressions import (
    BLOCK_INDEX,
    THREAD_INDEX,
    Call,
    Cast,
    Expression,
    Literal,
    Operand,
    Variable,
    all_of,
    as_expression,
    substitute,
)
from .kernel_ir.names import Names
from .kernel_ir.statements import (
    Assign,
    Block,
    Declare,
    Evaluate,
    Function,
    If,
    Procedure,
    Statement,
    StridedLoop,
    UnrolledLoop,
)
from .kernel_ir.types import BOOL, COUNTER, INDEX, INT64, VOID, Signature, Type, stored_type
from .kernel_ir.verifier import InvalidKernel, verify
from .kernel_plan import MAX_GRID, Launch, Phases
from .memory import Memory
from .parameters import Parameters
from .phases import PhaseClock

_SHARED_ALIGNMENT = 16


@dataclass(frozen=True)
class Kernel:
    function: Function
    launch: Launch

    def starting_early(self) -> Kernel:
        """The kernel for a programmatic dependent launch, which hides its start behind the end of the one before."""
        body = [Evaluate(intrinsics.wait_for_earlier_kernel()), *self.function.body]
        return Kernel(replace(self.function, body=body, starts_early=True), replace(self.launch, starts_early=True))


@dataclass(eq=False)
class Scope:
    """An open block. Statements can still be added to all the scopes around the current one."""

    parent: Scope | None
    body: list[Statement]
    sealed: bool = False  # Nothing is hoisted out of it.
    names: set[str] = field(default_factory=set)
    indices: dict[Var, Expression] = field(default_factory=dict)  # The index variables that get their values here.
    known: dict[Hashable, Expression] = field(default_factory=dict)  # The terms and vectors that are available here.


class KernelBuilder:
    def __init__(self, name: str, memory: Memory, target: Target, *, simplify: bool, timed: bool = False) -> None:
        self.name, self.memory, self.target = name, memory, target
        self.simplify = simplify  # False under DISABLE=expr_simplify.
        self.scope = Scope(None, [], sealed=True)
        self.results: dict[Node, Expression] = {}  # The value of each finished reduction; it may hold placeholders.
        self.streams_stores = False  # Vector stores leave the caches to what the kernel still has to read.
        self._names = Names()
        self.parameters = Parameters(memory, self._names)
        self._shared_bytes = 0
        self._has_wide_indices = False
        self._index_failed: Variable | None = None
        self._clock = PhaseClock(self._names) if timed else None

    def another(self, name: str) -> KernelBuilder:
        """A builder for one more function of the same segment."""
        return KernelBuilder(name, self.memory, self.target, simplify=self.simplify, timed=self.is_timed)

    def finish(
        self,
        grid: int,
        threads: int,
        *,
        cluster: int = 1,
        blocks_per_sm: int | None = None,
        block: Expression = BLOCK_INDEX,
    ) -> Kernel:
        """Raises Refused if the card cannot launch the kernel. `block` numbers the `grid` blocks that run it."""
        if self._index_failed is not None:
            self.scope.body.insert(0, Declare(self._index_failed, Literal(BOOL, False)))
            with self.when(self._index_failed):
                self.run(intrinsics.report_index_out_of_range())
        phases = (self._store_cycles(self._clock, grid, block),) if self._clock else ()
        shared_bytes = self._shared_bytes
        demand(shared_bytes <= self.target.shared_per_block, f"{shared_bytes} bytes of shared memory do not fit")
        demand(grid <= MAX_GRID, f"no grid has {grid} blocks")
        index_dtype = torch.int64 if self._has_wide_indices else torch.int32
        parameters = self.parameters.in_order(index_dtype)
        function = Function(
            name=self.name,
            parameters=tuple(parameters),
            written=self.parameters.written,
            body=self.scope.body,
            index_type=stored_type(index_dtype),
            threads=threads,
            cluster=cluster,
            blocks_per_sm=blocks_per_sm,
        )
        verify(function)
        launch = Launch(self.name, grid, threads, shared_bytes, cluster, tuple(parameters.values()), phases=phases)
        return Kernel(function, launch)

    # ---- Phases. Unless the kernel is timed, these add nothing.

    @property
    def is_timed(self) -> bool:
        return self._clock is not None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time of the statements that are added inside towards `name`. It opens no scope."""
        if self._clock is None:
            yield
            return
        self.add(entry := self._clock.lap())
        self._clock.open.append(name)
        yield
        if self.scope.body[-1] is entry:  # The phase is empty.
            self.scope.body.pop()
        else:
            self.add(self._clock.lap())
        self._clock.open.pop()

    def end_phase_with(self, *values: Expression) -> None:
        """A load or a computation stalls a thread only where its value is used, which could be in a later phase."""
        for value in values if self._clock else ():
            self.run(intrinsics.wait_for_value(value))

    def _store_cycles(self, clock: PhaseClock, grid: int, block: Expression) -> Phases:
        self.add(clock.lap())
        self.scope.body[:0] = clock.declarations()
        counters = clock.counters
        buffer = self.memory.cycle_counts(grid, len(counters))
        self.widen_index(grid * len(counters))
        with self.when(THREAD_INDEX.equals(0)):
            pointer, row = self.parameters.workspace(buffer, written=True), self.define("row_of_cycles", block)
            for column, counter in enumerate(counters.values()):
                self.run(intrinsics.store(pointer, row * len(counters) + column, (), Cast(INT64, counter)))
        return Phases(buffer, tuple(counters))

    # ---- Sizes and shared memory

    def size(self, stem: str, value: int, *, dynamic: bool = True) -> Expression:
        """A count. A dynamic one is a parameter, so that one source serves all its values; any other is a literal.

        One that changes between the calls of a plan is always a parameter.
        """
        self.widen_index(value)
        if not is_static(value):
            return self.parameters.changing(value)
        return self.parameters.size(stem, value) if dynamic else as_expression(value)

    def widen_index(self, magnitude: int) -> None:
        """Makes the index type wide enough for `magnitude`. A lowering calls it for the arithmetic that it writes."""
        self._has_wide_indices = self._has_wide_indices or magnitude >= 2**31

    def allocate_shared(self, nbytes: int) -> int:
        """Returns the byte offset of that much unused shared memory."""
        offset = self._shared_bytes
        self._shared_bytes += ceil_div(nbytes, _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        return offset

    # ---- Statements

    def add(self, statement: Statement) -> None:
        self.scope.body.append(statement)

    def run(self, call: Call) -> None:
        self.add(Evaluate(call))

    def assign(self, target: Expression, value: Expression) -> None:
        self.add(Assign(target, value))

    # ---- Variables

    def define(self, stem: str, value: Operand, type: Type = INDEX, *, mutable: bool = False) -> Variable:
        """Declares a variable that is called `stem` if that name is free here."""
        variable = self._local(stem, type, mutable=mutable)
        self.add(Declare(variable, as_expression(value)))
        return variable

    def temporary(self, stem: str, value: Expression, type: Type | None = None, *, mutable: bool = False) -> Variable:
        """Declares a numbered variable, by default with the type of its value."""
        variable = Variable(type or value.type, self._names.numbered(stem), mutable)
        self.add(Declare(variable, value))
        return variable

    def declare(self, stem: str, type: Type) -> Variable:
        """Declares a numbered variable that is assigned to later."""
        variable = Variable(type, self._names.numbered(stem), mutable=True)
        self.add(Declare(variable))
        return variable

    def reserve(self, name: str, type: Type) -> Variable:
        """A mutable variable for the caller to declare, since expressions need it before its scope is open."""
        return Variable(type, self._names.exclusive(name), mutable=True)

    def _local(self, stem: str, type: Type, *, mutable: bool = False) -> Variable:
        name = self._names.local(stem, lambda name: any(name in scope.names for scope in self._scopes()))
        self.scope.names.add(name)
        return Variable(type, name, mutable)

    # ---- Scopes. A block joins its parent when it is closed, so that what was hoisted out of it comes before it.

    @contextmanager
    def at(self, scope: Scope) -> Iterator[list[Statement]]:
        """Makes `scope` the current one, and gives its statements."""
        previous, self.scope = self.scope, scope
        yield scope.body
        self.scope = previous

    @contextmanager
    def block(self) -> Iterator[None]:
        with self.at(Scope(self.scope, [])) as body:
            yield
        self.add(Block(body=body))

    @contextmanager
    def when(self, *predicates: Expression | None, sealed: bool = False) -> Iterator[None]:
        """Opens an `if` on all the predicates that are not None. Without any it opens nothing."""
        predicate = all_of(*predicates)
        if predicate is None:
            yield
            return
        with self.at(Scope(self.scope, [], sealed)) as body:
            yield
        self.add(If(predicate, body=body))

    @contextmanager
    def unrolled_loop(self, counter: Var, unroll: int | None = None) -> Iterator[Variable]:
        """Opens a loop over all values of `counter`, which is fully unrolled unless `unroll` is given."""
        with self.at(Scope(self.scope, [])) as body:
            variable = self._local(counter.name, COUNTER)
            self.bind(counter, variable)
            yield variable
        self.add(UnrolledLoop(variable, counter.extent, unroll or counter.extent, body=body))

    @contextmanager
    def strided_loop(
        self, stem: str, start: Expression, stop: Expression, step: Expression, *, sealed: bool = False
    ) -> Iterator[Variable]:
        with self.at(Scope(self.scope, [], sealed)) as body:
            variable = self._local(stem, INDEX)
            yield variable
        self.add(StridedLoop(variable, start, stop, step, body=body))

    @contextmanager
    def procedure(self, stem: str, **parameters: Type) -> Iterator[Procedure]:
        variable = self._local(stem, Signature(tuple(parameters.values()), VOID))
        with self.at(Scope(self.scope, [])) as body:
            procedure = Procedure(variable, tuple(self._local(*each) for each in parameters.items()), body=body)
            yield procedure
        self.add(procedure)

    def _scopes(self) -> Iterator[Scope]:
        scope: Scope | None = self.scope
        while scope is not None:
            yield scope
            scope = scope.parent

    def outermost_scope_for(self, variables: frozenset[Var]) -> Scope:
        """How far out a value that depends on `variables` can be hoisted."""
        return next(scope for scope in self._scopes() if scope.sealed or not variables.isdisjoint(scope.indices))

    def knows(self, key: Hashable) -> bool:
        return any(key in scope.known for scope in self._scopes())

    def known(self, key: Hashable) -> Expression:
        return self.resolve(next(scope.known[key] for scope in self._scopes() if key in scope.known))

    # ---- Indices

    def bind(self, index: Var, value: Expression) -> None:
        """Gives `index` its value for the rest of the current scope."""
        self.scope.indices[index] = value

    def define_index(self, index: Var, value: Operand) -> Variable:
        self.widen_index(index.extent)
        self.bind(index, variable := self.define(index.name, value))
        return variable

    def checked_index(self, position: Expression, extent: int) -> Expression:
        """A bad position becomes 0, and is reported when the thread ends. A branch here would keep loads apart."""
        if self._index_failed is None:
            self._index_failed = self.reserve("index_failed", BOOL)
        return intrinsics.checked_index(position, self.size("limit", extent), self._index_failed)

    def value_of(self, index: Named) -> Expression:
        if isinstance(index, Reciprocal):
            return self.parameters.changing(index.value, torch.int64)
        if not isinstance(index, Var):
            return self.parameters.changing(index)
        for scope in self._scopes():
            if index in scope.indices:
                return scope.indices[index]
        raise InvalidKernel(f"in kernel {self.name}, the index {index} is used where it has no value")

    def resolve(self, expression: Expression) -> Expression:
        """Replaces each placeholder by the current value of its index variable."""
        return substitute(expression, self.value_of)

    def index(self, expr: Expr) -> Expression:
        self.widen_index(expr.magnitude)
        return index_expression(expr, self.value_of)

    def predicate(self, conditions: Predicate) -> Expression | None:
        """The test that all `conditions` are at least zero, or None if there are none."""
        for condition in conditions:
            self.widen_index(condition.magnitude + 1)
        return all_of(*(comparison_with_zero(condition, self.value_of) for condition in conditions))

    def axis_values(self, flat: Expr, axes: Sequence[Var]) -> dict[Var, Expr]:
        """The axes as expressions of their flat position. Without simplification `define_axes` takes its place."""
        return unravel(flat, axes) if self.simplify else {}

    def define_axes(self, flat: Var, axes: Sequence[Var]) -> None:
        """Without simplification, each axis is a variable of its own."""
        if self.simplify:
            return
        for position, axis in enumerate(axes):
            inner, extent = (self.size("", n, dynamic=False) for n in (extent_of(axes[position + 1 :]), axis.extent))
            value = self.value_of(flat) // inner % extent
            self.bind(axis, self.temporary("axis", value, INDEX))
