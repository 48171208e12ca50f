"""A fusion whose sizes change from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .codegen.kernel_plan import Segment
from .debug_options import current, debug_entries
from .fusion import Fusion, Inlined
from .ir import Graph, GraphError
from .ir.builder import resized
from .runtime.errors import FusionError
from .runtime.executable import Executable
from .runtime.flight.sites import Sites
from .runtime.named_plan import is_watched
from .runtime.plan import RangePlan
from .runtime.unwrapping import plain_arguments

_MAX_LAUNCHERS = 64  # Each is for one range of sizes.
_MAX_FIXED = 4  # The ordinary fusions for this many recent sizes are kept.


class ResizableFusion(Fusion):
    """It is called with its arguments, and then with the values of the graph's sizes.

    Most calls go straight to the launcher of a range. Any other, such as the first in a range or one that is being
    debugged, goes to an ordinary fusion with that call's sizes, which has the same kernels.
    """

    def __init__(self, name: str, graph: Graph, device: torch.device, **settings: Any) -> None:
        super().__init__(name, graph, device, **settings)
        self._launchers: tuple[tuple[RangePlan, Callable[..., Any]], ...] = ()
        self._last_fixed: Fusion | None = None  # It is None if the last call went to a launcher.

        @lru_cache(_MAX_FIXED)
        def fixed(sizes: tuple[int, ...]) -> Fusion:
            fusion = Fusion(name, resized(graph, sizes), device, **settings)
            settings["unfused"] = ()  # The reasons are dumped only once, by the first of these fusions.
            return fusion

        self._fixed = fixed

    @property
    def graph(self) -> Graph:
        """With the sizes of the last call."""
        return last.graph if (last := self._last_call()) else self._graph

    def repro(self) -> str:
        return last.repro() if (last := self._last_call()) else super().repro()

    def _last_segments(self) -> Callable[[], tuple[Segment, ...]]:
        if (last := self._last_launch()) is None:
            return self._last_fixed._last_segments() if self._last_fixed else lambda: ()
        plan, values = last
        return lambda: plan.kernel_plan.at(values).segments

    def _executable_at(self, sizes: tuple[int, ...]) -> Executable:
        return self._fixed(sizes)._executable

    def _last_launch(self) -> tuple[RangePlan, dict[str, int]] | None:
        """The plan and the values of its symbols, if the last call went to a launcher."""
        if self._last_fixed or not isinstance(record := self._recorder.last, tuple):
            return None
        plan, values = record[0]
        return plan, dict(zip(plan.size_range.values, values, strict=True))

    def _last_call(self) -> Fusion | None:
        """An ordinary fusion, as it would be after the last call."""
        record = self._recorder.last
        if (last := self._last_launch()) is None or not isinstance(record, tuple):
            return self._last_fixed
        plan = last[0].at(last[1])
        fusion = self._fixed(plan.graph.sizes)
        fusion._recorder.last = plan, *record[1:]
        return fusion

    def inlined(self, args: Sequence[Any]) -> Inlined | None:
        fusion, operands = self._with_sizes_of(args)
        if (inlined := fusion.inlined(operands)) is None:
            return None

        def note(*changing: Any) -> None:
            self._last_fixed = fusion
            inlined.note(*changing)

        note(*(operands[position] for position in inlined.noted))
        return replace(inlined, note=note)

    def _run(self, args: Sequence[Any]) -> list[Tensor]:
        if debug_entries(self._debug_options) is None:
            options = current()
            for plan, launch in self._launchers:
                try:
                    launched = launch(args) if plan.options is options else None
                except FusionError as error:
                    self._attach_repro(error, args)
                    raise
                if launched is not None:
                    self._recorder.record((plan, launched[1]), args)
                    self._last_fixed = None
                    return launched[0]
        fusion, operands = self._with_sizes_of(args)
        outputs = fusion._run(operands)
        self._add_launcher(fusion, operands)
        return outputs

    def _with_sizes_of(self, args: Sequence[Any]) -> tuple[Fusion, Sequence[Any]]:
        count, sizes = len(self._graph.inputs), len(self._graph.sizes)
        if len(args) != count + sizes:
            raise FusionError(f"the fusion takes {count} arguments and {sizes} sizes, but was given {len(args)} in all")
        try:
            self._last_fixed = fusion = self._fixed(tuple(args[count:]))
        except GraphError as error:
            raise FusionError(f"{self.name} was not traced for the sizes {tuple(args[count:])}: {error}") from error
        return fusion, args[:count]

    def _add_launcher(self, fusion: Fusion, operands: Sequence[Any]) -> None:
        fixed = fusion._executable.last_plan
        plan = fixed and fixed.instance_of
        if not fixed or not plan or any(plan is known for known, _ in self._launchers):
            return
        # What these options do at each launch needs a plan with the call's own sizes.
        if not is_watched(plan.options) and "kernel_profile" not in plan.options.enable:
            sites = Sites(fusion._writer.description, plain_arguments(operands), plan.options)
            begin = sites.launches(fixed.graph, fixed.layouts, plan.overrides, len(plan.size_range.values))
            launch = plan.launcher_for(self.name, begin)
            self._launchers = ((plan, launch), *self._launchers)[:_MAX_LAUNCHERS]

    def _attach_repro(self, error: FusionError, args: Sequence[Any]) -> None:
        fusion, operands = self._with_sizes_of(args)
        with suppress(FusionError):
            fusion._executable.plan_for(operands)  # The repro has to state the plan's overrides.
        fusion._debug_caller.attach_repro(error, operands)
