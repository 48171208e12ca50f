"""Forward-mode differentiation, which neither way in supports."""

from __future__ import annotations

from torch import Tensor
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def refuse_tangents(*values: object) -> None:
    if is_forward_mode() and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values
    ):
        raise NotImplementedError(
            "thunder_fuser does not support forward-mode differentiation, and would drop the tangent of an input. "
            "Call the function without compiling it, or detach that input."
        )
