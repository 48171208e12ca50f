"""Loads and stores at positions that another tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ....composites import Traced
from ....composites.indexing import advanced_index
from ....composites.scatters import INDEX_DTYPES, gradient_of_embedding
from ....ir.infer import require
from .table import as_composite, aten, axis_of, translates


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
    require(all(index.dtype in INDEX_DTYPES for index in by_axis.values()), "an index is a mask")
    require(a.numel and out.numel, "a tensor is empty")
    return advanced_index(a, by_axis)


@translates(aten.embedding_dense_backward.default)
def _embedding_backward(out: Traced, g: Traced, index: Traced, rows: int, padding: int, by_frequency: bool) -> Traced:
    require(not g.is_empty and not out.is_empty, "a tensor is empty")
    return gradient_of_embedding(g, index, rows, None if padding < 0 else padding, by_frequency).to(out.dtype)


translates(aten.index_add.default)(as_composite(torch.index_add))
translates(aten.index_copy.default)(as_composite(torch.index_copy))
translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)(as_composite(torch.index_fill))
translates(aten.scatter.src, aten.scatter.value)(as_composite(torch.scatter))
translates(aten.scatter_add.default, aten.scatter_reduce.two)(as_composite(torch.scatter_reduce))
translates(aten.index_put.default, aten._unsafe_index_put.default)(as_composite(torch.index_put))
