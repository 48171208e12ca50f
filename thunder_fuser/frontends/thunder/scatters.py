"""Gradients of indirect loads. Each is as accurate as eager's, and repeats bit for bit wherever eager's does."""

from __future__ import annotations

from collections.abc import Sequence

import thunder.torch as ltorch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from .derivatives import derivative
from .proxies import numel, shape_of
from .rules.indexing import sorted_scatter
from .rules.table import cast, one_hot, reshape, sum_to, where, wide


def _zeros(shape: Sequence[int], like: TensorProxy) -> TensorProxy:
    return prims.full(tuple(shape), 0.0, device=like.device, dtype=like.dtype)


def _as_taken_by_a_vector(g: TensorProxy, a: TensorProxy, index: TensorProxy, axis: int) -> tuple[TensorProxy, ...]:
    """The gradient and the index, which may have rank 0."""
    return reshape(g, (*a.shape[:axis], numel(index), *a.shape[axis + 1 :])), reshape(index, (numel(index),))


def _has_axes(a: TensorProxy, *args: object, **kwargs: object) -> bool:
    return a.ndim > 0


@derivative(prims.take, applies=_has_axes)
def _take(take: Symbol, a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    """For indexing that has no rule, as by lists. Thunder's `index_add` would add 16-bit values with atomics."""
    result, axis = take(a, index, dim), dim % a.ndim
    g, positions = _as_taken_by_a_vector(prims.get_grad(result), a, index, axis)
    prims.put_grad(a, sorted_scatter(g, shape_of(a), (), (*(None for _ in range(axis)), positions)))
    return result


@derivative(ltorch.index_select, applies=_has_axes)
def _index_select(select: Symbol, a: TensorProxy, /, dim: int, index: TensorProxy) -> TensorProxy:
    """Eager uses atomics for this one, which is faster than sorting."""
    result, axis = select(a, dim, index), dim % a.ndim
    g, positions = _as_taken_by_a_vector(wide(prims.get_grad(result)), a, index, axis)
    prims.put_grad(a, cast(prims.index_add(_zeros(a.shape, g), positions, g, axis), a.dtype))
    return result


@derivative(prims.gather, prims.take_along_axis, applies=_has_axes)
def _gather(gather: Symbol, a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    result = gather(a, index, dim)
    axis, shape, g = dim % a.ndim, shape_of(a), prims.get_grad(result)
    if gather is prims.take_along_axis:  # It counts negative positions from the end, and broadcasts its operand.
        index = where(index < 0, index + shape[axis], index)
        shape = (*index.shape[:axis], shape[axis], *index.shape[axis + 1 :])
    if shape_of(index) == (*shape[:axis], 1, *shape[axis + 1 :]):
        # One element from each row, as of a token's log-probability. No scatter is needed to undo it.
        picked, spread = (prims.broadcast_in_dim(x, shape, tuple(range(a.ndim))) for x in (index, g))
        summed = one_hot(picked, spread, axis)
    else:
        g = wide(g)
        summed = prims.scatter_add(_zeros(shape, g), index, g, axis)
    prims.put_grad(a, cast(sum_to(summed, a.shape), a.dtype))
    return result
