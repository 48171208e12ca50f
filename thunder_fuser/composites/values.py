"""A value of a program with a tensor's operators, so that formulas read as they would in torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import torch

from ..indexing.sizes import Formula, current, is_count, known_equal, upper
from ..ir import OPS, Kind
from ..ir.graph import NARROW_FLOATS, WIDE_NUMBERS, Number, Shape
from ..ir.infer import broadcast_shapes
from ..program import ProgramBuilder, Scalar, Value
from ..program.ops import CONTIGUOUS, SUGGESTED


class Traced:
    """Each operation adds ops to the builder.

    Every elementwise op of the IR is a method, as in `x.exp()`, `x.maximum(0.0)` and `x.eq(y)`. Operands are promoted
    and broadcast as in torch.
    """

    def __init__(self, builder: ProgramBuilder, value: Value) -> None:
        assert value.dtype is not None and value.device is not None
        self.builder, self.value = builder, value
        self.shape: Shape = value.shape
        self.dtype: torch.dtype = value.dtype
        self.device: torch.device = value.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return self.value.numel

    @property
    def is_empty(self) -> bool:
        """Whether it never has elements. Unlike `numel`, this asks nothing of a size that depends on data."""
        return upper(self.numel) == 0

    def apply(self, op: str, *others: Traced | Number, **attrs: Any) -> Traced:
        """Any op, on exactly these operands."""
        return self._traced(self.builder.apply(op, self.value, *map(_unwrapped, others), **attrs))

    def __getattr__(self, op: str) -> Callable[..., Traced]:
        if op not in OPS or OPS[op].kind is not Kind.ELEMENTWISE:
            raise AttributeError(f"there is no elementwise op named {op!r}")
        return partial(elementwise, op, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("the elements of a tensor are not known while it is traced")

    # New tensors on the same device.

    def full(self, value: Number, shape: Sequence[int] = (), dtype: torch.dtype | None = None) -> Traced:
        return self._traced(self.builder.full(Scalar(value, dtype or self.dtype), shape=shape, device=self.device))

    def zeros_like(self) -> Traced:
        return self.full(0, self.shape)

    def arange(self, length: int, dtype: torch.dtype) -> Traced:
        return self._traced(self.builder.iota(length=length, start=0, step=1, dtype=dtype, device=self.device))

    def positions(self, axis: int) -> Traced:
        """The position of each element along the axis."""
        count = self.shape[axis]
        dtype = torch.int32 if not is_count(count) and count < 2**31 else torch.int64
        return self.arange(count, dtype).broadcast(self.shape, (axis,))

    def draw(self) -> Traced:
        """New float32 uniforms in [0, 1), of this shape."""
        return self._traced(self.builder.next_draw(self.shape, self.device))

    # Dtypes.

    def to(self, dtype: torch.dtype) -> Traced:
        return self if dtype == self.dtype else self.apply("cast", dtype=dtype)

    def widened(self) -> Traced:
        """The tensor in float32 if it is a 16-bit float, and otherwise as it is."""
        return self.to(torch.float32) if self.dtype in NARROW_FLOATS else self

    def accumulable(self) -> Traced:
        """The tensor as a float or an integer of at least 32 bits, in which sums can be kept."""
        if self.dtype in WIDE_NUMBERS:
            return self
        return self.to(torch.float32 if self.dtype.is_floating_point else torch.int32)

    # Shapes.

    def with_an_axis(self) -> Traced:
        """Torch lets `dim` name the axis that a tensor of rank 0 lacks."""
        return self.reshape(self.shape or (1,))

    def reshape(self, shape: Sequence[int]) -> Traced:
        return self if known_equal(tuple(shape), self.shape) else self.apply("reshape", shape=shape)

    def broadcast(self, shape: Sequence[int], axes: Iterable[int] | None = None) -> Traced:
        """`axes` are those of the result that this tensor has. By default they are the last."""
        if known_equal(tuple(shape), self.shape):
            return self
        own = range(len(shape) - self.ndim, len(shape)) if axes is None else axes
        return self.apply("broadcast", shape=tuple(shape), axes=tuple(own))

    def broadcast_along(self, axes: Sequence[int], shape: Sequence[int]) -> Traced:
        """Undoes a reduction of `shape` over `axes`."""
        return self.broadcast(shape, (axis for axis in range(len(shape)) if axis not in axes))

    def slice(self, start: Sequence[int], stop: Sequence[int], step: Sequence[int] | None = None) -> Traced:
        return self.apply("slice", start=start, stop=stop, step=step or (1,) * self.ndim)

    def narrow(self, axis: int, start: int, length: int) -> Traced:
        starts, stops = [0] * self.ndim, list(self.shape)
        starts[axis], stops[axis] = start, start + length
        return self.slice(starts, stops)

    def laid_out(self, layout: str = CONTIGUOUS, *like: Traced) -> Traced:
        """With the strides that eager gives the composite's result. It may be a view, so call it on a new tensor."""
        if upper(self.numel) < 2 or self.ndim < 2:
            return self
        if layout == CONTIGUOUS or (layout == SUGGESTED and self.ndim not in (4, 5)):
            return self.apply("lay_out", layout=CONTIGUOUS)
        return self.apply("lay_out", *like, layout=layout)

    # Reductions.

    def sum(self, axes: Iterable[int]) -> Traced:
        """Over no axes, it is the tensor itself."""
        axes = sorted(axes)
        return self.widened().apply("sum", axes=axes).to(self.dtype) if axes else self

    def sum_to(self, shape: Sequence[int]) -> Traced:
        """Undoes a broadcast from `shape`."""
        sizes = (1,) * (self.ndim - len(shape)) + tuple(shape)
        return self.sum(axis for axis, size in enumerate(sizes) if size != self.shape[axis]).reshape(shape)

    # Effects and calls.

    def copy_(self, source: Traced, *, differentiable: bool = True) -> Traced:
        """Overwrites this tensor, and returns it under its new name."""
        differentiable = differentiable and self.builder.grad_enabled
        return self._traced(self.builder.write(source.to(self.dtype).value, self.value, differentiable=differentiable))

    def call(
        self, function: Callable[..., tuple[torch.Tensor]], *others: Traced, result_shape: Shape, **attrs: Any
    ) -> Traced:
        """Has `function` make one new tensor of this dtype at run time, outside any kernel of ours."""
        result = Value(result_shape, self.dtype, self.device)
        self.builder.call(function, self.value, *(other.value for other in others), results=[result], **attrs)
        return self._traced(result)

    # Operators.

    def __neg__(self) -> Traced:
        return self.neg()

    def __add__(self, other: Traced | Number) -> Traced:
        return _arithmetic("add", self, other)

    def __sub__(self, other: Traced | Number) -> Traced:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Number) -> Traced:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Traced | Number) -> Traced:
        return _arithmetic("mul", self, other)

    def __truediv__(self, other: Traced | Number) -> Traced:
        return _arithmetic("div", self, other)

    def __rtruediv__(self, other: Number) -> Traced:
        return _arithmetic("div", other, self)

    def __and__(self, other: Traced) -> Traced:
        return self.bitwise_and(other)

    def __or__(self, other: Traced) -> Traced:
        return self.bitwise_or(other)

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return self.eq(other) if isinstance(other, Traced | Number | Formula) else NotImplemented

    def __ne__(self, other: object) -> Traced:  # type: ignore[override]
        return self.ne(other) if isinstance(other, Traced | Number | Formula) else NotImplemented

    def __lt__(self, other: Traced | Number) -> Traced:
        return self.lt(other)

    def __le__(self, other: Traced | Number) -> Traced:
        return self.le(other)

    def __gt__(self, other: Traced | Number) -> Traced:
        return self.gt(other)

    def __ge__(self, other: Traced | Number) -> Traced:
        return self.ge(other)

    __radd__, __rmul__ = __add__, __mul__
    __hash__ = object.__hash__

    def _traced(self, value: Value) -> Traced:
        return Traced(self.builder, value)


