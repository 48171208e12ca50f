"""The parts of a program. All are immutable, and compare by identity.

Statements run in order. Each value is defined once, but the memory behind a tensor can be written, and several values
can be views of it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from ..indexing.sizes import Formula, typical
from ..ir.graph import Number, Shape

Source = tuple[str, int]  # A file and a line of the user's code.
AnyStatement = TypeVar("AnyStatement", bound="Statement")

UNKNOWN_SIZE = -1  # Of an axis whose size is known only at run time, and has no symbol. Only calls touch such a tensor.

new_statement_id = itertools.count().__next__


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Without a dtype it is any other object, such as a number that is known only at run time."""

    shape: Shape = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    requires_grad: bool = False
    fusible: bool = True  # Whether our kernels can read and write such a tensor.

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @cached_property
    def numel(self) -> int:
        return math.prod(size for size in self.shape if size != UNKNOWN_SIZE) if self.is_tensor else 0

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is None else self.numel * self.dtype.itemsize

    @property
    def typical_bytes(self) -> int:
        """What a heuristic goes by. For static sizes it is `nbytes`."""
        return typical(self.nbytes)

    def like(self) -> Value:
        """A new value with the same shape, dtype and device. It does not require a gradient."""
        return replace(self, requires_grad=False)

    def __repr__(self) -> str:
        return "<object>" if self.dtype is None else f"<{str(self.dtype).removeprefix('torch.')}{list(self.shape)}>"


@dataclass(frozen=True, eq=False)
class Scalar:
    """An operand of rank 0 that its op converts to `dtype`: a literal, a number given at run time, or a tensor."""

    source: Number | Value
    dtype: torch.dtype
    shape = ()
    numel = 1


Operand = Value | Scalar


@dataclass(frozen=True, eq=False, kw_only=True)
class Statement:
    operands: tuple[Operand, ...]
    results: tuple[Value, ...]
    backward: bool = False
    source: Source | None = None
    fusible: bool = False
    recomputable: bool = True  # Running it again later would give the same results.
    checkpoint: Hashable = None  # The identity of the activation checkpoint that it is in, if it is in the forward.
    # What writes add to the data flow: the ids of statements that must run first, and of those that it must not share
    # a region with.
    after: tuple[int, ...] = ()
    apart: tuple[int, ...] = ()
    id: int = field(default_factory=new_statement_id)  # A pass that edits a statement keeps its id.

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The values among the operands, those inside scalars included."""
        sources = (operand.source if isinstance(operand, Scalar) else operand for operand in self.operands)
        return tuple(source for source in sources if isinstance(source, Value))

    @property
    def written(self) -> tuple[Value, ...]:
        """The inputs whose memory it changes."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether it has to run even if nothing reads its results."""
        return bool(self.written)

    def reading(self: AnyStatement, replacements: Mapping[Value, Value]) -> AnyStatement:
        """The same statement, with these of its inputs replaced."""
        if all(replacements.get(value, value) is value for value in self.inputs):
            return self
        return replace(self, operands=tuple(_replaced(operand, replacements) for operand in self.operands))


