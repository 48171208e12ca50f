"""A graph as a callable. It finds the plan for each call's argument layouts and options, and launches it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..debug_options import Options, current
from ..ir.graph import Graph
from ..ir.printer import format_graph
from ..scheduling.settings import Override
from ..scheduling.size_ranges import SizeRange
from ..scheduling.target import Target
from . import activity, devices, dumps, plan_cache, planner
from .cuda import driver
from .flight.sites import Describe, Sites
from .launcher import Launcher
from .layouts import Layouts, argument_layouts
from .named_plan import NamedPlan
from .plan import Plan, PlanRequest
from .unwrapping import plain_arguments

_MAX_PLANS = 64  # There must be a bound, since a view into a growing tensor has new strides at every call.
_RECENT_PLANS = 4  # Trying the guards of this many plans is quicker than working out the layouts.


class Executable:
    """One graph on one device, which for the CPU means the emulator. Nothing is planned until the first call.

    `unfused` says why neighbouring ops stayed outside the graph. It is shown once, with the dump of the segments.
    With `describe`, each call is noted in the flight record.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device | str,
        *,
        name: str = "fusion",
        target: Target | None = None,
        overrides: Mapping[int, Override] | None = None,
        unfused: Sequence[str] = (),
        describe: Describe | None = None,
    ) -> None:
        self.graph = graph
        self.device = torch.device(device)
        self.name = name
        self.last_plan: Plan | None = None
        self._target, self._describe = target, describe
        self._overrides = {position: dict(override) for position, override in (overrides or {}).items()}
        self._unfused_to_dump = tuple(unfused)
        self._plans: dict[tuple[Layouts, Options], NamedPlan] = {}  # The least recently used comes first.
        self._recent: tuple[tuple[Plan, Launcher], ...] = ()
        self._lock = threading.RLock()

    def __call__(self, *args: Any) -> list[Tensor]:
        options = current()
        for plan, launch in self._recent:
            if plan.options is options:
                try:
                    outputs = launch(args)
                except BaseException:
                    self.last_plan = plan
                    raise
                if outputs is not None:
                    self.last_plan = plan
                    return outputs
        return self._named_plan_for(args).run(args)

    def plan_for(self, args: Sequence[Any]) -> Plan:
        """Plans and compiles if these layouts are new. It launches nothing, except on copies when it autotunes."""
        return self._named_plan_for(args).plan

    def _named_plan_for(self, args: Sequence[Any]) -> NamedPlan:
        options = current()
        if self.device.type == "cuda":
            driver.start()
        self.device = devices.indexed(self.device)
        args = plain_arguments(args)
        layouts = argument_layouts(self.graph, args, self.device)
        key = layouts, options
        with self._lock:
            named = self._plans.pop(key, None)
            if named is None:
                self.last_plan = None  # If planning fails, the error's repro must not describe an earlier plan.
                sites = Sites(self._describe, args, options)
                with sites.compiling():
                    plan = self._shared_plan(layouts, args, options)
                named = NamedPlan(self.name, plan, sites.launches(self.graph, layouts, plan.overrides))
            self._plans[key] = named
            if len(self._plans) > _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            others = (entry for entry in self._recent if entry[0] is not named.plan)
            self._recent = ((named.plan, named.launch), *others)[:_RECENT_PLANS]
            self.last_plan = named.plan
        return named

    def _shared_plan(self, layouts: Layouts, args: Sequence[Any], options: Options) -> Plan:
        """Takes the plan from the cache or makes it. Either way, it prints this fusion's dumps."""
        if "fusion_ir_math" in options.dump:
            dumps.show(self.name, "fusion_ir_math", format_graph(self.graph))
        target = self._target or devices.describe(self.device)
        request = PlanRequest(self.graph, layouts, self.device, target, options, self._overrides)

        def planned(make: Callable[..., Any], *what: Any) -> Any:
            with activity.compiling(f"kernels of {self.name}", self._why_plan(layouts)):
                return make(request, *what, args, self.name)

        if self.graph.template is None:
            plan, is_new = plan_cache.get(request, partial(planned, planner.make_plan))
        else:
            sizes = SizeRange(self.graph, layouts)
            plan, is_new = plan_cache.get_for_range(request, sizes, partial(planned, planner.make_range_plan, sizes))
        if not is_new:  # The planner prints these itself, so that they appear even if NVRTC then fails.
            dumps.before_compiling(self.name, plan.kernel_plan, options)
        dumps.after_compiling(self.name, plan.kernel_plan, devices.machine(self.device, target).arch, options)
        if "segments" in options.dump and self._unfused_to_dump:
            dumps.show(self.name, "left unfused", "\n".join(self._unfused_to_dump))
            self._unfused_to_dump = ()
        return plan

    def _why_plan(self, layouts: Layouts) -> str:
        if not self._plans:
            sizes = list(self.graph.sizes)
            return f"its first call in the range around the sizes {sizes}" if sizes else "its first call"
        known = [key[0] for key in self._plans]
        if layouts in known:
            return "other options"
        position, new, old = next(
            (at, *pair) for at, pair in enumerate(zip(layouts, known[-1], strict=True)) if pair[0] != pair[1]
        )
        if new and old and new.strides != old.strides:
            return f"in{position} has the strides {new.strides}, after {old.strides}"
        return f"in{position} has another alignment, overlap or device"
