"""Turns the segmenter's groups into a sequence of launches.

    before:  group A: state = state * 0.5, an update of the argument
             group B: y = x * broadcast(state)
    after:   launch 0: B
             launch 1: A, which writes in place, since nothing needs the old state any more

The order is topological. The steps that depend on it follow: `in_place.py`, `packing.py` and `l2_reuse.py`.
"""

from __future__ import annotations

import heapq
from collections import defaultdict

from ..loops.problem import Problem
from ..target import Target
from .in_place import write_updates_in_place
from .l2_reuse import alternate_directions
from .packing import pack_launches
from .segmenter import Group, Predecessors


def order(problem: Problem, groups: list[Group], target: Target) -> list[list[Group]]:
    """The groups of each launch, in the order of execution. This also completes each group's `scheduled`."""
    group_of = {unit: group for group in groups for unit in group.units}
    predecessors = {group: {group_of[node] for node in group.reads if node in group_of} for group in groups}
    ordered = _topological_order(problem, predecessors)
    write_updates_in_place(problem, ordered, predecessors)
    launches = pack_launches(ordered, predecessors, target)
    alternate_directions(launches, target)
    return launches


def _topological_order(problem: Problem, predecessors: Predecessors) -> list[Group]:
    """Groups that update an argument go as late as they can, so that its other readers come first."""
    successors = defaultdict(list)
    for group, earlier in predecessors.items():
        for other in earlier:
            successors[other].append(group)
    waiting_for = {group: len(earlier) for group, earlier in predecessors.items()}

    def heap_entry(group: Group) -> tuple[bool, int, int, Group]:
        updates_an_argument = any(unit in problem.updates for unit in group.units)
        return updates_an_argument, group.units[0].id, group.members, group

    ready = sorted(heap_entry(group) for group in predecessors if not waiting_for[group])
    ordered: list[Group] = []
    while ready:
        *_, group = heapq.heappop(ready)
        ordered.append(group)
        for successor in successors[group]:
            waiting_for[successor] -= 1
            if not waiting_for[successor]:
                heapq.heappush(ready, heap_entry(successor))
    assert len(ordered) == len(predecessors), "the segments form a cycle"
    return ordered
