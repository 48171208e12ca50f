"""Packs independent kernels into one launch, where each gets its own range of blocks.

before:  launch 0: rope(q), 4096 blocks
         launch 1: rope(k), 1024 blocks
after:   launch 0: blocks 0 to 4095 compute rope(q), and blocks 4096 to 5119 compute rope(k)

Any flat maps can do that, and so can short kernels by rows of equal length, such as the layers for q, k and v.
Where there are too many maps, as in an optimizer's step, equal ones share their code and a table of arguments.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from ...indexing import extent_of
from ..schedules import MapSchedule, RowSchedule
from ..target import Target
from .segmenter import Group, Predecessors
from .units import MAX_TERMS

# A launch without a table has at most this many parameters, which keeps it within the 4 KB that every driver takes.
MAX_PACKED_PARAMETERS = 256
# Beside its tensors, each part is assumed to need this many parameters for its sizes.
SIZE_PARAMETERS = 4
# This bounds the time that NVRTC takes for one kernel.
MAX_PACKED_TERMS = 2 * MAX_TERMS
# A group looks this far ahead for others to share its launch, which keeps planning linear.
LOOKAHEAD = 128
# It looks this far once it has found more than one launch takes.
MAX_TABLE_PARTS = 4096


def pack_launches(ordered: list[Group], predecessors: Predecessors, target: Target) -> list[list[Group]]:
    """The groups of each launch. A group joins an earlier launch only if its predecessors all ran before that one."""
    launches: list[list[Group]] = []
    launched: set[Group] = set()

    forms = {group: _form(group, target) for group in ordered}

    def ready(groups: list[Group], form: Hashable) -> Iterator[Group]:
        return (g for g in groups if form and forms[g] == form and g not in launched and predecessors[g] <= launched)

    for at, first in enumerate(ordered):
        if first in launched:
            continue
        launch, form = [first], forms[first]
        for group in ready(ordered[at + 1 : at + LOOKAHEAD], form):
            if not _fit_in_one_launch([*launch, group]):
                table = _of_few_kinds(first, ready(ordered[at + 1 : at + MAX_TABLE_PARTS], form))
                launch = table if form is MapSchedule and len(table) > len(launch) else launch
                break
            launch.append(group)
        launches.append(launch if form in (None, MapSchedule) else sorted(launch, key=_share_of_a_thread))
        launched.update(launch)
    return launches


def needs_table(launch: list[Group]) -> bool:
    return len(launch) > 1 and not _fit_in_one_launch(launch)


def _of_few_kinds(first: Group, others: Iterable[Group]) -> list[Group]:
    """As many groups as one kernel has room for, when those of one kind share their code."""
    table, kinds, terms = [first], {_kind(first)}, first.terms
    for group in others:
        if (kind := _kind(group)) not in kinds and terms + group.terms <= MAX_PACKED_TERMS:
            kinds.add(kind)
            terms += group.terms
        if kind in kinds:
            table.append(group)
    return table


def _kind(group: Group) -> Hashable:
    """An estimate of what decides its source. The size of a tensor that is read whole, or is a scalar, does not."""
    assert group.scheduled is not None
    nodes, whole = group.scheduled.analysis.nodes, {1, group.units[0].numel}
    ops = tuple((node.op, node.dtype, None if node.numel in whole else node.shape) for node in nodes)
    return ops, group.scheduled.choice.schedule


def _form(group: Group, target: Target) -> Hashable:
    """Equal for the groups that can share a launch, and None for one that needs its own."""
    if group.scheduled is None:
        return None
    analysis, schedule = group.scheduled.analysis, group.scheduled.choice.schedule
    if isinstance(schedule, MapSchedule):
        return MapSchedule
    if not isinstance(schedule, RowSchedule) or schedule.blocks > 1 or schedule.hold == "shared":
        return None
    # The launch has the registers of its largest part, which only a short kernel can afford.
    if not analysis.reductions() or analysis.bytes_moved > target.tuning.cost.short_kernel_bytes_per_sm * target.sms:
        return None
    return str(extent_of(analysis.reduction_axes)), schedule.vector, schedule.peel, schedule.hold


def _share_of_a_thread(group: Group) -> tuple[int, int]:
    """All take the schedule of the first. With the most threads on a row, that leaves none short of registers."""
    schedule = group.scheduled and group.scheduled.choice.schedule
    assert isinstance(schedule, RowSchedule)
    return -schedule.row_threads, schedule.unroll


def _fit_in_one_launch(groups: list[Group]) -> bool:
    parameters = sum(len(group.reads) + len(group.units) + SIZE_PARAMETERS for group in groups)
    return parameters <= MAX_PACKED_PARAMETERS and sum(group.terms for group in groups) <= MAX_PACKED_TERMS
