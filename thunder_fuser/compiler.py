"""The compiler from end to end: a graph and its arguments' layouts become a plan of kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from .codegen import describe
from .codegen.cuda_printer import cuda_source
from .codegen.kernel_ir import Kernel, outline
from .codegen.kernel_plan import AtenSegment, Buffer, CopyBack, KernelPlan, KernelSegment, LibraryCall, Segment, View
from .codegen.lower_columns import lower_columns
from .codegen.lower_map import lower_map
from .codegen.lower_rows import lower_rows
from .codegen.lower_tile import lower_tile
from .codegen.resources import Memory, Resources
from .ir import Graph, Node
from .scheduling.analysis import Analysis, Refused, demand
from .scheduling.arguments import ArgumentLayout
from .scheduling.loops.problem import Alias, Problem, make_problem
from .scheduling.schedules import ColumnSchedule, MapSchedule, RowSchedule, Schedule, TileSchedule, overridden
from .scheduling.segments.ordering import order
from .scheduling.segments.segmenter import Group, segment
from .scheduling.settings import BLOCKS_PER_SM, Override, Settings
from .scheduling.target import Target

Parts = list[tuple[Analysis, Any]]
LOWERINGS: dict[type[Schedule], Callable[[Parts, Resources], list[Kernel]]] = {
    MapSchedule: lower_map,
    RowSchedule: lambda parts, resources: lower_rows(*parts[0], resources),
    ColumnSchedule: lambda parts, resources: lower_columns(*parts[0], resources),
    TileSchedule: lambda parts, resources: lower_tile(*parts[0], resources),
}
DEFAULTS = Settings()


class ScheduleError(ValueError):
    """An override does not give a valid schedule."""

    def __init__(self, message: str, units: Sequence[Node] = ()) -> None:
        super().__init__(message)
        self.units = units  # Of the kernel.


def compile_graph(
    graph: Graph, layouts: Sequence[ArgumentLayout | None], target: Target, settings: Settings = DEFAULTS
) -> KernelPlan:
    if not settings.clusters:
        target = dataclasses.replace(target, cluster_limit=1)
    problem = make_problem(graph, layouts, settings)
    # A scheduler only estimates what a kernel needs. Where the lowering finds that it does not fit, it is cut.
    unfit: list[frozenset[Node]] = []
    while True:
        launches = order(problem, segment(problem, target, unfit), target)
        try:
            plan = _plan(problem, launches, {}, target)
        except ScheduleError as error:
            if len(error.units) < 2:
                raise
            unfit.append(frozenset(error.units))
        else:
            return _plan(problem, launches, settings.overrides, target) if settings.overrides else plan


def _plan(
    problem: Problem, launches: list[list[Group]], overrides: Mapping[int, Override], target: Target
) -> KernelPlan:
    analyses = [group.scheduled.analysis for groups in launches for group in groups if group.scheduled]
    in_place = {update: argument for analysis in analyses for update, argument in analysis.in_place.items()}
    memory = Memory(_buffers(problem, analyses, in_place))
    buffers = memory.buffers

    segments: list[Segment] = []
    if empty := tuple(buffers[node] for node in problem.stored if not node.numel):
        segments.append(AtenSegment((), empty, 0, "empty results"))
    for groups in launches:
        if groups[0].scheduled is None:
            segments.append(_library_segment(problem, groups[0].units[0], memory))
        else:
            segments.append(_kernel_segment(groups, overrides.get(len(segments), {}), memory, target))
    kernels = [position for position, made in enumerate(segments) if isinstance(made, KernelSegment)]
    if unknown := [position for position in overrides if position not in kernels]:
        raise ScheduleError(f"there is an override for {unknown[0]!r}, but the segments with kernels are {kernels}")
    if late := {update: argument for update, argument in problem.updates.items() if update not in in_place}:
        copies = tuple(CopyBack(buffers[argument], buffers[update]) for update, argument in late.items())
        segments.append(AtenSegment(copies, (), 2 * sum(node.nbytes for node in late), "updates that could race"))
    return KernelPlan(
        tuple(buffers[node] for node in problem.arguments),
        tuple(segments) or (AtenSegment((), (), 0, "views"),),
        tuple(_tensor(alias, memory) for alias in problem.outputs),
    )


def _buffers(problem: Problem, analyses: list[Analysis], in_place: dict[Node, Node]) -> dict[Node, Buffer]:
    def named(stem: str, nodes: Sequence[Node]) -> dict[Node, Buffer]:
        fresh = [node for node in dict.fromkeys(nodes) if node not in buffers]
        return {n: Buffer(f"{stem}{at}", n.shape, problem.strides[n], n.dtype) for at, n in enumerate(fresh)}

    buffers: dict[Node, Buffer] = {}
    buffers |= named("in", list(problem.arguments))
    buffers |= {update: buffers[argument] for update, argument in in_place.items()}
    buffers |= named("out", [alias.base for alias in problem.outputs])
    buffers |= named("tmp", [*problem.library, *problem.stored, *(unit for a in analyses for unit in a.stored)])
    return buffers


def _tensor(alias: Alias, memory: Memory) -> Buffer | View:
    base = memory.buffers[alias.base]
    is_whole = (alias.shape, alias.strides, alias.offset) == (base.shape, base.strides, 0)
    return base if is_whole else View(base, alias.shape, alias.strides, alias.offset)


def _library_segment(problem: Problem, result: Node, memory: Memory) -> AtenSegment:
    call = problem.library[result]
    step = LibraryCall(call.op, tuple(_tensor(operand, memory) for operand in call.operands), memory.buffers[result])
    read = sum(min(math.prod(o.shape), o.base.numel) * o.base.dtype.itemsize for o in call.operands)
    return AtenSegment((step,), (), read + result.nbytes, call.op)


def _kernel_segment(groups: list[Group], override: Override, memory: Memory, target: Target) -> KernelSegment:
    members = [group.scheduled for group in groups if group.scheduled]
    lead, analyses = members[0], [member.analysis for member in members]
    scheduler = "resize" if any(member.scheduler == "resize" for member in members) else lead.scheduler

    def scheduled(override: Override) -> Parts:
        # The parts of one launch share its block size; all else in an override concerns the first part.
        first = overridden(lead.choice.schedule, override, lead.analysis, target)
        return [(lead.analysis, first), *((member.analysis, member.choice.schedule) for member in members[1:])]

    def lower(parts: Parts, memory: Memory) -> list[Kernel]:
        return LOWERINGS[type(parts[0][1])](parts, Resources(describe.kernel_name(scheduler, analyses), memory, target))

    def alternatives() -> list[Override]:
        valid: list[Override] = []
        for candidate in dict.fromkeys(lead.choice.alternatives):
            with contextlib.suppress(Refused):
                lower(scheduled(dataclasses.asdict(candidate)), Memory(memory.buffers))
                valid += [dataclasses.asdict(candidate)] * (candidate != parts[0][1])
        return valid

    workspaces = len(memory.workspaces)
    fields = dict(override)
    launch_bound = {BLOCKS_PER_SM: fields.pop(BLOCKS_PER_SM)} if BLOCKS_PER_SM in fields else {}
    try:
        kernels = lower(parts := scheduled(fields), memory)
        if launch_bound:
            kernels[0] = _with_launch_bound(kernels[0], launch_bound[BLOCKS_PER_SM], target)
    except Refused as refusal:
        message = f"the {scheduler} schedule with {dict(override)} is not valid: {refusal}"
        raise ScheduleError(message, groups[0].units if len(groups) == 1 else ()) from None
    results = [memory.buffers[unit] for a in analyses for unit in a.stored if unit not in a.in_place]
    return KernelSegment(
        scheduler=scheduler,
        cuda_source=cuda_source(kernels),
        launches=tuple(kernel.launch for kernel in kernels),
        allocations=(*results, *memory.workspaces[workspaces:]),
        bytes_moved=sum(analysis.bytes_moved for analysis in analyses),
        schedule=dataclasses.asdict(parts[0][1]) | launch_bound,
        alternatives=alternatives,
        refusals=(*lead.refusals, *(refusal for group in groups for refusal in group.refusals)),
        fusion_ir=partial(describe.fusion_ir, parts, memory),
        kernel_ir=lambda: "\n\n".join(map(outline, kernels)),
        reasons=(*lead.choice.reasons, f"an override then set {', '.join(override)}")
        if override
        else lead.choice.reasons,
    )


def _with_launch_bound(kernel: Kernel, blocks: Any, target: Target) -> Kernel:
    most = target.threads_per_sm // kernel.launch.block
    demand(type(blocks) is int and 1 <= blocks <= most, f"{BLOCKS_PER_SM} takes an int from 1 to {most}")
    return dataclasses.replace(kernel, blocks_per_sm=blocks)
