"""The compiler from end to end: a graph and its arguments' layouts become a plan of kernels.

It drives `scheduling/`, which cuts the graph into segments and chooses a schedule for each, and then `codegen/`, which
lowers those to CUDA. It is a pure function, and needs no GPU.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .codegen import describe
from .codegen.builder import Kernel, KernelBuilder
from .codegen.kernel_ir.printer import cuda_source
from .codegen.kernel_ir.statements import Function
from .codegen.kernel_plan import AtenSegment, Buffer, CopyBack, KernelPlan, KernelSegment, LibraryCall, Segment, View
from .codegen.lower_columns import lower_columns
from .codegen.lower_map import lower_map
from .codegen.lower_map_table import lower_map_table
from .codegen.lower_resident_rows import lower_resident_rows
from .codegen.lower_rows import lower_rows
from .codegen.lower_tile import lower_tile
from .codegen.memory import Memory
from .indexing.sizes import known_equal
from .ir import Graph, Node
from .scheduling.analysis import Analysis, Refused, demand
from .scheduling.arguments import ArgumentLayout
from .scheduling.loops.problem import Alias, Problem, Variant, make_problem
from .scheduling.schedules import (
    ColumnSchedule,
    MapSchedule,
    ResidentRowSchedule,
    RowSchedule,
    Schedule,
    TileSchedule,
    overridden,
)
from .scheduling.segments.ordering import order
from .scheduling.segments.packing import needs_table
from .scheduling.segments.segmenter import Group, segment, total_cost
from .scheduling.settings import BLOCKS_PER_SM, Override, Overrides, Settings
from .scheduling.target import Target
from .scheduling.variants import better_orders

# The work of one launch. Only flat maps and rows share a launch, so every other kind of schedule has one part.
Parts = list[tuple[Analysis, Any]]
LOWERINGS: dict[type[Schedule], Callable[[Parts, KernelBuilder], list[Kernel]]] = {
    MapSchedule: lower_map,
    RowSchedule: lower_rows,
    ResidentRowSchedule: lambda parts, builder: lower_resident_rows(*parts[0], builder),
    ColumnSchedule: lambda parts, builder: lower_columns(*parts[0], builder),
    TileSchedule: lambda parts, builder: lower_tile(*parts[0], builder),
}
DEFAULTS = Settings()


class ScheduleError(ValueError):
    """A kernel's schedule is not valid, mostly because of an override."""

    def __init__(self, message: str, units: Sequence[Node] = ()) -> None:
        super().__init__(message)
        self.units = units  # The kernel's units, if cutting it between them could help.


def compile_graph(
    graph: Graph, layouts: Sequence[ArgumentLayout | None], target: Target, settings: Settings = DEFAULTS
) -> KernelPlan:
    if not settings.clusters:
        target = dataclasses.replace(target, cluster_limit=1)
    candidates, variants = [], [Variant()]
    for variant in variants:  # Planning one variant may show that another is worth trying, so the list grows.
        candidates.append(settled := _settled(make_problem(graph, layouts, settings, target, variant), target))
        if settled.problem.could_sum_in_chunks and not variant.sums_in_chunks:
            variants.append(dataclasses.replace(variant, sums_in_chunks=True))
        if not variant.transposed and (orders := better_orders(_analyses(settled.launches))):
            variants.append(dataclasses.replace(variant, transposed=orders))
    best = min(candidates, key=lambda each: total_cost(group for groups in each.launches for group in groups))
    # Overrides name segments by position, so they apply only once the segments are settled.
    return _plan(best.problem, best.launches, settings.overrides, target) if settings.overrides else best.plan


@dataclasses.dataclass(frozen=True)
class _Settled:
    """A problem with segments that all fit the card, and its plan without any override."""

    problem: Problem
    launches: list[list[Group]]
    plan: KernelPlan


