"""Keeps enough of a fusion's last call to write its repro later, without reading data or keeping a tensor alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir import Graph
from ..runtime.torch_calls import is_capturing
from .arguments import Argument, Input, describe, locate, read_values

# The plan that ran; the address and the storage offset of each tensor; each scalar; a weak reference to each integer
# tensor. Every call makes one, so it is a plain tuple: building a named one would cost a Python call.
# In place of the plan, a resizable fusion puts a pair of the plan for a range and the values of its symbols.
CallRecord = tuple[Any, Sequence[int], Sequence[int], Sequence[Argument], Sequence[weakref.ref[Tensor]]]

address_of = Tensor.data_ptr
offset_of: Callable[[Tensor], Any] = Tensor.storage_offset


class CallRecorder:
    """Makes and reads the call records of one graph."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._inputs, self._device = graph.inputs, device
        self._tensors = [position for position, node in enumerate(graph.inputs) if node.op == "input"]
        self._scalars = [position for position, node in enumerate(graph.inputs) if node.op == "scalar"]
        self._integers = [position for position in self._tensors if not graph.inputs[position].dtype.is_floating_point]
        self.changing = [*self._scalars, *self._integers]  # The positions of the arguments whose values a repro states.
        self.takes_only_float_tensors = not self.changing
        # A call that was debugged, or that failed, leaves its finished script in place of a record.
        self.last: CallRecord | str | None = None

    def record(self, plan: Any, args: Sequence[Any]) -> None:
        if self.takes_only_float_tensors:  # `Fusion._run` has a copy of this case, which has to stay in step with it.
            tensors = args[: len(self._tensors)]  # Sizes may follow.
            self.last = plan, [*map(address_of, tensors)], [*map(offset_of, tensors)], (), ()
            return
        tensors = [args[position] for position in self._tensors]
        changing = [args[position] for position in self.changing]
        self.last = plan, [*map(address_of, tensors)], [*map(offset_of, tensors)], *self._kept_of(changing)

    def repeater(self, plan: Any, args: Sequence[Any]) -> Callable[..., None]:
        """A function that records another call with these layouts. It takes only the `changing` arguments."""
        tensors = [args[position] for position in self._tensors]
        fixed = plan, [*map(address_of, tensors)], [*map(offset_of, tensors)]
        if self.takes_only_float_tensors:
            return partial(setattr, self, "last", (*fixed, (), ()))

        def record(*changing: Any) -> None:
            self.last = *fixed, *self._kept_of(changing)

        return record

    def _kept_of(self, changing: Sequence[Any]) -> tuple[list[Argument], list[weakref.ref[Tensor]]]:
        """The last two entries of a record, from the scalars and then the integer tensors."""
        inputs, pairs = self._inputs, zip(self._scalars, changing, strict=False)
        scalars = [describe(inputs[position], arg, read=False) for position, arg in pairs]
        return scalars, [*map(weakref.ref, changing[len(scalars) :])]

    def arguments_of(self, record: CallRecord, *, read: bool = True) -> list[Argument]:
        """Describes the arguments of the recorded call. With `read` it reads the integer tensors that are alive."""
        plan, addresses, offsets, scalars, integers = record
        alive = {position: reference() for position, reference in zip(self._integers, integers, strict=True)}
        tensors: list[Argument] = []
        for position, offset in zip(self._tensors, offsets, strict=True):
            node, layout, tensor = self._inputs[position], plan.layouts[position], alive.get(position)
            assert layout is not None
            values = None if tensor is None or not read or is_capturing(self._device) else read_values(tensor)
            tensors.append(Input(node.shape, layout.strides, node.dtype, offset=offset, values=values))
        args = dict(zip(self._tensors, locate(tensors, addresses), strict=True))
        args.update(zip(self._scalars, scalars, strict=True))
        return [args[position] for position in range(len(args))]
