"""Meta tensors stand for the arguments and the outputs of a call that has not happened yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import Buffer, KernelPlan, View
from ..indexing.sizes import evaluated
from ..indexing.strides import span
from ..scheduling.arguments import VECTOR_BYTES, ArgumentLayout
from .layouts import Layouts


def guess(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
    """Its storage is taken to be aligned, as a fresh one is."""
    return torch.empty(offset + span(shape, strides), dtype=dtype, device="meta").as_strided(shape, strides, offset)


def like(tensor: Tensor) -> Tensor:
    return guess(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize)


def layouts_of(guessed: Sequence[Any]) -> Layouts:
    """No argument is taken to overlap another."""
    return tuple(_layout(each) if isinstance(each, Tensor) else None for each in guessed)


def _layout(tensor: Tensor) -> ArgumentLayout:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return ArgumentLayout(tensor.stride(), start % VECTOR_BYTES if tensor.numel() else 0)


def outputs_of(kernel_plan: KernelPlan, guessed: Sequence[Any], values: Mapping[str, int]) -> list[Tensor]:
    given = zip(kernel_plan.arguments, guessed, strict=True)
    starts = {buffer: int(each.storage_offset()) for buffer, each in given if isinstance(each, Tensor)}

    def output(made: Buffer | View) -> Tensor:
        base, offset = (made.base, made.offset) if isinstance(made, View) else (made, 0)
        shape, strides, offset = evaluated((made.shape, made.strides, offset), values)
        return guess(shape, strides, base.dtype, starts.get(base, 0) + offset)

    return list(map(output, kernel_plan.outputs))
