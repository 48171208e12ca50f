"""The zeros that stand for the cotangent of a result which the loss does not use, and how a backward tells them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_MARK = "thunder_fuser_is_unused"


def unused_cotangent(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Our kernels specialise on strides, so one zero does as well as a tensor full of them."""
    zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
    setattr(zeros, _MARK, True)
    return zeros


def are_used(*cotangents: Tensor, groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """For each group of positions, 1 if autograd has given any of those cotangents, and otherwise 0."""
    unused = {at for at, x in enumerate(cotangents) if hasattr(x, _MARK)}
    return tuple(int(not unused.issuperset(group)) for group in groups)
