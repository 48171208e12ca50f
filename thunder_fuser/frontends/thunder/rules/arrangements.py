"""Ops that only move or fill elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims, utils
from thunder.core.proxies import TensorProxy

from ..layouts import CONTIGUOUS, SUGGESTED, laid_out
from ..proxies import device_of, numel
from .table import Traced, is_float, reshape, rule, spread, total, wide


def _rolled(a: TensorProxy, shifts: Sequence[int], dims: Sequence[int]) -> TensorProxy:
    """A window on two repeats is only an index. A cat of two slices would compute all that comes before twice."""
    x = a if dims else reshape(a, (numel(a),))
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        axis = dim % x.ndim
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        twice = reshape(spread(x, (*before, 2, size, *after), (axis,)), (*before, 2 * size, *after))
        x = clang.slice_in_dim(twice, -shift % size, -shift % size + size, dim=axis)
    return reshape(prims.clone(x), a.shape)


@rule(ltorch._torch_to_thunder_function_map[torch.roll], applies=lambda a, *_, **__: numel(a) > 1)
def _roll(a: TensorProxy, /, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Traced:
    steps, axes = utils.sequencify(shifts), () if dims is None else utils.sequencify(dims)
    moves = axes and all(step % a.shape[axis] for step, axis in zip(steps, axes, strict=True))
    layout = SUGGESTED if moves and device_of(a).type == "cpu" else CONTIGUOUS  # On the CPU it is a cat.
    return laid_out(_rolled(a, steps, axes), layout, a), lambda g: [(a, _rolled(g, [-step for step in steps], axes))]


def _repeated(a: TensorProxy, shape: Sequence[int], new_axes: Sequence[int], result: Sequence[int]) -> Traced:
    """`a` broadcast to `shape`, and seen as `result`. Without the clone that could be a view."""
    copy = laid_out(prims.clone(reshape(spread(a, shape, new_axes), result)))
    return copy, lambda g: [(a, total(wide(reshape(g, shape)), new_axes))]


def _has_counts(a: TensorProxy, /, *counts: Any) -> bool:
    return numel(a) > 0 and all(count > 0 for count in utils.extract_shape_from_varargs(counts))


@rule(ltorch.repeat, applies=_has_counts)
def _repeat(a: TensorProxy, /, *counts: Any) -> Traced:
    counts = tuple(utils.extract_shape_from_varargs(counts))
    extra = len(counts) - a.ndim
    pairs = list(zip(counts[extra:], a.shape, strict=True))
    shape = (*counts[:extra], *(size for pair in pairs for size in pair))
    new_axes = (*range(extra), *range(extra, len(shape), 2))
    return _repeated(a, shape, new_axes, (*counts[:extra], *(count * size for count, size in pairs)))


@rule(ltorch.repeat_interleave, applies=lambda input, repeats, *_, **__: numel(input) > 0 and repeats > 0)
def _repeat_interleave(input: TensorProxy, repeats: int, dim: int | None = None, *, output_size: None = None) -> Traced:
    after = input.ndim if dim is None else dim % input.ndim + 1
    shape = (*input.shape[:after], repeats, *input.shape[after:])
    result = [size * repeats if axis == after - 1 else size for axis, size in enumerate(input.shape)]
    return _repeated(input, shape, (after,), (numel(input) * repeats,) if dim is None else result)


def _flips_nothing(a: TensorProxy, /, *dims: Any) -> bool:
    return a.ndim == 0 or not utils.extract_shape_from_varargs(dims)


@rule(ltorch.flip, applies=_flips_nothing)
def _copy(a: TensorProxy, /, *dims: Any) -> Traced:
    """The decomposition would be the operand itself."""
    return prims.clone(a), lambda g: [(a, g)]


def _only_crops(a: TensorProxy, /, pad: Sequence[int], *rest: Any, **options: Any) -> bool:
    return is_float(a) and all(width <= 0 for width in pad)


@rule(ltorch.pad, applies=_only_crops)
def _crop(a: TensorProxy, /, pad: Sequence[int], *rest: Any, **options: Any) -> Traced:
    """In eager it is a clone of a slice, and so keeps the order of any strides."""
    widths = [*pad, *(0 for _ in range(2 * a.ndim - len(pad)))]
    start, stop = (
        [-width for width in widths[-2::-2]],
        [n + width for n, width in zip(a.shape, widths[::-2], strict=True)],
    )
    return prims.clone(prims.slice_prim(a, start, stop)), lambda g: [(a, ltorch.pad(g, [-width for width in pad]))]


def _stacks_images(tensors: Sequence[TensorProxy], /, dim: int = 0) -> bool:
    """Along any axis but a new last one, eager's result is a view of a `cat`, which may keep channels last."""
    first = tensors[0]
    is_uniform = numel(first) > 0 and all(x.dtype == first.dtype for x in tensors)
    return is_uniform and first.ndim >= 3 and dim % (first.ndim + 1) < first.ndim


@rule(ltorch.stack, applies=_stacks_images)
def _stack(tensors: Sequence[TensorProxy], /, dim: int = 0) -> Traced:
    stacked = clang.stack(tensors, dim)
    axis = dim % stacked.ndim
    joined = [size * len(tensors) if at == axis else size for at, size in enumerate(tensors[0].shape)]
    result = reshape(laid_out(reshape(stacked, joined), SUGGESTED, *tensors), stacked.shape)
    return result, lambda g: zip(tensors, ltorch.unbind(g, axis), strict=True)


def _has_plain_sizes(*sizes: object, device: object, dtype: object) -> bool:
    return dtype is not None and all(type(size) is int for size in sizes)


@rule(ltorch.zeros, applies=_has_plain_sizes)
def _zeros(*sizes: int, device: Any, dtype: Any) -> Traced:
    """Autodiff gives an unused result such a cotangent, without a decomposition, and torch rejects it at rank 0."""
    return ltorch.full(sizes, False, device=device, dtype=dtype), lambda g: []
