"""A graph compiled and loaded for one set of argument layouts or a range of sizes. Equal graphs share a plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..codegen.kernel_plan import AtenSegment, KernelPlan
from ..debug_options import Options
from ..ir.graph import Graph, Node
from ..ir.printer import format_graph
from ..scheduling.settings import Overrides
from ..scheduling.size_ranges import SizeRange
from ..scheduling.target import Target
from . import kernels, timing, torch_calls
from .cuda import driver
from .errors import FusionError
from .flight.sites import recorded_scalars
from .launcher import compile_launcher
from .layouts import Layouts, argument_layouts, updated_positions
from .unwrapping import plain_arguments


@dataclass(frozen=True)
class PlanRequest:
    """What a plan is made from. A new field belongs in the keys of `plan_cache` and `plan_store` too."""

    graph: Graph
    layouts: Layouts
    device: torch.device
    target: Target
    options: Options
    overrides: Overrides  # The caller's. Spill remedies and autotuning leave these segments alone.

    @property
    def autotunes(self) -> bool:
        return "autotune" in self.options.enable

    @property
    def cannot_tune(self) -> bool:
        """Nothing can be timed during graph capture, and a plan that was not tuned must not pass for one that was."""
        return self.autotunes and torch_calls.is_capturing(self.device)

    @cached_property
    def size_range(self) -> SizeRange | None:
        return SizeRange(self.graph, self.layouts) if self.graph.template else None

    @cached_property
    def structure(self) -> Hashable:
        """Equal for calls that may share a plan, as far as their graphs and layouts go."""
        graph = self.graph
        call = (len(graph.sizes), self.size_range.key) if self.size_range else self.layouts
        return format_graph(graph.template or graph), _shared_constants(graph), call

    def fits(self, made: Plan | RangePlan | Draft) -> bool:
        """Whether `made`, which is for the same structure, serves this call. Its guards may divide a range."""
        return made.size_range is None or made.size_range.guards.hold(self.values)

    @property
    def values(self) -> Mapping[str, int]:
        """This call's value of each symbol of its range."""
        return self.size_range.values if self.size_range else {}


def _shared_constants(graph: Graph) -> tuple[int, ...]:
    """Numbers each use of a constant by its node, which the printed graph does not show.

    `build(c, c)` returns one tensor twice, while `build(c, d)` returns two, even if `c` and `d` print the same.
    """
    numbers: dict[Node, int] = {}
    uses = [*(arg for node in graph.nodes for arg in node.args), *graph.outputs]
    return tuple(numbers.setdefault(node, len(numbers)) for node in uses if node.op == "constant")


@dataclass(frozen=True)
class Draft:
    """What the compiler made of a request, before any kernel is loaded."""

    kernel_plan: KernelPlan
    size_range: SizeRange | None  # That of the call which it was made for, with the guards that the compiler added.
    overrides: Overrides | None = None  # None until spills have been remedied and any autotuning is done.


class Plan:
    """A kernel plan with its kernels loaded and its launcher generated.

    It has no name, holds no tensor and never changes, so any fusion, thread or stream may use it at any time.
    Each call allocates its own outputs and workspaces, and each thread has its own kernel parameters.
    """

    size_range = None  # `PlanRequest.fits` asks a plan of either kind for this.

    def __init__(
        self,
        request: PlanRequest,
        kernel_plan: KernelPlan,
        overrides: Overrides,
        instance_of: RangePlan | None = None,
    ) -> None:
        self.instance_of = instance_of  # The plan for a range, if this is that plan at one call's sizes.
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

    @property
    def only_launches(self) -> bool:
        """Whether it calls no library, and makes no tensor of a scalar."""
        plan = self.kernel_plan
        scalars = {buffer for buffer, layout in zip(plan.arguments, self.layouts, strict=True) if layout is None}
        calls_library = any(isinstance(segment, AtenSegment) and segment.steps for segment in plan.segments)
        return not calls_library and scalars.isdisjoint(plan.needed_as_tensors())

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
        self, request: PlanRequest, size_range: SizeRange, kernel_plan: KernelPlan, overrides: Overrides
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
