"""Ops that only move or fill elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import prims, utils
from thunder.core.proxies import TensorProxy

from ..proxies import numel
from .table import Traced, reshape, rule, spread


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
    return _rolled(a, steps, axes), lambda g: [(a, _rolled(g, [-step for step in steps], axes))]


def _has_plain_sizes(*sizes: object, device: object, dtype: object) -> bool:
    return dtype is not None and all(type(size) is int for size in sizes)


@rule(ltorch.zeros, applies=_has_plain_sizes)
def _zeros(*sizes: int, device: Any, dtype: Any) -> Traced:
    """Autodiff gives an unused result such a cotangent, without a decomposition, and torch rejects it at rank 0."""
    return ltorch.full(sizes, False, device=device, dtype=dtype), lambda g: []