def tensors(values: Iterable[object]) -> list[Traced]:
    return [value for value in values if isinstance(value, Traced)]


def result_type(*operands: Traced | Number) -> torch.dtype:
    given = tensors(operands)
    if len({x.dtype for x in given}) == 1 and (len(given) == len(operands) or given[0].dtype.is_floating_point):
        return given[0].dtype
    return promoted([(x.dtype, x.ndim) for x in given], (x for x in operands if not isinstance(x, Traced)))


def promoted(dtypes_and_ranks: Sequence[tuple[torch.dtype, int]], numbers: Iterable[Number]) -> torch.dtype:
    """Eager's promotion: tensors with axes outrank those of rank 0, and those numbers, unless of a lower category."""
    ranked: list[Any] = []
    for rank in (1, 0):
        if found := [dtype for dtype, own_rank in dtypes_and_ranks if min(own_rank, 1) == rank]:
            ranked.append(torch.empty((1,) * rank, dtype=reduce(torch.promote_types, found), device="meta"))
    ranked += map(current, numbers)
    return reduce(lambda a, b: a.to(torch.result_type(a, b)), ranked).dtype


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    return broadcast_shapes(*dict.fromkeys(shapes))


def broadcast_tensors(*operands: Traced) -> list[Traced]:
    shape = broadcast_shape(x.shape for x in operands)
    return [x.broadcast(shape) for x in operands]


def elementwise(op: str, *operands: Traced | Number, dtype: torch.dtype | None = None) -> Traced:
    """`op` on the operands, converted to `dtype`, which by default is their promotion."""
    given = tensors(operands)
    dtype, shape = dtype or result_type(*operands), broadcast_shape(x.shape for x in given)
    ready = (x.broadcast(shape).to(dtype).value if isinstance(x, Traced) else x for x in operands)
    return Traced(given[0].builder, given[0].builder.apply(op, *ready))


def _arithmetic(op: str, a: Traced | Number, b: Traced | Number) -> Traced:
    """As in eager, a number beside a 16-bit tensor keeps its precision."""
    dtype = result_type(a, b)
    return elementwise(op, a, b, dtype=torch.float32 if dtype in NARROW_FLOATS else dtype).to(dtype)


def where(condition: Traced, a: Traced | Number, b: Traced | Number, dtype: torch.dtype | None = None) -> Traced:
    """Between two numbers it needs `dtype`."""
    dtype, shape = dtype or result_type(a, b), broadcast_shape(x.shape for x in tensors((condition, a, b)))
    choices = (x.broadcast(shape).to(dtype).value if isinstance(x, Traced) else Scalar(x, dtype) for x in (a, b))
    return Traced(condition.builder, condition.builder.where(condition.broadcast(shape).value, *choices))


def one_hot(index: Traced, values: Traced, axis: int) -> Traced:
    """`values` where the position along `axis` is `index`, and zero elsewhere. Both have the result's shape."""
    positions = index.positions(axis)
    return where(positions.eq(index.to(positions.dtype)), values, 0.0)


def _unwrapped(operand: Traced | Number) -> Value | Number:
    return operand.value if isinstance(operand, Traced) else operand
