"""A graph as a callable. It finds the plan for each call's argument layouts and options, and launches it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..debug_options import Options, current
from ..ir.graph import Graph
from ..ir.printer import format_graph
from ..scheduling.settings import Overrides
from ..scheduling.target import Target
from . import activity, devices, dumps, guesses, kernels, plan_cache, planner
from .cuda import driver
from .errors import FusionError
from .flight.sites import Describe, Sites
from .launcher import Launcher
from .layouts import Layouts, argument_layouts
from .named_plan import NamedPlan
from .plan import Draft, Plan, PlanRequest, RangePlan
from .unwrapping import plain_arguments

_MAX_PLANS = 64  # There must be a bound, since a view into a growing tensor has new strides at every call.
_RECENT_PLANS = 4  # Trying the guards of this many plans is quicker than working out the layouts.

# It is given the graph's sizes and the arguments of a call that needs a new plan. It calls `foresee` on later fusions.
LookAhead = Callable[[Sequence[int], Sequence[Any], ThreadPoolExecutor], None]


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
        overrides: Overrides | None = None,
        unfused: Sequence[str] = (),
        describe: Describe | None = None,
        look_ahead: LookAhead | None = None,
    ) -> None:
        self.graph = graph
        self.device = torch.device(device)
        self.name = name
        self.last_plan: Plan | None = None
        self._target, self._describe, self._look_ahead = target, describe, look_ahead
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
        return self.named_plan_for(args).run(args)

    def plan_for(self, args: Sequence[Any]) -> Plan:
        """Plans and compiles if these layouts are new. It launches nothing, except on copies when it autotunes."""
        return self.named_plan_for(args).plan

    def foresee(self, guessed: Sequence[Any], pool: ThreadPoolExecutor | None) -> list[Tensor] | None:
        """The outputs of a call, as meta tensors like its arguments. Without `pool`, only a known plan tells them.

        With it, new layouts are planned and their kernels start to compile. The real call still checks its layouts.
        """
        request = self._request(guesses.layouts_of(guessed), current())
        known = plan_cache.peek(request)
        if known is None and pool is not None:
            # A guess that fails has to count as finished too, or the flight record would blame it for a later crash.
            with Sites(self._describe, guessed, request.options).compiling() as unfinished, suppress(FusionError):
                known = planner.stored_draft(request, self.name) or planner.new_draft(request, self.name)
                plan_cache.keep(request, known)
                unfinished += _start(pool, request, known)
        return guesses.outputs_of(known.kernel_plan, guessed, request.values) if known else None

    def named_plan_for(self, args: Sequence[Any]) -> NamedPlan:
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
        request = self._request(layouts, options)
        plan, is_new = plan_cache.get(request, partial(self._make_plan, request, args))
        if not is_new:  # The planner prints these itself, so that they appear even if NVRTC then fails.
            dumps.before_compiling(self.name, plan.kernel_plan, options)
        dumps.after_compiling(self.name, plan.kernel_plan, devices.machine(self.device, request.target).arch, options)
        if "segments" in options.dump and self._unfused_to_dump:
            dumps.show(self.name, "left unfused", "\n".join(self._unfused_to_dump))
            self._unfused_to_dump = ()
        return plan

    def _request(self, layouts: Layouts, options: Options) -> PlanRequest:
        device = devices.indexed(self.device)
        target = self._target or devices.describe(device)
        return PlanRequest(self.graph, layouts, device, target, options, self._overrides)

    def _make_plan(self, request: PlanRequest, args: Sequence[Any], draft: Draft | None) -> Plan | RangePlan:
        draft, options = draft or planner.stored_draft(request, self.name), request.options
        origin = ", from the disk cache" if draft and draft.overrides is not None else ""
        with activity.compiling(f"kernels of {self.name}{origin}", self._why_plan(request.layouts)):
            is_known, draft = draft is not None, draft or planner.new_draft(request, self.name)
            # On one core nothing is gained, and a wrong guess would still cost.
            is_worthwhile = kernels.worker_count(options) > 1 and "kernel_reuse" not in options.disable
            if is_known or not is_worthwhile or self._look_ahead is None:
                return planner.make_plan(request, draft, args, self.name)
            plan_cache.keep(request, draft)  # The walk passes this fusion too, and any that equal it.
            with kernels.workers(options) as pool:
                _start(pool, request, draft)
                self._look_ahead(self.graph.sizes, args, pool)
            with Sites(self._describe, args, options).compiling():  # The newest record has to be this fusion's again.
                return planner.make_plan(request, draft, args, self.name)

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


def _start(pool: ThreadPoolExecutor, request: PlanRequest, draft: Draft) -> list[Future[Any]]:
    return kernels.start(pool, draft.kernel_plan.segments, request.device, request.target, request.options)
