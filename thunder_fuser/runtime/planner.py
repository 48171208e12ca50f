"""Makes a plan: compiles the graph, reschedules kernels that spill, autotunes if asked to, and loads the kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..codegen.kernel_plan import KernelPlan
from ..compiler import compile_graph
from ..debug_options import Options
from ..scheduling.settings import Override, Settings
from ..scheduling.size_ranges import SizeRange
from . import autotune, dumps, spills
from .errors import FusionError
from .layouts import updated_positions
from .plan import Plan, PlanRequest, RangePlan


def make_plan(request: PlanRequest, args: Sequence[Any], name: str) -> Plan:
    """Only autotuning reads `args`, and only errors and dumps state `name`. The plan keeps neither."""
    return Plan(request, *_compile(request, args, name, None))


def make_range_plan(request: PlanRequest, size_range: SizeRange, args: Sequence[Any], name: str) -> RangePlan:
    """The request is that of any call in the range. Autotuning times the kernels on that call."""
    return RangePlan(request, size_range, *_compile(request, args, name, size_range))


def _compile(
    request: PlanRequest, args: Sequence[Any], name: str, size_range: SizeRange | None
) -> tuple[KernelPlan, Mapping[int, Override]]:
    graph, layouts = (
        (size_range.symbolic_graph(), size_range.layouts) if size_range else (request.graph, request.layouts)
    )
    device, target, options, fixed = request.device, request.target, request.options, request.overrides

    def for_this_call(kernel_plan: KernelPlan) -> KernelPlan:
        return kernel_plan.at(size_range.values) if size_range else kernel_plan

    def compile_with(overrides: Mapping[int, Override]) -> KernelPlan:
        try:
            return compile_graph(graph, layouts, target, settings_of(options, overrides))
        except (FusionError, MemoryError):
            raise
        except Exception as error:
            raise FusionError(f"{name} could not be compiled: {type(error).__name__}: {error}") from error

    kernel_plan = compile_with(fixed)
    remedies = spills.remedies(kernel_plan, compile_with, fixed, device, target, options)
    overrides = {**remedies, **fixed}
    if request.autotunes:

        def with_remedies(tried: Mapping[int, Override]) -> KernelPlan:
            return for_this_call(compile_with({**remedies, **tried}))

        updated = updated_positions(graph)
        overrides |= autotune.tune(with_remedies, fixed, request.layouts, args, updated, device, target, options)
    if overrides != fixed:
        kernel_plan = compile_with(overrides)
    dumps.before_compiling(name, for_this_call(kernel_plan), options)
    return kernel_plan, overrides


def settings_of(options: Options, overrides: Mapping[int, Override]) -> Settings:
    """The part of the options that the compiler sees."""
    disabled = options.disable
    return Settings(
        vectorize="vectorize" not in disabled,
        expr_simplify="expr_simplify" not in disabled,
        approx_math="approx_math" not in disabled,
        resize_scheduler="resize_scheduler" not in disabled,
        clusters="clusters" not in disabled,
        atomics="atomics" not in disabled,
        kernel_profile="kernel_profile" in options.enable,
        overrides=overrides,
    )
