"""The strides of results whose decomposition would give them others than eager does.

A prim's result follows its operands, as an elementwise op's does in eager. Other ops of eager's make their result
contiguous, or lay it out after a tensor that they may not even read. Strides are not known while tracing, so such an op
ends in `lay_out`, which the compiler resolves at the first call. It only chooses where a kernel stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from ...ir import aten
from .operators import operator
from .proxies import numel

CONTIGUOUS = "contiguous"
PRESERVED = "preserved"  # As an elementwise op on the tensors `like` would lay it out.
SUGGESTED = "suggested"  # Channels last if all the tensors `like` are, and else contiguous.


def _lay_out(a: torch.Tensor, layout: str, like: Sequence[torch.Tensor]) -> torch.Tensor:
    if layout == CONTIGUOUS:
        return a.contiguous()
    return aten.clone_like(a, *like, layout=layout) if like else a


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


def laid_out(result: TensorProxy, layout: str = CONTIGUOUS, *like: TensorProxy) -> TensorProxy:
    """`result` with that layout. It may be a view, so `result` has to be a new tensor."""
    if layout == CONTIGUOUS or (layout == SUGGESTED and result.ndim not in (4, 5)):
        layout, like = CONTIGUOUS, ()
    has_choice = numel(result) > 1 and result.ndim > 1
    return lay_out(result, layout, like) if has_choice else result


def changes_format(*args: object, memory_format: torch.memory_format | None = None, **options: object) -> bool:
    return memory_format not in (None, torch.preserve_format)


def in_any_layout(bsym: BoundSymbol) -> BoundSymbol:
    """For where only values count. `bsym` then needs no tensor merely for its strides."""
    return bsym.from_bsym(args=(bsym.args[0], PRESERVED, ())) if bsym.sym.id == lay_out.id else bsym
