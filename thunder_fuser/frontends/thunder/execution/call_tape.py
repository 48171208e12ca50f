"""The tape of a call that torch runs and differentiates itself. It may have any number of results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ...aten.functions.call import TorchCall
from .tape import Tape


class _Joined(Function):
    """One empty result that stands for all of a call's. Its backward hands on the cotangents that are put in `box`."""

    @staticmethod
    def forward(ctx: Any, box: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.box = box
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.box


class _Entered(Function):
    """Gives each operand a gradient, which is zeros if the cotangents do not reach it."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        return *(x.detach() for x in operands), operands[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[:-1]


class CallTape(Tape):
    """It runs the call. The operands at `wanted` get gradients."""

    def __init__(self, call: TorchCall, operands: Sequence[Any], wanted: Sequence[int]) -> None:
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in operands)
        super().__init__(on_gpu and torch.cuda.is_current_stream_capturing())
        self._wanted = wanted
        self._cotangents: list[Tensor | None] = []
        self._outputs: list[Tensor] = []
        self._tracked: list[int] = []

        def called(*tracked: Tensor) -> list[Tensor]:
            given = dict(zip(wanted, tracked, strict=True))
            return call(*(given[at] if at in given else self._constant(x) for at, x in enumerate(operands)))

        def run(*leaves: Tensor) -> Tensor:
            *entered, link = _Entered.apply(*leaves)
            outputs = called(*entered)
            self._outputs = [self.detached(x) for x in outputs]
            self._tracked = [at for at, x in enumerate(outputs) if x.requires_grad]
            return _Joined.apply(self._cotangents, link, *(outputs[at] for at in self._tracked))

        self._link: Tensor | None = None
        if call.is_library_call and len(call.outputs) == 1 and not self.is_captured:  # Its own node is all it takes.
            self._outputs = [self.record(lambda *leaves: called(*leaves)[0], [operands[at] for at in wanted])]
        else:
            self._link = self.record(run, [operands[at] for at in wanted])

    def _constant(self, x: Any) -> Any:
        return self.detached(x) if isinstance(x, Tensor) else x

    def take_outputs(self) -> list[Tensor]:
        """The tape must not keep them alive."""
        outputs, self._outputs = self._outputs, []
        return outputs

    def gradients_for(self, cotangents: Sequence[Tensor | None], wanted: Sequence[int]) -> list[Tensor]:
        """There is a cotangent or None for each output."""
        if (root := self._link) is not None:
            self._cotangents[:] = root, *(cotangents[at] for at in self._tracked)
        else:
            root = cotangents[0]
            assert root is not None
            # An unused result's cotangent is one expanded zero, which a grouped product refuses.
            root = root.contiguous() if 0 in root.stride() else root
        try:
            gradients = dict(zip(self._wanted, self.gradients(root), strict=True))
        finally:
            self._cotangents.clear()
        return [gradients[at] for at in wanted]
