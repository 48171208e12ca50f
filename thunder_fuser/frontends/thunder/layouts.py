"""Symbols that give a traced result eager's strides, where Thunder's decomposition would give it others.

Strides are not known while tracing. So such a result ends in `lay_out`, which becomes the program's op of that name.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from ...ir import aten
from ...program.ops import CONTIGUOUS, PRESERVED, SUGGESTED
from .operators import operator
from .proxies import numel


def _lay_out(a: torch.Tensor, layout: str, like: Sequence[torch.Tensor]) -> torch.Tensor:
    if layout == CONTIGUOUS:
        return a.contiguous()
    if layout == PRESERVED and all(a.stride() == other.stride() for other in like):
        return a
    return aten.clone_like(a, *like, layout=layout)


class _PrimIDs(Enum):
    """As for Thunder's prims, the id is named after the symbol."""

    THUNDER_FUSER_LAY_OUT = auto()


lay_out = replace(
    operator("lay_out", lambda a, layout, like: TensorProxy(like=a), _lay_out), id=_PrimIDs.THUNDER_FUSER_LAY_OUT
)


empty_like = operator(
    "empty_like",
    lambda a, dtype, memory_format: TensorProxy(like=a, dtype=dtypes.to_dtype(dtype)),
    lambda a, dtype, memory_format: torch.empty_like(a, dtype=dtype, memory_format=memory_format),
)


# A reshape of a tensor that nothing else reads. Its result is no view to autograd, so the caller may write to it.
reshape_new = operator("reshape_new", lambda a, shape: TensorProxy(like=a, shape=shape), torch.ops.aten._unsafe_view)


def laid_out(result: TensorProxy, layout: str = CONTIGUOUS, *like: TensorProxy) -> TensorProxy:
    """`result` with that layout. It may be a view, so `result` has to be a new tensor."""
    if layout == CONTIGUOUS or (layout == SUGGESTED and result.ndim not in (4, 5)):
        layout, like = CONTIGUOUS, ()
    has_choice = numel(result) > 1 and result.ndim > 1
    return lay_out(result, layout, like) if has_choice else result


def changes_format(*args: object, memory_format: torch.memory_format | None = None, **options: object) -> bool:
    return memory_format not in (None, torch.preserve_format)
