"""Stores at positions along one axis that a tensor holds, and the gradients of such loads.

A scatter is `ordered` wherever eager's repeats bit for bit on CUDA.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..indexing.sizes import known_equal
from ..ir.graph import DTYPES, FLOATS, Number, Shape, identity_of
from ..program.ops import PRESERVED
from .table import Differentiable, Gradients, composite
from .values import Traced, where

INDEX_DTYPES = (torch.int32, torch.int64)


def scattered(
    base: Traced, values: Traced | Number, indices: Mapping[int, Traced], combine: str = "set", *, ordered: bool = False
) -> Traced:
    """`indices` are by axis, and have the values' shape. Narrow values are combined in 32 bits, and rounded once."""
    axes = sorted(indices)
    wide = base if combine == "set" else base.accumulable()
    new = values.to(wide.dtype) if isinstance(values, Traced) else wide.full(values, indices[axes[0]].shape)
    result = wide.apply("scatter", new, *(indices[axis] for axis in axes), axes=axes, combine=combine, ordered=ordered)
    return result.to(base.dtype)


def wrapped(index: Traced, size: int) -> Traced:
    """A negative position counts from the end."""
    return where(index < 0, index + size, index)


def _summed(g: Traced, shape: Shape, indices: Mapping[int, Traced], *, ordered: bool) -> Traced:
    """Zeros of `shape` with `g` added at the indices. It keeps 32 bits, since the caller may sum it further."""
    wide = g.accumulable()
    return scattered(wide.full(0, shape), wide, indices, "add", ordered=ordered)


def gradient_of_gather(g: Traced, shape: Shape, axis: int, index: Traced) -> Traced:
    return _summed(g, shape, {axis: index}, ordered=False)


def gradient_of_take(g: Traced, shape: Shape, axis: int, index: Traced, *, ordered: bool) -> Traced:
    positions = _for_slices(index, shape, axis)
    return _summed(g.reshape(positions.shape), shape, {axis: positions}, ordered=ordered)


def _for_slices(index: Traced, shape: Shape, axis: int) -> Traced:
    """The position of each element, where each of `index` names a whole slice of a tensor of `shape`."""
    return index.reshape((index.numel,)).broadcast((*shape[:axis], index.numel, *shape[axis + 1 :]), (axis,))


# Embeddings.


def gradient_of_embedding(g: Traced, index: Traced, rows: int, padding: int | None, by_frequency: bool) -> Traced:
    wide, leading = g.accumulable(), range(index.ndim)
    if by_frequency:
        counts = gradient_of_take(index.full(1, index.shape, torch.int32), (rows,), 0, index, ordered=False)
        wide = wide / counts.apply("take", index, axis=0).broadcast(g.shape, leading)
    if padding is not None:
        wide = where(index.eq(padding).broadcast(g.shape, leading), 0.0, wide)
    return gradient_of_take(wide, (rows, g.shape[-1]), 0, index, ordered=True)


