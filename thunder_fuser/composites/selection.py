"""The extreme elements along an axis, with their positions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..ir.graph import DTYPES, MAX_TOP_K
from .scatters import scattered
from .table import DifferentiableTuple, Gradients, composite
from .values import Traced, one_hot


def _is_along_an_axis(input: Traced, dim: Any = None, *rest: Any, **options: Any) -> bool:
    return type(dim) is int and input.dtype in DTYPES and input.numel > 0


def _extreme(op: str, input: Traced, dim: int, keepdim: bool = False) -> DifferentiableTuple:
    """Only the element that the position names gets the gradient, even among ties."""
    x = input.with_an_axis()
    axis = dim % x.ndim
    values = x.apply(f"a{op}", axes=(axis,))
    positions = (x.to(torch.uint8) if x.dtype == torch.bool else x).apply(f"arg{op}", axes=(axis,))

    def backward(cotangents: tuple[Traced, ...]) -> Gradients:
        chosen, g = (row.reshape(values.shape).broadcast_along((axis,), x.shape) for row in (positions, cotangents[0]))
        return [(input, one_hot(chosen, g, axis).reshape(input.shape))]

    shape = [1 if at == axis else size for at, size in enumerate(input.shape)] if keepdim else values.shape
    return (values.reshape(shape), positions.reshape(shape)), backward


composite(torch.max, applies=_is_along_an_axis)(partial(_extreme, "max"))
composite(torch.min, applies=_is_along_an_axis)(partial(_extreme, "min"))


def _wants_few(input: Traced, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> bool:
    has_keys = input.dtype in DTYPES and input.dtype != torch.bool and input.dtype.itemsize <= 4
    return has_keys and type(k) is int and 1 <= k <= MAX_TOP_K and type(dim) is int and not input.is_empty


@composite(torch.topk, applies=_wants_few)
def _topk(input: Traced, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> DifferentiableTuple:
    x = input.accumulable().with_an_axis()
    axis = dim % x.ndim
    values, positions = (x.apply(op, axis=axis, k=k, largest=bool(largest)) for op in ("topk", "argtopk"))

    def backward(g: tuple[Traced, ...]) -> Gradients:
        zeros = input.full(0, x.shape)
        return [(input, scattered(zeros, g[0].with_an_axis(), {axis: positions}).reshape(input.shape))]

    shape = values.shape if input.ndim else ()
    return (values.reshape(shape).to(input.dtype), positions.reshape(shape)), backward
