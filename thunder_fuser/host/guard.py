"""The one check of a whole call: that its inputs are like those of the call that was recorded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import and_
from typing import Any

from torch import Tensor

from ..indexing.strides import overlapping
from ..runtime.layouts import LOWEST_USUAL_ADDRESS
from ..runtime.torch_calls import TensorMatcher
from ..scheduling.arguments import VECTOR_BYTES
from .record import Memory, Record, is_plain, memory_of

Addresses = tuple[int, ...]

_REMEMBERED_ADDRESSES = 16
_misalignment = partial(and_, VECTOR_BYTES - 1)


class Guard:
    """It is made before the recorded call, which frees the inputs. `complete` then adds what that call wrote."""

    def __init__(self, args: Sequence[Any]) -> None:
        first_positions: dict[int, int] = {}
        self._others = [(at, type(arg)) for at, arg in enumerate(args) if not is_plain(arg)]
        pairs = [(at, first_positions.setdefault(id(arg), at)) for at, arg in enumerate(args) if is_plain(arg)]
        self._repeated = [(at, first) for at, first in pairs if at != first]  # The matcher rejects a repeated tensor.
        self.positions = list(first_positions.values())  # Of the inputs whose addresses a launcher gets.
        self._takes_all = len(self.positions) == len(args)
        tensors = [args[at] for at in self.positions]
        self._matcher = TensorMatcher()
        self._matcher.learn(*tensors)
        self._recorded_addresses = tuple(map(Tensor.data_ptr, tensors))
        self._misalignments = tuple(map(_misalignment, self._recorded_addresses))
        self._sizes: list[int] = []
        self._written: set[int] = set()
        self._checked: set[Addresses] = set()

    def complete(self, record: Record) -> bool:
        """False if a written input overlaps another, which the fusions then have to find out call by call."""
        inputs = [record.inputs[at] for at in self.positions]
        self._sizes = [memory.nbytes for memory in inputs if isinstance(memory, Memory)]
        written = {
            memory_of(launched.buffers[launched.fusion.plan.kernel_plan.arguments[position]])
            for launched in record.launches
            for position in launched.fusion.plan.updated
        }
        self._written = {at for at, memory in enumerate(inputs) if memory in written}
        repeats_written = any(record.inputs[at] in written for pair in self._repeated for at in pair)
        return not repeats_written and not self._has_overlap(self._recorded_addresses)

    def number_of(self, position: int) -> int:
        """Where an input's address stands among those that `addresses` returns."""
        return self.positions.index(dict(self._repeated).get(position, position))

    def addresses(self, args: Sequence[Any]) -> Addresses | None:
        """Those of the distinct tensors among `args`, or None if the call is not like the recorded one."""
        tensors = args if self._takes_all else [args[at] for at in self.positions]
        if not self._matcher.match(*tensors):
            return None
        for at, kind in self._others:
            if type(args[at]) is not kind:
                return None
        for at, first in self._repeated:
            if args[at] is not args[first]:
                return None
        addresses = (*map(Tensor.data_ptr, tensors),)
        return addresses if addresses in self._checked or self._check(addresses, tensors) else None

    def _check(self, addresses: Addresses, tensors: Sequence[Tensor]) -> bool:
        """The caching allocator gives a loop the same few addresses, so those that pass are remembered."""
        if tuple(map(_misalignment, addresses)) != self._misalignments or self._has_overlap(addresses):
            return False
        if min(addresses) < LOWEST_USUAL_ADDRESS and not all(map(is_plain, tensors)):
            return False
        if len(self._checked) >= _REMEMBERED_ADDRESSES:
            self._checked.clear()
        self._checked.add(addresses)
        return True

    def _has_overlap(self, addresses: Addresses) -> bool:
        if not self._written:
            return False
        return not self._written.isdisjoint(
            overlapping(zip(addresses, self._sizes, range(len(addresses)), strict=True))
        )
