"""A small autograd graph that a forward trace records and hands to its backward trace, as one opaque value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from ....runtime.torch_calls import cotangent_count, keeps_graph


class Tape:
    """Under a checkpoint or other saved-tensor hooks, the graph holds no data of its own.

    What it saves is lent to the compiled call, which saves it with its other tensors. Had the hooks seen this graph,
    a checkpoint would run its whole forward once more for each tape.
    """

    def __init__(self, is_captured: bool) -> None:
        self.is_captured = is_captured  # In a CUDA graph. The backward is then run several times before its capture.
        self.leaves: list[Tensor] = []
        self._result: GradientEdge | None = None
        self._saved: list[Tensor] = []
        self._versions: list[int] = []
        self._lent = 0
        self._is_hooked = self._is_stale = False

    def detached(self, x: Tensor) -> Tensor:
        # A CUDA graph's inputs are refilled before each replay, which autograd would take for a write to saved data.
        return x.data if self.is_captured else x.detach()

    def record(self, function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
        self.leaves = [self.detached(x).requires_grad_() for x in operands]
        self._is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        with torch.enable_grad(), self._own_hooks() if self._is_hooked else nullcontext():
            self._result = get_gradient_edge(result := function(*self.leaves))
            if self._is_hooked:
                for leaf in self.leaves:
                    leaf.data = leaf.new_empty(0)  # The graph keeps its leaves alive, but has noted their shapes.
        return self.detached(result)

    def _own_hooks(self) -> saved_tensors_hooks:
        saved, versions = self._saved, self._versions  # The graph must not refer to the tape, which refers to it.

        def pack(x: Tensor) -> int:
            saved.append(x.detach())
            versions.append(x._version)
            return len(saved) - 1

        return saved_tensors_hooks(pack, saved.__getitem__)

    def take_tensors(self) -> list[Tensor]:
        """Called at the end of the forward. Autograd sees later writes, and this notes earlier ones."""
        if self.is_captured:
            return []
        tensors, self._saved[:] = self._saved[:], []
        self._lent, self._is_stale = len(tensors), [x._version for x in tensors] != self._versions
        return tensors

    def return_tensors(self, saved: list[Tensor]) -> None:
        """Takes its own off the end of `saved`."""
        if self._lent:
            self._saved[:], saved[-self._lent :] = [x.detach() for x in saved[-self._lent :]], []

    def gradients(self, cotangent: Tensor) -> tuple[Tensor, ...]:
        result, leaves = self._result, self.leaves
        if result is None:
            raise RuntimeError("the saved tensors were freed by an earlier backward; pass retain_graph=True to it")
        if self._is_stale:
            raise RuntimeError("a tensor that the backward needs has been modified by an inplace operation")
        keep = self.is_captured or keeps_graph()
        if not keep:
            self._result, self.leaves = None, []
        if not (self._is_hooked or self.is_captured) and (found := _from_one_node(result.node, leaves, cotangent)):
            return found
        try:
            return torch.autograd.grad(result, leaves, cotangent, retain_graph=keep, materialize_grads=True)  # type: ignore[arg-type]
        finally:
            if self._lent:
                self._saved.clear()


def _from_one_node(node: Any, leaves: Sequence[Tensor], cotangent: Tensor) -> tuple[Tensor, ...] | None:
    """A library op's graph is a single node, and calling that takes far less time than starting the engine."""
    reached = [getattr(following, "variable", None) for following, _ in node.next_functions if following is not None]
    if cotangent_count(node) != 1 or len(reached) != len(leaves) or not all(map(operator.is_, reached, leaves)):
        return None
    # Inside `torch.autograd.grad` the node computes nothing, since that call has not asked for these leaves.
    returned = node(cotangent)
    gradients = tuple(x for x in (returned if isinstance(returned, tuple) else [returned]) if x is not None)
    fit = [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in leaves]
    return gradients if fit else None
