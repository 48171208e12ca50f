"""A graph compiled and loaded for one set of argument layouts or a range of sizes. Equal graphs share a plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..codegen.kernel_plan import KernelPlan
from ..debug_options import Options
from ..ir.graph import Graph
from ..scheduling.settings import Override
from ..scheduling.size_ranges import SizeRange
from ..scheduling.target import Target
from . import kernels, timing
from .cuda import driver
from .errors import FusionError
from .flight.sites import recorded_scalars
from .launcher import compile_launcher
from .layouts import Layouts, argument_layouts, updated_positions
from .unwrapping import plain_arguments


@dataclass(frozen=True)
class PlanRequest:
    """What a plan is made from. A new field belongs in the key of `plan_cache` too."""

    graph: Graph
    layouts: Layouts
    device: torch.device
    target: Target
    options: Options
    overrides: Mapping[int, Override]  # The caller's. Spill remedies and autotuning leave these segments alone.

    @property
    def autotunes(self) -> bool:
        return "autotune" in self.options.enable


class Plan:
    """A kernel plan with its kernels loaded and its launcher generated.

    It has no name, holds no tensor and never changes, so any fusion, thread or stream may use it at any time.
    Each call allocates its own outputs and workspaces, and each thread has its own kernel parameters.
    """

    def __init__(
        self,
        request: PlanRequest,
        kernel_plan: KernelPlan,
        overrides: Mapping[int, Override],
        instance_of: RangePlan | None = None,
    ) -> None:
        self.instance_of = instance_of
        self.graph, self.layouts = request.graph, request.layouts
        self.device, self.target, self.options = request.device, request.target, request.options
        self.kernel_plan = kernel_plan
        self.overrides = overrides  # The request's, with the spill remedies and the winners of autotuning.
        self.updated = updated_positions(self.graph)
        self.kernels = kernels.load(kernel_plan.segments, self.device, self.target, self.options)
        self.launcher_for = compile_launcher(
            kernel_plan,
            self.layouts,
            self.updated,
            self.kernels,
            self.device,
            nvtx=records_nvtx(self.options),
            recorded=list(recorded_scalars(self.graph, self.layouts)),
        )

    def time_segments(self, args: Sequence[Any]) -> list[timing.SegmentTime]:
        """Times each segment by itself. No argument is changed."""
        bench = timing.Bench(self.kernel_plan, self.layouts, self.checked_arguments(args), self.updated, self.device)
        times = []
        for segment, launches in zip(self.kernel_plan.segments, self.kernels, strict=True):
            times.append(timing.SegmentTime(segment.scheduler, bench.time(segment, launches), segment.bytes_moved))
            bench.advance(segment, launches)
        return times

    def checked_arguments(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as plain tensors. It raises if they have other layouts than this plan was made for."""
        if self.device.type == "cuda":
            driver.start()
        plain = plain_arguments(args)
        found = argument_layouts(self.graph, plain, self.device)
        for position, (layout, planned) in enumerate(zip(found, self.layouts, strict=True)):
            if layout != planned:
                raise FusionError(f"argument {position} is laid out as {layout}, but this plan is for {planned}")
        return plain


class RangePlan:
    """A kernel plan for every call whose sizes and strides pass its guards.

    Its launcher is the fast way to run it. Whatever needs to know more of a call takes the plan `at` that call's sizes.
    """

    def __init__(
        self, request: PlanRequest, size_range: SizeRange, kernel_plan: KernelPlan, overrides: Mapping[int, Override]
    ) -> None:
        self.request, self.size_range, self.options = request, size_range, request.options
        self.kernel_plan, self.overrides = kernel_plan, overrides

    def at(self, values: Mapping[str, int]) -> Plan:
        """It has the same kernels, so it compiles nothing."""
        graph, layouts = self.size_range.graph_at(values), self.size_range.layouts_at(values)
        request = replace(self.request, graph=graph, layouts=layouts)
        return Plan(request, self.kernel_plan.at(values), self.overrides, self)

    @cached_property
    def launcher_for(self) -> Callable[..., Any]:
        request, layouts = self.request, self.size_range.layouts
        return compile_launcher(
            self.kernel_plan,
            layouts,
            updated_positions(request.graph),
            kernels.load(self.kernel_plan.segments, request.device, request.target, self.options),
            request.device,
            nvtx=records_nvtx(self.options),
            recorded=list(recorded_scalars(request.graph, layouts)),
            size_range=self.size_range,
        )


def records_nvtx(options: Options) -> bool:
    """A profiler attaches to NVTX through this variable. With none attached, ranges would only cost time."""
    is_profiled = bool(os.environ.get("NVTX_INJECTION64_PATH")) and torch.version.cuda is not None
    return is_profiled and "nvtx" not in options.disable
