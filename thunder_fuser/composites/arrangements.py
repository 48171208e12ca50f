"""Functions that only move, repeat or drop elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.sizes import is_integer
from ..program.ops import CONTIGUOUS, SUGGESTED
from .parsing import as_tuple, from_varargs, pad_ends
from .table import Differentiable, Gradients, composite, is_float
from .values import Traced


def _rolled(a: Traced, shifts: Sequence[int], dims: Sequence[int]) -> Traced:
    """A slice of the tensor repeated twice, which is only an index. A cat of two slices would compute `a` twice."""
    x = a if dims else a.reshape((a.numel,))
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        axis = dim % x.ndim
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        twice = x.broadcast_along((axis,), (*before, 2, size, *after)).reshape((*before, 2 * size, *after))
        x = twice.narrow(axis, -shift % size, size)
    return x.clone().reshape(a.shape)


@composite(torch.roll, applies=lambda a, *_, **__: a.numel > 1)
def _roll(a: Traced, /, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Differentiable:
    steps, axes = as_tuple(shifts), as_tuple(dims)
    moves = axes and all(step % a.shape[axis] for step, axis in zip(steps, axes, strict=True))
    layout = SUGGESTED if moves and a.device.type == "cpu" else CONTIGUOUS  # On the CPU, eager rolls by a cat.
    return _rolled(a, steps, axes).laid_out(layout, a), lambda g: [(a, _rolled(g, [-step for step in steps], axes))]


def _repeated(a: Traced, shape: Sequence[int], new_axes: Sequence[int], result: Sequence[int]) -> Differentiable:
    """`a` broadcast to `shape`, and seen as `result`. Without the clone that could be a view."""
    copy = a.broadcast_along(new_axes, shape).reshape(result).clone().laid_out()
    return copy, lambda g: [(a, g.reshape(shape).widened().sum(new_axes))]


@composite(torch.Tensor.repeat, applies=lambda a, /, *counts: a.numel > 0 and all(n > 0 for n in from_varargs(counts)))
def _repeat(a: Traced, /, *counts: Any) -> Differentiable:
    counts = from_varargs(counts)
    extra = len(counts) - a.ndim
    pairs = list(zip(counts[extra:], a.shape, strict=True))
    shape = (*counts[:extra], *(size for pair in pairs for size in pair))
    new_axes = (*range(extra), *range(extra, len(shape), 2))
    return _repeated(a, shape, new_axes, (*counts[:extra], *(count * size for count, size in pairs)))


def _has_one_count(input: Traced, repeats: Any, *rest: Any, **options: Any) -> bool:
    return input.numel > 0 and is_integer(repeats) and repeats > 0


@composite(torch.repeat_interleave, applies=_has_one_count)
def _repeat_interleave(
    input: Traced, repeats: int, dim: int | None = None, *, output_size: None = None
) -> Differentiable:
    after = input.ndim if dim is None else dim % input.ndim + 1
    shape = (*input.shape[:after], repeats, *input.shape[after:])
    result = [size * repeats if axis == after - 1 else size for axis, size in enumerate(input.shape)]
    return _repeated(input, shape, (after,), (input.numel * repeats,) if dim is None else result)


@composite(torch.flip, applies=lambda a, /, *dims: a.ndim == 0 or not from_varargs(dims))
def _flip_of_no_axis(a: Traced, /, *dims: Any) -> Differentiable:
    """Flipping no axis returns a copy, as in eager."""
    return a.clone(), lambda g: [(a, g)]


def _only_crops(a: Traced, /, pad: Sequence[int], mode: str = "constant", value: Any = None) -> bool:
    return is_float(a) and mode == "constant" and all(width <= 0 for width in pad)


@composite(F.pad, torch._C._nn.pad, applies=_only_crops)  # Dynamo's graph calls the second.
def _crop(a: Traced, /, pad: Sequence[int], *rest: Any, **options: Any) -> Differentiable:
    """In eager it is a clone of a slice, and so keeps the order of any strides."""
    cuts = pad_ends([-width for width in pad], a.ndim)
    stops = [size - after for size, (_, after) in zip(a.shape, cuts, strict=True)]
    result = a.slice([before for before, _ in cuts], stops).clone()
    return result, lambda g: [(a, g.apply("pad", 0.0, widths=[(*ends, 0) for ends in cuts]))]


def _stacks_images(tensors: Sequence[Traced], /, dim: int = 0) -> bool:
    """Along any axis but a new last one, eager's result is a view of a `cat`, which may keep channels last."""
    first = tensors[0]
    is_uniform = first.numel > 0 and all(x.dtype == first.dtype for x in tensors)
    return is_uniform and first.ndim >= 3 and dim % (first.ndim + 1) < first.ndim


@composite(torch.stack, applies=_stacks_images)
def _stack(tensors: Sequence[Traced], /, dim: int = 0) -> Differentiable:
    shape = tensors[0].shape
    axis = dim % (len(shape) + 1)
    first, *others = (x.broadcast_along((axis,), (*shape[:axis], 1, *shape[axis:])) for x in tensors)
    stacked = first.apply("cat", *others, axis=axis)
    joined = stacked.reshape([size * len(tensors) if at == axis else size for at, size in enumerate(shape)])

    def backward(g: Traced) -> Gradients:
        return [(x, g.narrow(axis, position, 1).reshape(shape)) for position, x in enumerate(tensors)]

    return joined.laid_out(SUGGESTED, *tensors).reshape(stacked.shape), backward