def _is_dense_lookup(
    input: Traced,
    weight: Traced,
    padding_idx: Any = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> bool:
    is_table = weight.ndim == 2 and weight.dtype in FLOATS and weight.numel > 0
    has_padding_row = padding_idx is None or (is_table and -weight.shape[0] <= padding_idx < weight.shape[0])
    return is_table and has_padding_row and input.dtype in INDEX_DTYPES and input.numel > 0 and not sparse


@composite(F.embedding, applies=_is_dense_lookup)
def _embedding(
    input: Traced,
    weight: Traced,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Differentiable:
    rows = weight.shape[0]
    padding = padding_idx + rows if padding_idx is not None and padding_idx < 0 else padding_idx
    result = weight.apply("take", input, axis=0)
    return result, lambda g: [(weight, gradient_of_embedding(g, input, rows, padding, scale_grad_by_freq))]


# A vector of positions, each for a whole slice.


def _names_slices(input: Traced, dim: Any, index: Any, dtypes: Sequence[torch.dtype]) -> bool:
    is_vector = isinstance(index, Traced) and index.ndim <= 1 and index.dtype in dtypes and not index.is_empty
    return is_vector and type(dim) is int and -input.ndim <= dim < input.ndim and not input.is_empty


def _has_a_slice_each(input: Traced, dim: int, index: Traced, source: Traced) -> bool:
    axis = dim % input.ndim
    return (source.dtype, source.shape) == (input.dtype, (*input.shape[:axis], index.numel, *input.shape[axis + 1 :]))


def fits_dtype(value: Any, dtype: torch.dtype) -> bool:
    """Eager raises for a number that overflows the dtype."""
    if not isinstance(value, Number) or dtype not in DTYPES:
        return False
    if dtype.is_floating_point:
        return not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    return dtype == torch.bool or torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def is_fill_value(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a number that fits the dtype, or a tensor of rank 0 that has it."""
    return (value.shape, value.dtype) == ((), dtype) if isinstance(value, Traced) else fits_dtype(value, dtype)


def _adds_slices(input: Traced, dim: Any, index: Any, source: Traced, *, alpha: Any = 1) -> bool:
    if input.dtype == torch.bool:
        is_scale = type(alpha) is int and alpha == 1
    else:
        is_scale = fits_dtype(alpha, input.dtype) and (input.dtype in FLOATS or type(alpha) is int)
    return is_scale and _names_slices(input, dim, index, INDEX_DTYPES) and _has_a_slice_each(input, dim, index, source)


@composite(torch.index_add, applies=_adds_slices)
def _index_add(input: Traced, dim: int, index: Traced, source: Traced, *, alpha: Number = 1) -> Differentiable:
    axis = dim % input.ndim

    def scaled(x: Traced) -> Traced:
        return x if alpha == 1 else x.accumulable() * alpha

    result = scattered(input, scaled(source), {axis: _for_slices(index, input.shape, axis)}, "add")
    return result, lambda g: [(input, g), (source, scaled(g.apply("take", index, axis=axis).reshape(source.shape)))]


def _copies_slices(input: Traced, dim: Any, index: Any, source: Traced) -> bool:
    return _names_slices(input, dim, index, (torch.int64,)) and _has_a_slice_each(input, dim, index, source)


@composite(torch.index_copy, applies=_copies_slices)
def _index_copy(input: Traced, dim: int, index: Traced, source: Traced) -> Differentiable:
    axis = dim % input.ndim
    positions = {axis: _for_slices(index, input.shape, axis)}

    def backward(g: Traced) -> Gradients:
        taken = g.apply("take", index, axis=axis).reshape(source.shape)
        return [(input, scattered(g, 0, positions)), (source, taken)]

    return scattered(input, source, positions), backward


def _fills_slices(input: Traced, dim: Any, index: Any, value: Any) -> bool:
    return is_fill_value(value, input.dtype) and _names_slices(input, dim, index, (torch.int64,))


@composite(torch.index_fill, applies=_fills_slices)
def _index_fill(input: Traced, dim: int, index: Traced, value: Traced | Number) -> Differentiable:
    axis = dim % input.ndim
    size = input.shape[axis]
    slices = wrapped(index, size).reshape((index.numel,))
    positions = _for_slices(slices, input.shape, axis)

    def backward(g: Traced) -> Gradients:
        is_filled = scattered(g.full(False, (size,), torch.bool), True, {0: slices}).broadcast(g.shape, (axis,))
        return [(input, where(is_filled, 0.0, g)), (value, where(is_filled, g.widened(), 0.0))]

    values = value.broadcast(positions.shape) if isinstance(value, Traced) else value
    return scattered(input, values, {axis: positions}).laid_out(PRESERVED, input), backward


# A position for each element.


def _names_elements(input: Traced, dim: Any, index: Any, src: Any) -> bool:
    if not isinstance(index, Traced) or index.dtype not in INDEX_DTYPES or index.is_empty or input.is_empty:
        return False
    if type(dim) is not int or not -input.ndim <= dim < input.ndim or index.ndim != input.ndim:
        return False
    if not all(axis == dim % input.ndim or size <= input.shape[axis] for axis, size in enumerate(index.shape)):
        return False
    if not isinstance(src, Traced):
        return fits_dtype(src, input.dtype)
    is_alike = (src.ndim, src.dtype) == (input.ndim, input.dtype)
    return is_alike and all(size <= limit for size, limit in zip(index.shape, src.shape, strict=True))


def _used(src: Traced, index: Traced) -> Traced:
    """The source may be larger than the index."""
    return src if known_equal(src.shape, index.shape) else src.slice([0] * src.ndim, index.shape)


def _for_source(gradient: Traced, src: Traced) -> tuple[Traced, Traced]:
    if known_equal(src.shape, gradient.shape):
        return src, gradient
    widths = [(0, size - used, 0) for size, used in zip(src.shape, gradient.shape, strict=True)]
    return src, gradient.apply("pad", 0.0, widths=widths)


def _sets_elements(input: Traced, dim: Any, index: Any, src: Any = None, *, value: Any = None) -> bool:
    return _names_elements(input, dim, index, value if src is None else src)


@composite(torch.scatter, applies=_sets_elements)
def _scatter(input: Traced, dim: int, index: Traced, src: Any = None, *, value: Any = None) -> Differentiable:
    axis, given = dim % input.ndim, value if src is None else src

    def backward(g: Traced) -> Gradients:
        yield input, scattered(g, 0, {axis: index})
        if isinstance(given, Traced):
            yield _for_source(g.apply("gather", index, axis=axis), given)

    return scattered(input, _used(given, index) if isinstance(given, Traced) else given, {axis: index}), backward


_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def _reduces_elements(
    input: Traced, dim: Any, index: Any, src: Any, reduce: str = "sum", *, include_self: bool = True
) -> bool:
    is_known = reduce in _COMBINERS and input.dtype in (FLOATS if reduce == "mean" else DTYPES)
    return is_known and isinstance(src, Traced) and _names_elements(input, dim, index, src)


@composite(torch.scatter_add, torch.scatter_reduce, applies=_reduces_elements)
def _scatter_reduce(
    input: Traced, dim: int, index: Traced, src: Traced, reduce: str = "sum", *, include_self: bool = True
) -> Differentiable:
    axis, combine = dim % input.ndim, _COMBINERS[reduce]
    at, old, values = {axis: index}, input.accumulable(), _used(src, index).accumulable()
    start = old if include_self else scattered(old, identity_of(combine, old.dtype), at)
    result = scattered(start, values, at, combine)
    if reduce == "mean":
        counts = scattered(old.full(1 if include_self else 0, old.shape, torch.int32), 1, at, "add").maximum(1)
        result = result / counts

    def gathered(x: Traced) -> Traced:
        return x.apply("gather", index, axis=axis)

    def backward(cotangent: Traced) -> Gradients:
        g = cotangent.widened() / counts if reduce == "mean" else cotangent.widened()
        if combine == "add":
            to_input, to_values = g, gathered(g if reduce == "mean" else cotangent)
        elif combine == "mul":  # Each factor gets the product of the others, without a division by zero.
            first, factors = (where(x.eq(0), 1.0, x) for x in (start, values))
            first_is_zero, is_zero = (x.eq(0).to(torch.int32) for x in (start, values))
            product, zeros = g * scattered(first, factors, at, "mul"), scattered(first_is_zero, is_zero, at, "add")
            to_input = where(zeros > first_is_zero, 0.0, product / first)
            to_values = where(gathered(zeros) > is_zero, 0.0, gathered(product) / factors)
        else:  # Ties share it. As in eager, an old element counts among them even if it is not included.
            was_best, is_best = old.eq(result).to(g.dtype), values.eq(gathered(result)).to(g.dtype)
            share = g / scattered(was_best, is_best, at, "add")
            to_input, to_values = was_best * share, is_best * gathered(share)
        return [(input, to_input if include_self else scattered(to_input, 0, at)), _for_source(to_values, src)]

    return result.to(input.dtype), backward
