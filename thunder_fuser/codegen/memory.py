"""The buffers that a plan's kernels read and write."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..ir import Node
from .kernel_plan import Buffer


class Memory:
    def __init__(self, buffers: dict[Node, Buffer]) -> None:
        self.buffers = buffers
        self.workspaces: list[Buffer] = []
        self._allocated: set[Buffer] = set()

    def allocate(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Returns those that do not exist yet. Several kernels may write to one buffer, and the first allocates it."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._allocated]
        self._allocated.update(new)
        return new

    def workspace(self, nbytes: int) -> Buffer:
        """A new buffer in which one kernel leaves partial results for the next."""
        self.workspaces.append(Buffer(f"partials{len(self.workspaces)}", (nbytes,), (1,), torch.uint8))
        return self.workspaces[-1]

    def cycle_counts(self, blocks: int, phases: int) -> Buffer:
        self.workspaces.append(Buffer(f"cycles{len(self.workspaces)}", (blocks, phases), (phases, 1), torch.int64))
        return self.workspaces[-1]
