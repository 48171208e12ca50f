"""mode="reduce-overhead": a forward or a backward as a CUDA graph, of which each set of sizes has its own."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import debug_options
from ...program import Program, Value, seeds
from ...program.storage import Storage
from ...runtime.torch_calls import is_capturing
from .direction import Direction
from .internals import graph_trees
from .internals.aot import TracedGraph
from .sizes import Key

_MAX_GRAPHS = 256  # For one direction. A call that would need another one launches its kernels itself.
_META = torch.device("meta")


@dataclass
class Capturable:
    """What CUDA graphs need to know of a traced graph."""

    device: torch.device
    static: frozenset[int]  # The positions of the arguments that keep their address, such as parameters.
    constants: tuple[Tensor, ...]
    waits: bool = False  # A warm-up has shown that some op waits for the GPU.


def capturable(traced: TracedGraph) -> Capturable | None:
    """None, after a warning, if no CUDA graph could stand for a call."""
    if (gpu := graph_trees.first_gpu(traced.module)) is None:
        _warn("it has no tensor on a GPU")
    elif node := graph_trees.first_uncapturable(traced.module):
        _warn(f"{node.target} cannot be captured")
    else:
        return Capturable(gpu, traced.static, graph_trees.constants_of(traced.module))
    return None


def _warn(reason: str) -> None:
    warnings.warn(f"thunder_fuser runs a graph without CUDA graphs, since {reason}", stacklevel=1)


def replayed(
    graph: Capturable, program: Program, forward: Direction, backward: Direction
) -> tuple[Direction | Replayed, Direction | Replayed]:
    """The two directions of a program, under CUDA graphs unless it rules them out."""
    if reason := "data decide a size in it" if program.counts else _on_another_device(program, graph.device):
        _warn(reason)
        return forward, backward
    storage = Storage(program)
    static = {storage.root(value) for position, value in enumerate(forward.inputs) if position in graph.static}
    written_later = {storage.root(value) for statement in program.backward for value in statement.written}
    replayed_in = partial(Replayed, graph, storage, static, is_inference=not (program.cotangents or program.gradients))
    return (
        replayed_in(forward, storage.written, forward.inputs, is_backward=False),
        replayed_in(backward, written_later, program.cotangents, is_backward=True),
    )


def _on_another_device(program: Program, device: torch.device) -> str | None:
    """The program is asked and not torch's graph, since a number that torch had wrapped in a tensor is one again."""
    named = [("an argument", x) for x in (*program.arguments, *program.cotangents)]
    named += ((f"a result of {getattr(s, 'name', 'a fusion')}", x) for s in program.statements for x in s.results)
    elsewhere = (f"{name} is on {x.device}" for name, x in named if x.device not in (None, device, _META))
    return next(elsewhere, None)


class _TensorsOnly:
    """A direction as a function of its tensors alone. The numbers that go in and out are the same in all its calls."""

    def __init__(self, graph: Capturable, direction: Direction, args: list[Any], key: Key) -> None:
        self._graph, self._direction, self._key, self._is_warm = graph, direction, key, False
        self.positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        self._numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
        self._returned_numbers: dict[int, Any] = {}

    def take_tensors(self, args: list[Any]) -> list[Any]:
        tensors = [*map(args.__getitem__, self.positions)]
        args.clear()
        return tensors

    def __call__(self, tensors: list[Any]) -> list[Tensor | None]:
        args = list(self._numbers)
        for position in reversed(self.positions):
            args[position] = tensors.pop()
        with seeds.keys_as_tensors():  # The warm-up then compiles the kernels that are recorded.
            *groups, _ = self._direction(args, self._key) if self._is_warm else self._warm_up(args)
        outputs = [output for group in groups for output in group]
        self._returned_numbers = {at: x for at, x in enumerate(outputs) if not isinstance(x, Tensor)}
        # Each replay returns the same view of a parameter, which autograd would refuse once that has been updated.
        return [x.detach() if isinstance(x, Tensor) else None for x in outputs]

    def _warm_up(self, args: list[Any]) -> list[Any]:
        with graph_trees.noting_waits(self._graph.device) as waits:
            returned = self._direction(args, self._key)
        self._is_warm = True
        if waits:
            self._graph.waits = True
            _warn("one of its ops waits for the GPU")
        return returned

    def completed(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        """What the direction returns, given what a call or a replay of this function did."""
        outputs: list[Any] = list(tensors)
        for position, number in self._returned_numbers.items():
            outputs[position] = number
        return self._direction.grouped(outputs, self._key)


class Replayed:
    """It is called as a `Direction` is. `static` and `written` hold roots of `storage`.

    The strides of the `given` inputs may differ between calls. The others are the forward's, whose graph fixes them.
    """

    def __init__(
        self,
        graph: Capturable,
        storage: Storage,
        static: Collection[Value],
        direction: Direction,
        written: Collection[Value],
        given: Sequence[Value],
        *,
        is_backward: bool,
        is_inference: bool,
    ) -> None:
        self._graph, self._direction = graph, direction
        self._is_backward, self._is_inference = is_backward, is_inference
        roots = list(map(storage.root, direction.inputs))
        self._static = {position for position, root in enumerate(roots) if root in static}
        self._written = {position for position, root in enumerate(roots) if root in written}
        self._varying = [
            at for at, x in enumerate(direction.inputs) if not x.is_tensor or (x in given and at not in self._static)
        ]
        self._functions: dict[Hashable, tuple[_TensorsOnly, graph_trees.Boxed]] = {}

    def __call__(self, args: list[Any], key: Key) -> list[Any]:
        variable = (args[position] for position in self._varying)
        signature = key, debug_options.current(), *(x.stride() if isinstance(x, Tensor) else x for x in variable)
        known = self._functions.get(signature)
        is_full = known is None and len(self._functions) >= _MAX_GRAPHS
        if is_full or self._graph.waits or not self._may_replay():
            if self._is_backward:
                graph_trees.note_backward(self._graph.device)
            return self._direction(args, key)
        if known is None:
            return self._first_call(signature, args, key)
        function, replay = known
        return function.completed(replay(function.take_tensors(args)))

    def _may_replay(self) -> bool:
        """A debug option has to see each execution, and a capture of the user's takes the launches themselves."""
        is_debugged = debug_options.debug_entries(self._direction.debug) is not None
        return not (is_debugged or is_capturing(self._graph.device)) and graph_trees.serves_this_thread()

    def _first_call(self, signature: Hashable, args: list[Any], key: Key) -> list[Any]:
        function = _TensorsOnly(self._graph, self._direction, args, key)
        replay, outputs = graph_trees.add_function(
            function,
            function.take_tensors(args),
            self._graph.device,
            static=[number for number, position in enumerate(function.positions) if position in self._static],
            written=[number for number, position in enumerate(function.positions) if position in self._written],
            constants=self._graph.constants,
            output_count=len(self._direction.outputs),
            is_backward=self._is_backward,
            is_inference=self._is_inference,
        )
        self._functions[signature] = function, replay
        return function.completed(outputs)
