"""Turns tensor subclasses and lazy tensors into plain ones, whose values a kernel can read from memory."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..indexing.strides import span
from ..scheduling.arguments import VECTOR_BYTES
from .errors import FusionError

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def plain_arguments(args: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor unwrapped. One is copied only if `needs_copy` says so."""
    return [_plain(position, arg) if isinstance(arg, Tensor) else arg for position, arg in enumerate(args)]


def needs_copy(arg: Any) -> bool:
    """Whether `arg` is lazily negated, or is not aligned to its element size, as weights mapped from a file may be."""
    if not isinstance(arg, Tensor):
        return False
    try:
        return arg.is_neg() or bool(arg.numel() and arg.data_ptr() % arg.itemsize)
    except RuntimeError:  # It has no memory, which `argument_layouts` reports.
        return False


def copy_in_same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    count = span(tensor.shape, tensor.stride())
    offset = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
    memory = torch.empty(offset + count, dtype=tensor.dtype, device=tensor.device)
    memory[offset:].copy_(tensor.detach().as_strided((count,), (1,)))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _plain(position: int, tensor: Any) -> Tensor:
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if type(tensor) not in PLAIN_TYPES:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise FusionError(
                f"argument {position} is a {type(tensor).__name__}, whose values a kernel cannot read from memory; "
                "pass an ordinary tensor"
            )
        tensor = Tensor.as_subclass(tensor, Tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise FusionError(f"argument {position} is a sparse or nested tensor; pass a dense one")
    if tensor._is_zerotensor():  # Autograd's zero gradients have no memory.
        zeros = torch.zeros(span(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
        return zeros.as_strided(tensor.shape, tensor.stride())
    return copy_in_same_layout(tensor) if needs_copy(tensor) else tensor
