"""Replays one region of Thunder's `CUDAGraphTransform`, with the effects on its inputs that a plain call has.

Thunder copies each input into a buffer of the graph's, where a write to it is lost. Here a written input is used where
it lies, so there is a graph for each address that it has had.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .tape import Tape

_MOST_GRAPHS = 8  # For one region. Each holds the memory of its temporaries.

# Warms a function up and captures it. It copies the arguments that the mask does not mark as static.
Capture = Callable[[Callable[..., Any], Sequence[Any], Sequence[bool]], tuple[Any, Sequence[Any], Sequence[Any]]]


class _View(NamedTuple):
    """A result on the memory of an input. It is made anew from the input of each call."""

    position: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int  # In bytes, from the input's first element.

    def of(self, args: Sequence[Any]) -> Tensor:
        x = args[self.position]
        offset = (x.storage_offset() * x.itemsize + self.offset) // self.dtype.itemsize
        base = x if x.dtype == self.dtype else x.new_empty(0, dtype=self.dtype).set_(x.untyped_storage())
        return base.as_strided(self.shape, self.strides, offset)


@dataclass(frozen=True)
class _Graph:
    graph: Any
    buffers: dict[int, Tensor]  # By position, for the inputs that are copied. The graph keeps no other input alive.
    results: list[Any]
    own_results: list[Tensor]  # Those that the next replay overwrites.


class GraphedRegion:
    """`static` and `written` are positions among the inputs. Thunder expects the static ones never to move."""

    def __init__(
        self,
        function: Callable[..., Any],
        capture: Capture,
        *,
        static: Collection[int],
        written: Collection[int],
        has_backward: bool,
    ) -> None:
        self._function, self._capture, self._written, self._has_backward = function, capture, written, has_backward
        self._static: dict[int, int | None] = dict.fromkeys(static)  # Each with its address, once that is known.
        self._last_miss: Hashable = None
        self.graphs: dict[Hashable, _Graph] = {}  # The one used longest ago comes first.

    def __call__(self, *args: Any) -> Sequence[Any]:
        in_place = self._in_place(args)
        key = torch.is_inference_mode_enabled(), *(_describe(x, at in in_place) for at, x in enumerate(args))
        graph = self.graphs.pop(key, None)
        if graph is None:
            # Inputs that move at every call would otherwise pay for a capture each time.
            is_worthwhile = len(self.graphs) < _MOST_GRAPHS or key == self._last_miss
            self._last_miss = key
            if not is_worthwhile or any(isinstance(x, Tape) and not x.is_captured for x in args):
                return self._function(*args)
            if len(self.graphs) == _MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            graph = self._record(args, in_place)
        self.graphs[key] = graph
        for position, buffer in graph.buffers.items():
            _copy(buffer, args[position])
        graph.graph.replay()
        increment_version([args[position] for position in self._written])
        results = graph.results
        if self._has_backward:
            # The backward of an earlier call now raises, where it would have read this call's activations.
            increment_version(graph.own_results)
            results = [x.detach() if isinstance(x, Tensor) else x for x in results]
        return [x.of(args) if type(x) is _View else x for x in results]

    def _in_place(self, args: Sequence[Any]) -> set[int]:
        """The inputs that are not copied: the static ones that have not moved, and all on written memory."""
        for position, address in list(self._static.items()):
            now = args[position].data_ptr()
            if address is None:
                self._static[position] = now
            elif address != now:
                del self._static[position]
        if not self._written:
            return set(self._static)
        written = {_storage(args[position]) for position in self._written}
        return {*self._static, *(at for at, x in enumerate(args) if isinstance(x, Tensor) and _storage(x) in written)}

    def _record(self, args: Sequence[Any], in_place: set[int]) -> _Graph:
        buffers = {at: _buffer_for(x) for at, x in enumerate(args) if isinstance(x, Tensor) and at not in in_place}
        inputs = [buffers.get(position, x) for position, x in enumerate(args)]
        originals = [(args[position], args[position].clone()) for position in self._written]

        def run_and_restore(*inputs: Any) -> Any:
            """Each run of the warm-up starts from the caller's state, and leaves it as it was."""
            try:
                return self._function(*inputs)
            finally:
                if not _is_capturing():
                    for target, original in originals:
                        _copy(target, original)

        graph, _, results = self._capture(run_and_restore, inputs, [True] * len(inputs))
        results = [_as_view(result, inputs) or result for result in results]
        return _Graph(graph, buffers, results, [result for result in results if isinstance(result, Tensor)])


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _describe(x: Any, with_address: bool) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.shape, x.stride(), x.data_ptr() if with_address else None
    return type(x).__name__, x


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _buffer_for(x: Tensor) -> Tensor:
    """It has the strides of `x`, so that the region takes the same views of either."""
    buffer = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    _copy(buffer, x)
    return buffer


def _copy(target: Tensor, source: Tensor) -> None:
    strides = target.stride()
    if 0 in strides:  # Torch refuses to write to an expanded tensor.
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        target, source = target[once], source[once]
    target.copy_(source)


def _as_view(result: Any, inputs: Sequence[Any]) -> _View | None:
    if not isinstance(result, Tensor) or not result.numel():
        return None
    sharing = [at for at, x in enumerate(inputs) if isinstance(x, Tensor) and _storage(x) == _storage(result)]
    if not sharing:
        return None
    offset = result.data_ptr() - inputs[sharing[0]].data_ptr()
    return _View(sharing[0], result.dtype, result.shape, result.stride(), offset)
