"""Makes a plan: compiles the graph, reschedules kernels that spill, autotunes if asked to, and loads the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..codegen.kernel_plan import KernelPlan
from ..compiler import compile_graph
from ..debug_options import Options
from ..scheduling.settings import Overrides, Settings
from ..scheduling.size_ranges import SizeRange
from . import autotune, dumps, plan_store, spills
from .errors import FusionError
from .layouts import updated_positions
from .plan import Draft, Plan, PlanRequest, RangePlan


def stored_draft(request: PlanRequest, name: str) -> Draft | None:
    return plan_store.load(request, partial(_compile, request, name))


def new_draft(request: PlanRequest, name: str) -> Draft:
    """It needs neither the arguments nor NVRTC. Only errors state `name`."""
    return Draft(_compile(request, name, request.size_range, request.overrides), request.size_range)


def make_plan(request: PlanRequest, draft: Draft, args: Sequence[Any], name: str) -> Plan | RangePlan:
    """Only autotuning reads `args`, and only errors and dumps state `name`. The plan keeps neither."""
    kernel_plan, overrides = draft.kernel_plan, draft.overrides
    if overrides is None:
        overrides = _best_overrides(request, draft, args, name)
        if overrides != request.overrides:
            kernel_plan = _compile(request, name, draft.size_range, overrides)
    if request.options.dump:
        dumps.before_compiling(name, _for_this_call(request, kernel_plan), request.options)
    size_range = draft.size_range
    plan = (
        RangePlan(request, size_range, kernel_plan, overrides) if size_range else Plan(request, kernel_plan, overrides)
    )
    if draft.overrides is None:  # Only now, since spills go unseen while NVRTC fails.
        plan_store.save(request, Draft(kernel_plan, size_range, overrides))
    return plan


def _best_overrides(request: PlanRequest, draft: Draft, args: Sequence[Any], name: str) -> Overrides:
    device, target, options, fixed = request.device, request.target, request.options, request.overrides
    compile_with = partial(_compile, request, name, draft.size_range)
    remedies = spills.remedies(draft.kernel_plan, compile_with, fixed, device, target, options)
    overrides = {**remedies, **fixed}
    if request.autotunes:

        def with_remedies(tried: Overrides) -> KernelPlan:
            return _for_this_call(request, compile_with({**remedies, **tried}))

        updated = updated_positions(request.graph)
        overrides |= autotune.tune(with_remedies, fixed, request.layouts, args, updated, device, target, options)
    return overrides


def _compile(request: PlanRequest, name: str, size_range: SizeRange | None, overrides: Overrides) -> KernelPlan:
    graph, layouts = (
        (size_range.symbolic_graph(), size_range.layouts) if size_range else (request.graph, request.layouts)
    )
    try:
        return compile_graph(graph, layouts, request.target, settings_of(request.options, overrides))
    except (FusionError, MemoryError):
        raise
    except Exception as error:
        raise FusionError(f"{name} could not be compiled: {type(error).__name__}: {error}") from error


def _for_this_call(request: PlanRequest, kernel_plan: KernelPlan) -> KernelPlan:
    return kernel_plan.at(request.values) if request.size_range else kernel_plan


def settings_of(options: Options, overrides: Overrides) -> Settings:
    """The part of the options that the compiler sees."""
    disabled = options.disable
    return Settings(
        vectorize="vectorize" not in disabled,
        expr_simplify="expr_simplify" not in disabled,
        approx_math="approx_math" not in disabled,
        resize_scheduler="resize_scheduler" not in disabled,
        clusters="clusters" not in disabled,
        atomics="atomics" not in disabled,
        overlapping_launches="overlapping_launches" not in disabled,
        kernel_profile="kernel_profile" in options.enable,
        overrides=overrides,
    )