def _settled(problem: Problem, target: Target) -> _Settled:
    """A scheduler only estimates what a kernel needs. If the lowering finds one too large, we segment again."""
    unfit: list[frozenset[Node]] = []
    while True:
        launches = order(problem, segment(problem, target, unfit), target)
        try:
            return _Settled(problem, launches, _plan(problem, launches, {}, target))
        except ScheduleError as error:
            if len(error.units) < 2:
                raise
            unfit.append(frozenset(error.units))


def _analyses(launches: list[list[Group]]) -> list[Analysis]:
    return [group.scheduled.analysis for groups in launches for group in groups if group.scheduled]


def _plan(problem: Problem, launches: list[list[Group]], overrides: Overrides, target: Target) -> KernelPlan:
    analyses = _analyses(launches)
    in_place = {update: argument for analysis in analyses for update, argument in analysis.in_place.items()}
    memory = Memory(_buffers(problem, analyses, in_place))
    buffers = memory.buffers
    memory.allocate(buffers[node] for node in problem.arguments)

    segments: list[Segment] = []
    if empty := tuple(buffers[node] for node in problem.stored if not node.numel):
        segments.append(AtenSegment((), empty, (), "empty results"))
    for groups in launches:
        if groups[0].scheduled is None:
            segments.append(_library_segment(problem, groups[0].units[0], memory))
        else:
            segments.append(_kernel_segment(groups, overrides.get(len(segments), {}), memory, target))
    kernels = [position for position, made in enumerate(segments) if isinstance(made, KernelSegment)]
    if unknown := [position for position in overrides if position not in kernels]:
        raise ScheduleError(f"there is an override for {unknown[0]!r}, but the segments with kernels are {kernels}")
    # An update that no kernel could make in place is completed by a copy.
    if late := {update: argument for update, argument in problem.updates.items() if update not in in_place}:
        copies = tuple(CopyBack(buffers[argument], buffers[update]) for update, argument in late.items())
        segments.append(
            AtenSegment(copies, (), [(node.nbytes, node.nbytes) for node in late] * 2, "updates that could race")
        )
    return KernelPlan(
        tuple(buffers[node] for node in problem.arguments),
        tuple(segments) or (AtenSegment((), (), (), "views"),),
        tuple(_tensor(alias, memory) for alias in problem.outputs),
    )


def _buffers(problem: Problem, analyses: list[Analysis], in_place: dict[Node, Node]) -> dict[Node, Buffer]:
    """A buffer for each value that lies in memory. An update in place shares that of its argument."""

    def named(stem: str, nodes: Sequence[Node]) -> dict[Node, Buffer]:
        fresh = [node for node in dict.fromkeys(nodes) if node not in buffers]
        return {n: Buffer(f"{stem}{at}", n.shape, problem.strides[n], n.dtype) for at, n in enumerate(fresh)}

    buffers: dict[Node, Buffer] = {}
    buffers |= named("in", list(problem.arguments))
    buffers |= {update: buffers[argument] for update, argument in in_place.items()}
    buffers |= named("out", [alias.base for alias in problem.outputs])
    others = [*problem.library, *problem.stored, *(unit for analysis in analyses for unit in analysis.stored)]
    buffers |= named("tmp", list(map(problem.owner, others)))
    return buffers | {node: buffers[problem.owner(node)] for node in others}


def _tensor(alias: Alias, memory: Memory) -> Buffer | View:
    base = memory.buffers[alias.base]
    is_whole = known_equal((alias.shape, alias.strides, alias.offset), (base.shape, base.strides, 0))
    return base if is_whole else View(base, alias.shape, alias.strides, alias.offset)


def _library_segment(problem: Problem, result: Node, memory: Memory) -> AtenSegment:
    call = problem.library[result]
    step = LibraryCall(call.op, tuple(_tensor(operand, memory) for operand in call.operands), memory.buffers[result])
    read = [(math.prod(o.shape) * o.base.dtype.itemsize, o.base.nbytes) for o in call.operands]
    return AtenSegment((step,), (), [*read, (result.nbytes, result.nbytes)], call.op)


