"""The types of a call's operands, and the tensors of those types that torch is asked about."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ....ir.graph import Shape

_MOST_FILLED = 2**20  # A sample of floats with more elements is all zeros.


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> TensorType:
        return TensorType(tuple(x.shape), x.dtype, x.device)

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


Make = Callable[[TensorType], Tensor]


def contiguous(kind: TensorType) -> Tensor:
    return torch.empty(kind.shape, dtype=kind.dtype, device=kind.device)


def with_gaps(kind: TensorType) -> Tensor:
    """No two of its axes can be merged, so a result that is a view of it is a view of any operand."""
    wide = torch.empty((*(size + 1 for size in kind.shape), 2), dtype=kind.dtype, device=kind.device)
    return wide.as_strided(kind.shape, wide.stride()[:-1]).detach()


def _sample(fill: Callable[[Tensor], Tensor], kind: TensorType) -> Tensor:
    """It is on the CPU, where a bad index raises and harms no later call."""
    count = torch.Size(kind.shape).numel()
    if kind.is_inexact and count > _MOST_FILLED:  # These zeros take no memory until they are written.
        return torch.frombuffer(mmap.mmap(-1, count * kind.dtype.itemsize), dtype=kind.dtype).view(kind.shape).detach()
    return fill(torch.arange(count, device="cpu")).to(kind.dtype).reshape(kind.shape).clone()


# For a call that reads its operands' data.
SAMPLES = [partial(_sample, fill) for fill in (torch.zeros_like, torch.ones_like, lambda at: at, lambda at: at % 2)]
