"""What one call's forward keeps for its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_calls import keeps_graph


class _Keep(torch.autograd.Function):
    """Its node is never run. It saves tensors as any node does, with the user's hooks and the check for writes."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


class Saved:
    """`anchor` is any tensor that requires grad."""

    def __init__(self, anchor: Tensor, tensors: list[Tensor], others: list[Any]) -> None:
        self._others: list[Any] | None = others
        self._holder: Any = None
        if tensors:
            with torch.enable_grad():
                self._holder = _Keep.apply(anchor, tensors)

    def take(self) -> list[Any]:
        """The tensors, and then the other values. Unless the graph is retained, it forgets them."""
        holder, others = self._holder, self._others
        if others is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but its saved tensors have been freed; "
                "pass retain_graph=True to the first backward"
            )
        if holder is None:
            return others
        if torch.is_grad_enabled():  # The gradients would lack their dependence on the saved tensors.
            raise RuntimeError(
                "torch.compile does not support double backward, which create_graph=True asks for; "
                "run that part of the model without torch.compile"
            )
        if not keeps_graph():
            self._holder = self._others = None
        return [*holder.grad_fn.saved_tensors, *others]
