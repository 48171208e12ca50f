"""A graph as a callable: it keeps a plan for each set of argument layouts and options that it has met."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import KernelPlan
from ..compiler import compile_graph
from ..debug_options import Options, current
from ..ir.graph import Graph
from ..ir.printer import format_graph
from ..scheduling.settings import Override, Settings
from ..scheduling.target import Target
from . import autotune, devices, dumps, spills
from .cuda import driver
from .devices import indexed
from .errors import FusionError
from .launcher import Launcher
from .layouts import Layouts, argument_layouts, updated_positions
from .plan import Plan
from .unwrapping import plain_arguments

_MAX_PLANS = 64  # Beyond it the oldest is forgotten; a view into a growing tensor has new strides at every call.
_RECENT_PLANS = 4  # Trying the guards of so many is quicker than working out the layouts.


class Executable:
    """Cheap to make, since it compiles at the first call. A CPU device means the emulator."""

    def __init__(
        self,
        graph: Graph,
        device: torch.device | str,
        *,
        name: str = "fusion",
        target: Target | None = None,
        overrides: Mapping[int, Override] | None = None,
        unfused: Sequence[str] = (),
    ) -> None:
        self.graph = graph
        self.device = torch.device(device)
        self.name = name
        self.last_plan: Plan | None = None
        self._target = target
        self._overrides = dict(overrides or {})
        self._unfused_to_dump = tuple(unfused)
        self._plans: dict[tuple[Layouts, Options, bool], Plan] = {}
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
        return self.plan_for(args).run(args)

    def plan_for(self, args: Sequence[Any]) -> Plan:
        """Plans and compiles if these layouts are new. It launches nothing, except on copies when it autotunes."""
        options = current()
        if self.device.type == "cuda":
            driver.start()
        self.device = indexed(self.device)
        args = plain_arguments(args)
        layouts = argument_layouts(self.graph, args, self.device)
        tunes = autotune.is_on(options)
        with self._lock:
            plan = self._plans.pop((layouts, options, tunes), None)
            if plan is None:
                self.last_plan = None  # If this fails, no earlier plan may pass for the one at fault.
                plan = self._new_plan(layouts, args, options, tunes=tunes)
            self._plans[layouts, options, tunes] = plan
            if len(self._plans) > _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            others = (entry for entry in self._recent if entry[0] is not plan)
            self._recent = ((plan, _guarded_launch(plan, tunes=tunes)), *others)[:_RECENT_PLANS]
            self.last_plan = plan
        return plan

    def _new_plan(self, layouts: Layouts, args: Sequence[Any], options: Options, *, tunes: bool) -> Plan:
        if "fusion_ir_math" in options.dump:
            dumps.show(self.name, "fusion_ir_math", format_graph(self.graph))
        target = self._target or devices.describe(self.device)
        compile_with = functools.partial(self._compile, layouts, target, options)
        fixed = self._overrides
        program = compile_with(fixed)
        remedies = spills.remedies(program, compile_with, fixed, self.device, target, options)
        overrides = {**remedies, **fixed}
        if tunes:

            def with_remedies(tried: Mapping[int, Override]) -> KernelPlan:
                return compile_with({**remedies, **tried})

            updated = updated_positions(self.graph)
            overrides |= autotune.tune(with_remedies, fixed, layouts, args, updated, self.device, target, options)
        if overrides != fixed:
            program = compile_with(overrides)
        plan = Plan(self.name, self.graph, layouts, program, self.device, target, options, overrides)
        if "segments" in options.dump and self._unfused_to_dump:
            dumps.show(self.name, "left unfused", "\n".join(self._unfused_to_dump))
            self._unfused_to_dump = ()
        return plan

    def _compile(
        self, layouts: Layouts, target: Target, options: Options, overrides: Mapping[int, Override]
    ) -> KernelPlan:
        try:
            return compile_graph(self.graph, layouts, target, settings_of(options, overrides))
        except (FusionError, MemoryError):
            raise
        except Exception as error:
            raise FusionError(f"{self.name} could not be compiled: {type(error).__name__}: {error}") from error


def _guarded_launch(plan: Plan, *, tunes: bool) -> Launcher:
    """Deterministic mode may be switched at any time. Only under autotune does a call have to look at it."""
    if "autotune" not in plan.options.enable:
        return plan.launch
    launch, is_deterministic = plan.launch, torch.are_deterministic_algorithms_enabled
    return lambda args: None if is_deterministic() == tunes else launch(args)


def settings_of(options: Options, overrides: Mapping[int, Override]) -> Settings:
    """The part of the options that the compiler sees."""
    disabled = options.disable
    return Settings(
        vectorize="vectorize" not in disabled,
        expr_simplify="expr_simplify" not in disabled,
        approx_math="approx_math" not in disabled,
        resize_scheduler="resize_scheduler" not in disabled,
        clusters="clusters" not in disabled,
        overrides=overrides,
    )
