"""Packs independent flat pointwise kernels into one launch, where each gets its own range of blocks.

before:  launch 0: rope(q), 4096 blocks
         launch 1: rope(k), 1024 blocks
after:   launch 0: blocks 0 to 4095 compute rope(q), and blocks 4096 to 5119 compute rope(k)
"""

from __future__ import annotations

from ..schedules import MapSchedule
from .segmenter import Group, Predecessors
from .units import MAX_TERMS

# CUDA allows a launch 4 KB of parameters.
MAX_PACKED_PARAMETERS = 256
# Beside its tensors, each part is assumed to need this many parameters for its sizes.
SIZE_PARAMETERS = 4
# This bounds the time that NVRTC takes for one kernel.
MAX_PACKED_TERMS = 2 * MAX_TERMS
# A group looks this far ahead for others to share its launch, which keeps planning linear.
LOOKAHEAD = 128


def pack_launches(ordered: list[Group], predecessors: Predecessors) -> list[list[Group]]:
    """The groups of each launch. A group joins an earlier launch only if its predecessors all ran before that one."""
    launches: list[list[Group]] = []
    launched: set[Group] = set()
    for at, first in enumerate(ordered):
        if first in launched:
            continue
        launch = [first]
        candidates = ordered[at + 1 : at + LOOKAHEAD] if _is_flat_map(first) else []
        for group in candidates:
            if group not in launched and _is_flat_map(group) and predecessors[group] <= launched:
                if not _fit_in_one_launch([*launch, group]):
                    break
                launch.append(group)
        launches.append(launch)
        launched.update(launch)
    return launches


def _is_flat_map(group: Group) -> bool:
    return group.scheduled is not None and isinstance(group.scheduled.choice.schedule, MapSchedule)


def _fit_in_one_launch(groups: list[Group]) -> bool:
    parameters = sum(len(group.reads) + len(group.units) + SIZE_PARAMETERS for group in groups)
    return parameters <= MAX_PACKED_PARAMETERS and sum(group.terms for group in groups) <= MAX_PACKED_TERMS
