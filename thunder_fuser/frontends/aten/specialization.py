"""A graph for all sizes that pass its guards: its regions, their fusions, and the functions that run them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ... import debug_options
from ...diagnostics.nan_boundary import cause_of, check_results, note_inputs
from ...fuel import FUEL
from ...fusion import Fusion
from ...ir.graph import Shape
from ...lookahead import Lookahead
from ...program import Call, Program, Region, Statement, Value
from ...program.dataflow import only_for_backward, producers
from ...program.fusion_graph import fusion_graph
from ...program.sources import producer_of, provenance_of
from ...program.storage import Storage
from ...resizable_fusion import ResizableFusion
from ...runtime import streams
from .calls import Unfused
from .direction import Direction
from .host_code import HostCode, Step, counts_told_by, step_in_torch
from .overlap import overlap_checks
from .replay import Capturable, replayed
from .saved import Saved
from .sizes import Key
from .to_program import Translation


class Specialization:
    """The translation's program has been through the passes."""

    def __init__(self, translation: Translation, debug: Any, captured: Capturable | None) -> None:
        program, dumps = translation.program, debug_options.current().dump
        self.fusions: list[Fusion] = []
        self.unfused = _reasons(program)
        self._debug, self._made_by = debug, producers(program.flattened())
        self._only_saved = only_for_backward(program)
        self.translation = translation
        self._lookahead = Lookahead(program, translation.likely_strides)
        step = partial(self._step, program, translation.changing_strides)
        forward = list(map(step, program.forward))
        self.forward_count = len(self.fusions)
        backward = list(map(step, program.backward))
        if not self.fusions and "segments" in dumps:
            streams.show("\n  ".join(["thunder_fuser fused nothing:", *self.unfused]) + "\n")

        saved = program.saved()
        tensors, others = ([x for x in saved if x.is_tensor is kind] for kind in (True, False))
        self._has_backward = bool(program.cotangents or program.gradients)
        results = _detach(program, forward, self._has_backward)
        promised, symbols = translation.promised_strides, translation.symbols
        passed = [x for x in program.arguments if x not in program.formulas]  # The host computes the others.
        forward[:0] = overlap_checks(program, passed)
        first = Direction(HostCode(program, passed, symbols, forward, (results, tensors, others), promised), debug)
        counts = [name for each in forward for name in counts_told_by(each, program)]
        self._symbols = [*symbols, *counts]  # Those that the forward hands to the backward.
        given = [*program.cotangents, *tensors, *others]
        second = Direction(HostCode(program, given, self._symbols, backward, [program.gradients], promised), debug)
        self._forward, self._backward = replayed(captured, program, first, second) if captured else (first, second)
        translation.guards.close()
        self._returned = {"forward": program.results, "backward": program.gradients}
        self._constant_results, self._constant_gradients = map(_constants, (translation.results, translation.gradients))
        self._anchor = torch.empty(0, device="cpu", requires_grad=True) if self._has_backward else None

    def forward(self, args: list[Any], key: Key) -> tuple[list[Any], Saved | None, Key]:
        """Also returns the sizes that the backward needs."""
        results, tensors, others, key = self._run("forward", self._forward, args, key, args)
        for position, constant in self._constant_results:
            results.insert(position, constant)
        return results, None if self._anchor is None else Saved(self._anchor, tensors, others), key

    def backward(self, saved: Saved, key: Key, cotangents: list[Any]) -> list[Any]:
        translation, unused, given = self.translation, set(), len(cotangents)
        for position, zeros in enumerate(translation.zeros):
            if cotangents[position] is None and zeros:
                unused.add(position)
                cotangents[position] = zeros.at(dict(zip(self._symbols, key, strict=True)))
        for group in translation.flagged:
            cotangents.append(int(not group <= unused))
        cotangents += saved.take()
        gradients, _ = self._run("backward", self._backward, cotangents, key, islice(cotangents, given))
        for position, constant in self._constant_gradients:
            gradients.insert(position, constant)
        return gradients

    def _run(
        self, direction: str, function: Callable[..., Any], args: list[Any], key: Key, inputs: Iterable[Any]
    ) -> Any:
        self._lookahead.sizes = self._symbols, key
        if (debug := debug_options.debug_entries(self._debug)) is None or not debug.check_nans:
            return function(args, key)
        note_inputs(inputs)
        returned, values = function(args, key), self._returned[direction]
        check_results(
            f"The compiled {direction}", returned[0], lambda at: cause_of(producer_of(values[at], self._made_by))
        )
        return returned

    def _step(self, program: Program, strides: Mapping[Value, Shape], statement: Statement) -> Step:
        if not isinstance(statement, Region):
            return step_in_torch(statement, program)
        if not FUEL.take():
            self.unfused = list(dict.fromkeys([*self.unfused, "the optimization fuel ran out"]))
            return step_in_torch(statement, program)
        lowered = fusion_graph(statement, strides)
        member = self._lookahead.add(statement, lowered)
        member.fusion = fusion = (ResizableFusion if lowered.symbols else Fusion)(
            f"Fusion{len(self.fusions)}",
            lowered.graph,
            statement.device,
            debug_options=self._debug,
            backward=statement.backward,
            provenance=provenance_of(statement, lowered, self._made_by, self._only_saved),
            unfused=() if self.fusions else self.unfused,
            look_ahead=member.look_ahead,
        )
        self.fusions.append(fusion)
        return Step(fusion, lowered.arguments, statement.results, lowered.symbols)


def _reasons(program: Program) -> list[str]:
    origins = (call.origin for call in program.statements if isinstance(call, Call))
    return list(dict.fromkeys(origin.reason for origin in origins if isinstance(origin, Unfused) and origin.reason))


def _detach(program: Program, steps: list[Step], has_backward: bool) -> list[Value]:
    """Adds steps that detach results, and returns the results' new names.

    Autograd refuses writes to a view that was made inside a Function. And a result that a saved tensor refers to
    would keep its own autograd node alive.
    """
    storage = Storage(program)
    made = [x for x in dict.fromkeys(program.results) if x.is_tensor and x not in program.arguments]
    names = {x: x.like() for x in made if has_backward or storage.root(x) is not x}
    if names:
        steps.append(Step(lambda *tensors: map(Tensor.detach, tensors), list(names), list(names.values())))  # type: ignore[arg-type, return-value]
    return [names.get(result, result) for result in program.results]


def _constants(template: Sequence[Any]) -> list[tuple[int, Any]]:
    """The constants that the graph returns, each with its position among the values that a direction returns."""
    return [(position, x) for position, x in enumerate(template) if not isinstance(x, Value)]
