"""Type rules. Each takes an op's operands and attributes, and returns its shape and dtype or raises GraphError."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ..indexing.integers import ceil_div
from ..indexing.sizes import current, is_count, is_integer, is_static
from .graph import (
    COMBINERS,
    FLOATS,
    INTEGERS,
    MAX_TOP_K,
    PRESERVED,
    STORABLE,
    SUGGESTED,
    WIDE_NUMBERS,
    GraphError,
    Node,
    Number,
    Shape,
)

Type = tuple[Shape, torch.dtype]
Dtypes = tuple[torch.dtype, ...]


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise GraphError(complaint)


def _supported(dtype: torch.dtype, dtypes: Dtypes = STORABLE) -> torch.dtype:
    require(dtype in dtypes, f"{dtype} is not supported")
    return dtype


def _sizes(shape: Shape) -> Shape:
    require(all(is_integer(size) and size >= 0 for size in shape), f"{shape} is not a shape")
    return shape


def _axes(rank: int, axes: tuple[int, ...]) -> None:
    require(all(type(axis) is int and 0 <= axis < rank for axis in axes), f"{axes} are not axes of rank {rank}")
    require(len(set(axes)) == len(axes), f"{axes} names an axis twice")


def _common_shape(args: tuple[Node, ...]) -> Shape:
    shapes = [arg.shape for arg in args if arg.shape]
    if not _all_equal(shapes):
        raise GraphError(f"the operands' shapes differ: {sorted(set(shapes), key=current)}")
    return shapes[0] if shapes else ()


def _all_equal(shapes: list[Shape]) -> bool:
    """A set would tell apart two symbolic sizes that are equal in this call."""
    return all(shape == shapes[0] for shape in shapes[1:])


def _common_dtype(args: tuple[Node, ...]) -> torch.dtype:
    require(len({arg.dtype for arg in args}) == 1, f"the operands' dtypes differ: {[arg.dtype for arg in args]}")
    return args[0].dtype


def tensor(*, shape: Shape, dtype: torch.dtype) -> Type:
    return _sizes(shape), _supported(dtype)


def scalar(*, dtype: torch.dtype) -> Type:
    return (), _supported(dtype)


def constant(*, value: Number, dtype: torch.dtype) -> Type:
    return (), _supported(dtype)


def iota(*, length: int, start: int, step: int, dtype: torch.dtype) -> Type:
    require(is_integer(start) and is_integer(step), "start and step must be integers")
    return _sizes((length,)), _supported(dtype, INTEGERS)


def uniform(seed: Node, offset: Node, *, shape: Shape) -> Type:
    require(all(arg.shape == () and arg.dtype == torch.int64 for arg in (seed, offset)), "needs two int64 scalars")
    return _sizes(shape), torch.float32


def full(value: Node, *, shape: Shape) -> Type:
    require(value.shape == (), "the value must have rank 0")
    return _sizes(shape), value.dtype


def cast(x: Node, *, dtype: torch.dtype) -> Type:
    return x.shape, _supported(dtype)


def elementwise(arity: int, dtypes: Dtypes, result: torch.dtype | None, *args: Node) -> Type:
    require(len(args) == arity, f"takes {arity} operands, not {len(args)}")
    dtype = _supported(_common_dtype(args), dtypes)
    return _common_shape(args), result or dtype


def where(condition: Node, a: Node, b: Node) -> Type:
    require(condition.dtype == torch.bool, "the condition must be bool")
    return _common_shape((condition, a, b)), _common_dtype((a, b))


def broadcast(x: Node, *, shape: Shape, axes: tuple[int, ...]) -> Type:
    _axes(len(shape), axes)
    require(len(axes) == len(x.shape) and list(axes) == sorted(axes), "needs a rising axis for each of the operand's")
    fits = all(size in (1, shape[axis]) for size, axis in zip(x.shape, axes, strict=True))
    require(fits, f"{x.shape} does not broadcast to {shape}")
    return _sizes(shape), x.dtype


def reshape(x: Node, *, shape: Shape) -> Type:
    require(math.prod(_sizes(shape)) == x.numel, f"{x.shape} does not reshape to {shape}")
    return shape, x.dtype


def permute(x: Node, *, order: tuple[int, ...]) -> Type:
    require(sorted(order) == list(range(len(x.shape))), f"{order} is not a permutation of rank {len(x.shape)}")
    return tuple(x.shape[axis] for axis in order), x.dtype


def contiguous(x: Node, *, order: tuple[int, ...]) -> Type:
    permute(x, order=order)
    return x.shape, x.dtype


def clone_like(x: Node, *like: Node, layout: str) -> Type:
    """The tensors `like` count only for their strides."""
    require(layout in (PRESERVED, SUGGESTED), f"{layout!r} is neither 'preserved' nor 'suggested'")
    require(like and all(len(other.shape) == len(x.shape) for other in like), "needs tensors of the operand's rank")
    require(layout == SUGGESTED or all(other.shape == x.shape for other in like), "the shapes differ")
    return x.shape, x.dtype


def slice_(x: Node, *, start: Shape, stop: Shape, step: Shape) -> Type:
    require(len(start) == len(stop) == len(step) == len(x.shape), "needs a start, stop and step for each axis")
    bounds = list(zip(start, stop, step, x.shape, strict=True))
    require(all(is_integer(number) for numbers in bounds for number in numbers), "the bounds must be integers")
    require(all(0 <= lo <= hi <= size and by > 0 for lo, hi, by, size in bounds), f"reaches outside {x.shape}")
    return tuple(ceil_div(hi - lo, by) for lo, hi, by, _ in bounds), x.dtype


def flip(x: Node, *, axes: tuple[int, ...]) -> Type:
    _axes(len(x.shape), axes)
    return x.shape, x.dtype


def window(x: Node, *, axis: int, size: int, step: int, dilation: int) -> Type:
    """As `Tensor.unfold`: `axis` counts the windows, and a new last axis runs along each."""
    _axes(len(x.shape), (axis,))
    require(all(is_integer(n) and n > 0 for n in (size, step, dilation)), "size, step and dilation must be positive")
    reach = (size - 1) * dilation + 1
    require(reach <= x.shape[axis], f"a window over {reach} elements does not fit in {x.shape[axis]}")
    return (*x.shape[:axis], (x.shape[axis] - reach) // step + 1, *x.shape[axis + 1 :], size), x.dtype


def cat(*pieces: Node, axis: int) -> Type:
    require(pieces, "needs a piece")
    first = pieces[0].shape
    for piece in pieces:
        _axes(len(piece.shape), (axis,))
    require(_all_equal([p.shape[:axis] + p.shape[axis + 1 :] for p in pieces]), "the pieces differ off the axis")
    return (*first[:axis], sum(p.shape[axis] for p in pieces), *first[axis + 1 :]), _common_dtype(pieces)


def pad(x: Node, value: Node, *, widths: tuple[tuple[int, int, int], ...]) -> Type:
    require(value.shape == (), "the value must have rank 0")
    require(len(widths) == len(x.shape), "needs (before, after, between) for each axis")
    require(all(between >= 0 for _, _, between in widths), "cannot pad by less than 0 between elements")
    shape = tuple(lo + n + (gap and max(n - 1, 0) * gap) + hi for n, (lo, hi, gap) in zip(x.shape, widths, strict=True))
    return _sizes(shape), _common_dtype((x, value))


def _indexable(x: Node, index: Node, axis: int) -> None:
    _axes(len(x.shape), (axis,))
    _supported(index.dtype, INTEGERS)
    require(x.shape[axis] > 0 or index.numel == 0, "cannot index an empty axis")


def take(x: Node, index: Node, *, axis: int) -> Type:
    _indexable(x, index, axis)
    return (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype


def gather(x: Node, index: Node, *, axis: int) -> Type:
    _indexable(x, index, axis)
    require(len(x.shape) == len(index.shape), "the index must have the operand's rank")
    fits = all(i == axis or size <= x.shape[i] for i, size in enumerate(index.shape))
    require(fits, "the index is larger than the operand off the axis")
    return index.shape, x.dtype


def scatter(base: Node, values: Node, *indices: Node, axes: Shape, combine: str, ordered: bool) -> Type:
    """Each value goes to its own position in `base`, except along `axes`, where `indices` give the position.

    With `ordered`, the result repeats bit for bit although several values go to one position.
    """
    require(combine in COMBINERS, f"{combine!r} is none of {COMBINERS}")
    require(type(ordered) is bool, "ordered must be a bool")
    require(indices and len(indices) == len(axes) and list(axes) == sorted(axes), "needs a rising axis for each index")
    _axes(len(base.shape), axes)
    require(len(values.shape) == len(base.shape), "the values must have the rank of the base")
    for index, axis in zip(indices, axes, strict=True):
        require(index.shape == values.shape, "an index must have the shape of the values")
        _indexable(base, index, axis)
    fits = all(axis in axes or size <= base.shape[axis] for axis, size in enumerate(values.shape))
    require(fits, "the values are larger than the base off the axes")
    return base.shape, _supported(_common_dtype((base, values)), STORABLE if combine == "set" else WIDE_NUMBERS)


def segments(x: Node, starts: Node, stops: Node, *, axis: int) -> Type:
    """A reduction of `x` over ranges of `axis`. A range that reaches outside the axis is cut to it."""
    _axes(len(x.shape), (axis,))
    require(len(starts.shape) == 1 and starts.shape == stops.shape, "the bounds must be two vectors of one length")
    _supported(_common_dtype((starts, stops)), INTEGERS)
    return (*x.shape[:axis], *starts.shape, *x.shape[axis + 1 :]), _supported(x.dtype, WIDE_NUMBERS)


def argsort(keys: Node) -> Type:
    require(len(keys.shape) == 1, "the keys must be a vector")
    _supported(keys.dtype, INTEGERS)
    return keys.shape, torch.int64


def searchsorted(keys: Node, wanted: Node) -> Type:
    argsort(keys)
    _common_dtype((keys, wanted))
    return wanted.shape, torch.int64


def scan(dtypes: Dtypes, x: Node, *, axis: int) -> Type:
    _axes(len(x.shape), (axis,))
    return x.shape, _supported(x.dtype, dtypes)


def topk(result: torch.dtype | None, x: Node, *, axis: int, k: int, largest: bool) -> Type:
    """The best come first, and of equal ones the earlier. NaN is above every number, and 0.0 above -0.0."""
    _axes(len(x.shape), (axis,))
    _supported(x.dtype, (torch.float32, torch.int32))
    require(type(largest) is bool, "largest must be a bool")
    require(type(k) is int and 1 <= k <= MAX_TOP_K, f"k must be from 1 to {MAX_TOP_K}")
    require(
        not is_count(x.shape[axis]) and k <= x.shape[axis] < 2**31, f"the axis must have from {k} to 2**31 elements"
    )
    return (*x.shape[:axis], k, *x.shape[axis + 1 :]), result or x.dtype


def ranked(result: torch.dtype | None, x: Node, *, axes: Shape, k: int, rank: int, largest: bool) -> Type:
    """Element `rank` of the top `k`."""
    require(len(axes) == 1, "needs one axis")
    shape, dtype = topk(result, x, axis=axes[0], k=k, largest=largest)
    require(type(rank) is int and 0 <= rank < k, "the rank must be below k")
    return (*shape[: axes[0]], *shape[axes[0] + 1 :]), dtype


def reduction(
    dtypes: Dtypes, result: torch.dtype | None, allows_empty: bool, x: Node, *, axes: tuple[int, ...]
) -> Type:
    _axes(len(x.shape), axes)
    _supported(x.dtype, dtypes)
    require(list(axes) == sorted(axes), "the axes must rise")
    require(allows_empty or all(x.shape[axis] for axis in axes), "cannot reduce an empty axis")
    require(allows_empty or not any(is_count(x.shape[axis]) for axis in axes), "the axis may turn out to be empty")
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes), result or x.dtype


def variance(
    dtypes: Dtypes,
    result: torch.dtype | None,
    allows_empty: bool,
    x: Node,
    *,
    axes: tuple[int, ...],
    correction: Number,
) -> Type:
    require(isinstance(correction, int | float), "the correction must be a number")
    return reduction(dtypes, result, allows_empty, x, axes=axes)


def _as_aten_types(function: Callable[..., torch.Tensor], args: tuple[Node, ...]) -> Type:
    dtype = _supported(_common_dtype(args), FLOATS)
    try:
        return tuple(function(*(torch.empty(current(arg.shape), device="meta") for arg in args)).shape), dtype
    except RuntimeError as error:
        raise GraphError(str(error)) from None


def _product_shape(a: Shape, b: Shape) -> Shape:
    """For symbolic shapes, which ATen has accepted at their current values."""
    require(a[-1] == b[-min(2, len(b))], "the inner sizes differ")
    return *broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise GraphError(f"the shapes {list(shapes)} do not broadcast")
    return tuple(result)


def matmul(a: Node, b: Node) -> Type:
    shape, dtype = _as_aten_types(torch.matmul, (a, b))
    return shape if is_static(*a.shape, *b.shape) else _product_shape(a.shape, b.shape), dtype


def linear(*args: Node) -> Type:
    shape, dtype = _as_aten_types(torch.nn.functional.linear, args)
    x, weight = args[0].shape, args[1].shape
    return shape if is_static(*x, *weight) else _product_shape(x, weight[::-1]), dtype
