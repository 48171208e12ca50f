"""Foresees the layouts that a program's later fusions will get, so that all their kernels compile side by side.

A fusion that needs a new plan starts a walk over the program on meta tensors:

    a, = Fusion0(x)        It needs a plan, and the layout of x is known. The plan tells that of a.
    b = matmul(a, w)       The frontend knows the strides of b, or else they are guessed.
    c = permute(b)         A view is worked out.
    d, = Fusion1(c)        It is planned for the layout of c, and its kernels start to compile.

A guess only fills the caches. A fusion that then meets other layouts plans again, and starts another walk.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .indexing.sizes import evaluated
from .indexing.strides import dense_strides
from .ir import OPS, Kind
from .ir.graph import Shape
from .program import Call, Program, Region, Statement, Value
from .program.fusion_graph import FusionGraph
from .program.ops import has_kind, is_op
from .program.statements import Attention, AttentionBackward, Convolution
from .runtime import guesses, torch_calls

if TYPE_CHECKING:
    from .fusion import Fusion

_MAX_WALKS = 4  # For one direction and its sizes. Where guesses keep failing, more walks would take quadratic time.


@dataclass(eq=False)
class Member:
    """A region's place in the walk. Its `look_ahead` is for the fusion that the frontend then puts here."""

    lookahead: Lookahead
    region: Region
    arguments: Sequence[Value]
    symbols: Sequence[str]
    fusion: Fusion | None = None

    def look_ahead(self, sizes: Sequence[int], args: Sequence[Any], pool: ThreadPoolExecutor) -> None:
        self.lookahead.walk(self, dict(zip(self.symbols, sizes, strict=False)), args, pool)


class Lookahead:
    """`strides` are those that the frontend knows, of the program's inputs and of the results of calls."""

    def __init__(self, program: Program, strides: Mapping[Value, Shape] | None = None) -> None:
        self.sizes: tuple[Sequence[str], Sequence[int]] = (), ()  # The symbols, and their values in the running call.
        self._program, self._strides = program, strides or {}
        self._members: dict[Statement, Member] = {}
        self._recent_walks: list[Any] = []

    def add(self, region: Region, lowered: FusionGraph) -> Member:
        self._members[region] = member = Member(self, region, lowered.arguments, lowered.symbols)
        return member

    def walk(self, start: Member, own_sizes: dict[str, int], args: Sequence[Any], pool: ThreadPoolExecutor) -> None:
        """Plans the fusions after `start` in its direction. Earlier ones are only asked how their results lie."""
        sizes, backward = dict(zip(*self.sizes, strict=False)) | own_sizes, start.region.backward
        if self._recent_walks.count((backward, sizes)) == _MAX_WALKS:
            return
        self._recent_walks = [*self._recent_walks[1 - _MAX_WALKS :], (backward, sizes)]
        walk, is_ahead = _Walk(self._strides, sizes), False
        for statement in (*self._program.forward, *(self._program.backward if backward else ())):
            # A size may depend on data, and a guess may not compile. A fault that is real will show in the real call.
            with suppress(Exception), torch_calls.without_modes():
                if statement is start.region:
                    is_ahead = True
                    walk.observe(start.arguments, args)
                if (member := self._members.get(statement)) and member.fusion:
                    walk.through_fusion(member, member.fusion, pool if is_ahead else None)
                else:
                    walk.through(statement)


class _Walk:
    def __init__(self, strides: Mapping[Value, Shape], sizes: Mapping[str, int]) -> None:
        self._strides, self._sizes = strides, sizes
        self._known: dict[Value, Any] = {}  # A meta tensor, or for the tape of attention its operands.

    def observe(self, values: Sequence[Value], args: Sequence[Any]) -> None:
        given = zip(values, args, strict=False)  # Under Thunder, numbers that change between traces may follow.
        self._known |= {value: guesses.like(arg) for value, arg in given if isinstance(arg, Tensor)}

    def through_fusion(self, member: Member, fusion: Fusion, pool: ThreadPoolExecutor | None) -> None:
        executable = fusion._executable_at(tuple(self._sizes[name] for name in member.symbols))
        args = [self._tensor(x) if x.device == member.region.device else 0 for x in member.arguments]
        args += [0] * (len(executable.graph.inputs) - len(args))
        self._known.update(zip(member.region.results, executable.foresee(args, pool) or (), strict=False))

    def through(self, statement: Statement) -> None:
        """A result that this leaves unknown has the frontend's strides, or is taken to be contiguous."""
        known, results = self._known, statement.results
        if has_kind(statement, Kind.REINDEX) or is_op(statement, "clone"):
            meaning: Any = OPS[statement.name].aten
            attrs = evaluated(dict(statement.attrs), self._sizes)
            known[results[0]] = meaning(*map(self._tensor, statement.inputs), **attrs)
        elif is_op(statement, "alias", "write"):
            known[results[0]] = self._tensor(statement.inputs[-1])
        elif isinstance(statement, Attention | Convolution):
            self._lay_out_like(results[0], self._tensor(statement.inputs[0]))
            if isinstance(statement, Attention) and statement.tape:
                known[statement.tape] = list(map(self._tensor, statement.query_key_value))
        elif isinstance(statement, AttentionBackward):
            for gradient, operand in zip(results, known[statement.tape], strict=False):
                self._lay_out_like(gradient, operand)
        elif isinstance(statement, Call):
            for result, operand in ((results[at], statement.inputs[of]) for at, of in statement.aliases):
                if result not in self._strides and self._shape(result) == self._shape(operand):
                    self._lay_out_like(result, self._tensor(operand))

    def _lay_out_like(self, value: Value, other: Tensor) -> None:
        assert value.dtype is not None
        shape, order = self._shape(value), sorted(range(other.ndim), key=lambda axis: -other.stride()[axis])
        self._known[value] = guesses.guess(shape, dense_strides(shape, order), value.dtype)

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._known:
            assert value.dtype is not None
            shape, strides = self._shape(value), evaluated(self._strides.get(value), self._sizes)
            self._known[value] = guesses.guess(shape, strides or dense_strides(shape), value.dtype)
        return self._known[value]

    def _shape(self, value: Value) -> Shape:
        return evaluated(value.shape, self._sizes)
