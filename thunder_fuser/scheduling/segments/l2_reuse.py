"""Lets a kernel start at the end of a large tensor where the previous kernel stopped, since that part is still in L2.

before:  kernel 0 reads x from the first row to the last
         kernel 1 reads x from the first row to the last, and misses L2 throughout
after:   kernel 1 reads x from the last row to the first
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import Node
from ..schedules import TileSchedule
from ..target import Target
from .segmenter import Group


def alternate_directions(launches: list[list[Group]], target: Target) -> None:
    """Sets `backwards` in the schedule of each launch that shares a large tensor with the last one that had any."""
    large_bytes = target.l2_bytes // target.tuning.cost.large_tensors_per_l2
    previous_tensors: set[Node] = set()
    previous_ran_backwards = False
    for group, *_ in launches:
        large_tensors = {node for node in (*group.reads, *group.units) if node.typical_bytes > large_bytes}
        if not large_tensors or group.scheduled is None:
            continue
        choice = group.scheduled.choice
        schedule = choice.schedule
        if isinstance(schedule, TileSchedule):  # It reads and writes in different orders, so it has no direction.
            continue
        if large_tensors & previous_tensors:
            schedule = replace(schedule, backwards=not previous_ran_backwards)
            reason = "it starts where the previous kernel stopped in a large tensor, which is still in L2"
            choice = replace(choice, schedule=schedule, reasons=(*choice.reasons, reason))
            group.scheduled = replace(group.scheduled, choice=choice)
        previous_tensors, previous_ran_backwards = large_tensors, schedule.backwards