def _replaced(operand: Operand, replacements: Mapping[Value, Value]) -> Operand:
    if isinstance(operand, Value):
        return replacements.get(operand, operand)
    if isinstance(operand.source, Value) and operand.source in replacements:
        return Scalar(replacements[operand.source], operand.dtype)
    return operand


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Statement):
    """An op of the IR, or one of the four that `ops.py` adds. It has one result. Outside a region, torch runs it."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fusible: bool = True
    is_view: bool = False  # The frontend knows that it copies nothing, which the passes cannot tell of a reshape.

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def device(self) -> torch.device:
        assert self.result.device is not None
        return self.result.device

    @property
    def written(self) -> tuple[Value, ...]:
        return self.inputs[1:] if self.name == "write" else ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Statement):
    """Work that the passes cannot look into, such as a matmul. Its operands are all values."""

    name: str
    # Computes the tuple of results from the operands and `attrs`. It is None where only the frontend can run the call.
    function: Callable[..., tuple[Any, ...]] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Any = None  # What the frontend made it from, and needs in order to emit it.
    writes: tuple[int, ...] = ()  # Positions among the operands.
    aliases: tuple[tuple[int, int], ...] = ()  # The positions of a result and of an operand that may share memory.
    is_pure: bool = True  # Equal operands give equal results. So it draws no random numbers, for one.
    is_effect: bool = False  # It does more than to compute and write tensors, as printing does.
    sees_strides: bool = True  # The strides of its operands may show in its results.
    reads_addresses: bool = False  # Other strides or another offset of an operand would give other values.

    @property
    def written(self) -> tuple[Value, ...]:
        return tuple(self.inputs[position] for position in self.writes)

    @property
    def has_effects(self) -> bool:
        return self.is_effect or bool(self.writes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Call):
    """Its operands begin with the query, the key, the value and any mask. A second result is the backward's tape."""

    has_mask: bool = False
    is_causal: bool = False
    mask_gradient: bool = False  # Whether the backward has to give the mask a gradient.
    draw: Hashable = None  # With dropout: the identity of its random numbers, which a recomputation shares.
    # From a boolean mask, the query, the key and the value to the mask that torch would add to the scores.
    make_additive: Callable[..., tuple[Any]] | None = None

    @property
    def query_key_value(self) -> tuple[Value, ...]:
        return self.inputs[:3]

    @property
    def mask(self) -> Value | None:
        return self.inputs[3] if self.has_mask else None

    @property
    def tape(self) -> Value | None:
        return self.results[1] if len(self.results) > 1 else None

    def without_mask(self, *, is_causal: bool) -> Attention:
        return replace(self, operands=(*self.operands[:3], *self.operands[4:]), has_mask=False, is_causal=is_causal)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionBackward(Call):
    """From a cotangent and a tape to the gradients of the query, the key, the value and any floating-point mask."""

    @property
    def tape(self) -> Value:
        return self.inputs[1]

    @property
    def mask_gradient(self) -> Value | None:
        return self.results[3] if len(self.results) > 3 else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Call):
    """Its operands begin with the input and the weight."""

    @property
    def image(self) -> Value:
        return self.inputs[0]

    @property
    def weight(self) -> Value:
        return self.inputs[1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Call):
    """`left @ right + bias`, where `right` is a matrix and any bias a vector. All have the same dtype."""

    has_bias_first: bool = False  # As in `addmm`. Otherwise it is the last operand, if there is one.
    is_transposed: bool = False  # As in `linear`, `right` has a row for each output.

    @property
    def left(self) -> Value:
        return self.inputs[1 if self.has_bias_first else 0]

    @property
    def right(self) -> Value:
        return self.inputs[2 if self.has_bias_first else 1]

    @property
    def bias(self) -> Value | None:
        return self.inputs[0 if self.has_bias_first else 2] if len(self.inputs) > 2 else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Region(Statement):
    """Ops that become one fusion. Its operands are what they read from outside, and its results what outside reads."""

    ops: tuple[Op, ...]

    @staticmethod
    def of(ops: Iterable[Op], results: Iterable[Value]) -> Region:
        ops = tuple(ops)
        made = {op.result for op in ops}
        operands = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        return Region(
            ops=ops,
            operands=tuple(operands),
            results=tuple(results),
            backward=ops[-1].backward,
            recomputable=all(op.recomputable for op in ops),
        )

    @property
    def device(self) -> torch.device:
        return self.ops[-1].device

    @property
    def written(self) -> tuple[Value, ...]:
        return tuple(value for op in self.ops for value in op.written)

    def reading(self, replacements: Mapping[Value, Value]) -> Region:
        return Region.of((op.reading(replacements) for op in self.ops), self.results)


@dataclass(frozen=True, eq=False)
class Program:
    """The forward maps `arguments` to `results`. The backward maps `cotangents`, and what it saved, to `gradients`."""

    arguments: tuple[Value, ...]
    statements: tuple[Statement, ...]
    results: tuple[Value, ...]
    cotangents: tuple[Value, ...] = ()
    gradients: tuple[Value, ...] = ()
    overlapping: tuple[tuple[Value, ...], ...] = ()  # Groups of arguments that share memory.
    # With symbolic sizes: the arguments that nobody passes, since each is a number that is computed from the symbols.
    formulas: Mapping[Value, Formula] = field(default_factory=dict)
    # For each symbol that depends on data: the result of a call that tells it, and the axis if that is a tensor.
    counts: Mapping[str, tuple[Value, int | None]] = field(default_factory=dict)

    @property
    def returned(self) -> tuple[Value, ...]:
        return (*self.results, *self.gradients)

    @property
    def forward(self) -> list[Statement]:
        return [statement for statement in self.statements if not statement.backward]

    @property
    def backward(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.backward]

    def flattened(self) -> Iterator[Statement]:
        """The statements, with each region's ops in its place."""
        for statement in self.statements:
            yield from statement.ops if isinstance(statement, Region) else (statement,)

    def saved(self) -> list[Value]:
        """The values of the forward that the backward reads."""
        own = {*self.cotangents, *(result for statement in self.backward for result in statement.results)}
        read = [*(value for statement in self.backward for value in statement.inputs), *self.gradients]
        return [value for value in dict.fromkeys(read) if value not in own and value not in self.formulas]

    def with_statements(
        self, statements: Iterable[Statement], returning: Mapping[Value, Value] | None = None
    ) -> Program:
        """`returning` replaces values among the results and the gradients."""
        returning = returning or {}
        return replace(
            self,
            statements=tuple(statements),
            results=tuple(returning.get(value, value) for value in self.results),
            gradients=tuple(returning.get(value, value) for value in self.gradients),
        )
