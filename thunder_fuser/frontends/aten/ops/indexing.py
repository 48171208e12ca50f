"""Loads at positions that another tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ....composites import Traced
from ....composites.indexing import advanced_index
from ....composites.values import one_hot, where
from ....ir.infer import require
from .table import aten, axis_of, translates


@translates(aten.embedding)
def _embedding(out: Traced, weight: Traced, index: Traced, *options_of_the_gradient: Any) -> Traced:
    return weight.apply("take", index, axis=0)


@translates(aten.index_select.default)
def _index_select(out: Traced, a: Traced, dim: int, index: Traced) -> Traced:
    return a.apply("take", index, axis=axis_of(a, dim)).reshape(out.shape)


@translates(aten.gather.default)
def _gather(out: Traced, a: Traced, dim: int, index: Traced, *, sparse_grad: bool = False) -> Traced:
    return a.apply("gather", index, axis=axis_of(a, dim))


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Traced, a: Traced, indices: Sequence[Traced | None]) -> Traced:
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype in (torch.int32, torch.int64) for index in by_axis.values()), "an index is a mask")
    require(a.numel and out.numel, "a tensor is empty")
    return advanced_index(a, by_axis)


def _picks(a: Traced, dim: int, index: Traced, values: Traced | float) -> tuple[int, Traced, Traced]:
    """The gradient of a load of one element from each row, such as a token's log-probability, needs no scatter."""
    axis = axis_of(a, dim)
    is_one_per_row = index.shape == (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    # Nothing here would report an index that is out of range, but the load in the forward has done so.
    require(is_one_per_row and a.builder.backward and a.dtype.is_floating_point, "it has no kernel form")
    if not isinstance(values, Traced):
        return axis, index.broadcast(a.shape), a.full(values, a.shape)
    require(values.shape == index.shape, "it has no kernel form")
    return axis, index.broadcast(a.shape), values.broadcast(a.shape)


@translates(aten.scatter_add.default)
def _scatter_add(out: Traced, a: Traced, dim: int, index: Traced, values: Traced) -> Traced:
    axis, positions, everywhere = _picks(a, dim, index, values)
    return a + one_hot(positions, everywhere, axis)


@translates(aten.scatter.src, aten.scatter.value)
def _scatter(out: Traced, a: Traced, dim: int, index: Traced, values: Traced | float) -> Traced:
    axis, positions, everywhere = _picks(a, dim, index, values)
    return where(a.arange(a.shape[axis], index.dtype).broadcast(a.shape, (axis,)).eq(positions), everywhere, a)