def _kernel_segment(groups: list[Group], override: Override, memory: Memory, target: Target) -> KernelSegment:
    members = [group.scheduled for group in groups if group.scheduled]
    lead, analyses = members[0], [member.analysis for member in members]
    scheduler = "resize" if any(member.scheduler == "resize" for member in members) else lead.scheduler
    name, problem = describe.kernel_name(scheduler, analyses), lead.analysis.problem
    settings = problem.settings

    def lower(fields: Override, memory: Memory) -> tuple[Parts, list[Kernel]]:
        # The parts of one launch share its block size. All else in an override concerns only the first part.
        first = overridden(lead.choice.schedule, fields, lead.analysis, target)
        parts: Parts = [(lead.analysis, first), *((member.analysis, member.choice.schedule) for member in members[1:])]
        builder = KernelBuilder(name, memory, target, simplify=settings.expr_simplify, timed=settings.kernel_profile)
        return parts, (lower_map_table if needs_table(groups) else LOWERINGS[type(first)])(parts, builder)

    def is_valid(candidate: Schedule) -> bool:
        try:
            lower(dataclasses.asdict(candidate), Memory(memory.buffers))
        except Refused:
            return False
        return True

    def alternatives() -> list[Override]:
        others = [candidate for candidate in dict.fromkeys(lead.choice.alternatives) if candidate != schedule]
        return [dataclasses.asdict(candidate) for candidate in others if is_valid(candidate)]

    earlier_workspaces = len(memory.workspaces)
    fields = dict(override)
    launch_bound = {BLOCKS_PER_SM: fields.pop(BLOCKS_PER_SM)} if BLOCKS_PER_SM in fields else {}
    try:
        parts, kernels = lower(fields, memory)
        if launch_bound:
            kernels[0] = _with_launch_bound(kernels[0], launch_bound[BLOCKS_PER_SM], target)
    except Refused as refusal:
        message = f"the {scheduler} schedule with {dict(override)} is not valid: {refusal}"
        raise ScheduleError(message, groups[0].units if len(groups) == 1 else ()) from None
    if problem.decodes and settings.overlapping_launches and target.overlaps_launches and not needs_table(groups):
        kernels = [kernel.starting_early() for kernel in kernels]
    _, schedule = parts[0]
    results = memory.allocate(memory.buffers[unit] for analysis in analyses for unit in analysis.stored)
    reasons = lead.choice.reasons
    if override:
        reasons += (f"an override then set {', '.join(override)}",)
    functions: dict[str, Function] = {}
    for kernel in kernels:  # Several launches may be of one kernel.
        functions.setdefault(kernel.function.name, kernel.function)
    return KernelSegment(
        scheduler=scheduler,
        cuda_source=cuda_source(list(functions.values())),
        launches=tuple(kernel.launch for kernel in kernels),
        allocations=(*results, *memory.workspaces[earlier_workspaces:]),
        traffic=[pair for a in analyses for accesses in (a.loads, a.stores) for pair in a.traffic_of(accesses)],
        schedule=dataclasses.asdict(schedule) | launch_bound,
        alternatives=alternatives,
        refusals=(*lead.refusals, *(refusal for group in groups for refusal in group.refusals)),
        fusion_ir=partial(describe.fusion_ir, parts, memory),
        kernel_ir=partial(describe.kernel_ir, kernels),
        reasons=reasons,
        computes=frozenset(at for a in analyses for node in a.nodes for at in problem.given.get(node, ())),
    )


def _with_launch_bound(kernel: Kernel, blocks: Any, target: Target) -> Kernel:
    most = target.threads_per_sm // kernel.launch.block
    demand(type(blocks) is int and 1 <= blocks <= most, f"{BLOCKS_PER_SM} takes an int from 1 to {most}")
    return dataclasses.replace(kernel, function=dataclasses.replace(kernel.function, blocks_per_sm=blocks))
