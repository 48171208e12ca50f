"""Indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from ..keys import parts_of
from ..layouts import PRESERVED, laid_out
from ..operators import operator
from ..proxies import dtype_of, numel, shape_of, tensors
from .table import Traced, rule


def _sorted_scatter(
    values: torch.Tensor, shape: Sequence[int], view: tuple[Any, ...], indices: Sequence[torch.Tensor | None]
) -> torch.Tensor:
    """Eager's backward of `x[view][indices]`. It sorts the indices, and so needs no atomics."""
    result = values.new_zeros(shape)
    torch.ops.aten._index_put_impl_(result[view], indices, values, accumulate=True, unsafe=True)
    return result


sorted_scatter = operator(
    "sorted_scatter", lambda values, shape, view, indices: TensorProxy(like=values, shape=shape), _sorted_scatter
)


def _has_index_tensors(a: TensorProxy, key: Any) -> bool:
    indices = tensors(parts_of(key))
    if not indices or not numel(a) or any(isinstance(entry, Sequence | bool) for entry in parts_of(key)):
        return False
    return all(index.ndim and numel(index) and dtype_of(index) in (torch.int32, torch.int64) for index in indices)


@rule(ltorch.getitem, applies=_has_index_tensors)
def _getitem(a: TensorProxy, key: Any) -> Traced:
    entries = parts_of(key)
    named = sum(entry is not None and entry is not ... for entry in entries)
    indices: list[TensorProxy | None] = []  # For each axis that is left once the integers have selected.
    for entry in entries:
        if entry is ...:
            indices += [None] * (a.ndim - named)
        elif not isinstance(entry, int):
            indices.append(entry if isinstance(entry, TensorProxy) else None)

    def without_tensors(substitute: Any) -> tuple[Any, ...]:
        return tuple(substitute if isinstance(entry, TensorProxy) else entry for entry in entries)

    result, view = clang.getitem(a, key), without_tensors(slice(None))
    if result.ndim > 2 or any(index.ndim > 1 for index in tensors(indices)):
        result = _laid_out(result, clang.getitem(a, without_tensors(0)), indices)
    return result, lambda g: [(a, sorted_scatter(g, shape_of(a), view, tuple(indices)))]


def _laid_out(result: TensorProxy, rest: TensorProxy, indices: Sequence[TensorProxy | None]) -> TensorProxy:
    """Eager lays it out as an elementwise op on the axes that are not indexed, which `rest` has, and on the indices."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # The axes of indices that lie apart come first.
    stop = start + result.ndim - rest.ndim
    operands = [(rest, (*range(start), *range(stop, result.ndim)))]
    operands += [(index, tuple(range(stop - index.ndim, stop))) for index in tensors(indices)]
    return laid_out(result, PRESERVED, *(prims.broadcast_in_dim(x, result.shape, own) for x, own in operands))
