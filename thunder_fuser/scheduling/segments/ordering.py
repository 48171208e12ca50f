"""Orders the groups, decides which updates may be written in place, and packs independent maps into one launch."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace

from ...indexing.strides import same_layout
from ...ir import Node
from ..analysis import Analysis, Level
from ..loops.problem import Problem
from ..schedules import MapSchedule, TileSchedule
from ..target import Target
from .segmenter import Group
from .units import MAX_TERMS

# A launch takes 4 KB of parameters, and its compile time grows with its parts.
MAX_PACKED_PARAMETERS = 256
MAX_PACKED_TERMS = 2 * MAX_TERMS
PACKING_LOOKAHEAD = 128


def order(problem: Problem, groups: list[Group], target: Target) -> list[list[Group]]:
    """The groups of each launch, in the order of execution."""
    group_of = {unit: group for group in groups for unit in group.units}
    after = {group: {group_of[node] for node in group.reads if node in group_of} for group in groups}
    ordered = _topological(problem, after)
    position = {group: at for at, group in enumerate(ordered)}
    readers = defaultdict(list)
    for group in ordered:
        for node in group.reads:
            readers[node].append(group)
    for update, argument in problem.updates.items():
        group = group_of[update]
        assert group.scheduled
        analysis = group.scheduled.analysis
        if all(position[g] <= position[group] for g in readers[argument]) and _is_race_free(analysis, update, argument):
            in_place = {**analysis.in_place, update: argument}
            group.scheduled = replace(group.scheduled, analysis=replace(analysis, in_place=in_place))
            after[group] |= set(readers[argument]) - {group}
    launches = _packed(ordered, after)
    _alternate_directions(launches, target)
    return launches


def _topological(problem: Problem, after: dict[Group, set[Group]]) -> list[Group]:
    """Groups that update an argument go as late as they can, so that its other readers come first."""
    followers = defaultdict(list)
    for group, earlier in after.items():
        for other in earlier:
            followers[other].append(group)
    waiting = {group: len(earlier) for group, earlier in after.items()}

    def entry(group: Group) -> tuple[bool, int, Group]:
        return any(unit in problem.updates for unit in group.units), group.units[0].id, group

    ready, ordered = sorted(entry(group) for group in after if not waiting[group]), []
    while ready:
        ordered.append(heapq.heappop(ready)[-1])
        for group in followers[ordered[-1]]:
            waiting[group] -= 1
            if not waiting[group]:
                heapq.heappush(ready, entry(group))
    assert len(ordered) == len(after), "the segments form a cycle"
    return ordered


def _is_race_free(analysis: Analysis, update: Node, argument: Node) -> bool:
    """Whether each element of `argument` is used only by the thread that then overwrites it."""
    problem, units = analysis.problem, analysis.domain.units
    layout = problem.arguments[argument]
    if layout is None or layout.aliased or not same_layout(update.shape, layout.strides, problem.stored[update]):
        return False
    level = analysis.levels[update]
    read_in_kernel = {read.node for placement in units.values() for read in placement.reads}
    for unit, placement in units.items():
        for read in placement.reads:
            # A spare thread repeats the last row. It may see new values, which must not become addresses.
            if not read.offset.variables <= {*analysis.domain.axes} and analysis.reductions():
                return False
            if read.node is not argument:
                continue
            if read.offset != units[update].write.offset:
                return False
            is_last_use = analysis.levels[unit] is level and unit not in read_in_kernel
            if level is not Level.FULL and not (is_last_use and unit not in analysis.reductions()):
                return False
    return True


def _packed(ordered: list[Group], after: dict[Group, set[Group]]) -> list[list[Group]]:
    launches: list[list[Group]] = []
    done: set[Group] = set()
    for at, first in enumerate(ordered):
        if first in done:
            continue
        pack = [first]
        for group in ordered[at + 1 : at + PACKING_LOOKAHEAD] if _is_map(first) else ():
            if group not in done and _is_map(group) and after[group] <= done:
                parameters = sum(len(g.reads) + len(g.units) + 4 for g in (*pack, group))
                if parameters > MAX_PACKED_PARAMETERS or sum(g.terms for g in (*pack, group)) > MAX_PACKED_TERMS:
                    break
                pack.append(group)
        launches.append(pack)
        done.update(pack)
    return launches


def _alternate_directions(launches: list[list[Group]], target: Target) -> None:
    """A kernel that shares a large tensor with the last large one starts where that ended, which is still in L2."""
    touched: set[Node] = set()
    backwards = False
    for group, *_ in launches:
        large = {node for node in (*group.reads, *group.units) if node.nbytes > target.l2_bytes // 4}
        if (
            not large
            or group.scheduled is None
            or isinstance(schedule := group.scheduled.choice.schedule, TileSchedule)
        ):
            continue
        if large & touched:
            schedule = replace(schedule, backwards=not backwards)
            group.scheduled = replace(group.scheduled, choice=replace(group.scheduled.choice, schedule=schedule))
        touched, backwards = large, schedule.backwards


def _is_map(group: Group) -> bool:
    return group.scheduled is not None and isinstance(group.scheduled.choice.schedule, MapSchedule)
