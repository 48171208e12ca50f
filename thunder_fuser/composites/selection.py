"""The extreme elements along an axis, with their positions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .table import DifferentiableTuple, Gradients, composite
from .values import Traced, one_hot


def _is_along_an_axis(input: Traced, dim: Any = None, *rest: Any, **options: Any) -> bool:
    return type(dim) is int and input.numel > 0


def _extreme(op: str, input: Traced, dim: int, keepdim: bool = False) -> DifferentiableTuple:
    """Only the element that the position names gets the gradient, even among ties."""
    x = input.reshape(input.shape or (1,))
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
