"""Proves which updates a kernel may write straight into their argument.

    update(x, x * 2)     each thread reads x[i] and writes x[i]      ->  written in place
    update(x, flip(x))   a thread reads what another one overwrites  ->  written to a temporary, then copied back

Every node of a graph reads an argument as it was before the call. So a write in place must come after every read of
that element, in this kernel and in all others. Where that is not proven, the copy is always correct.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...indexing.strides import same_layout
from ...ir import Node
from ..analysis import Analysis, Level, is_reduction
from ..loops.problem import Problem
from .segmenter import Group, Predecessors


def write_updates_in_place(problem: Problem, ordered: list[Group], predecessors: Predecessors) -> None:
    """Records each safe update in its group's analysis, and makes the argument's other readers its predecessors."""
    group_of = {unit: group for group in ordered for unit in group.units}
    position = {group: at for at, group in enumerate(ordered)}
    readers = defaultdict(list)
    for group in ordered:
        for node in group.reads:
            readers[node].append(group)
    for update, argument in problem.updates.items():
        group = group_of[update]
        assert group.scheduled
        analysis = group.scheduled.analysis
        is_last_reader = all(position[reader] <= position[group] for reader in readers[argument])
        if is_last_reader and _is_race_free(analysis, update, argument):
            in_place = {**analysis.in_place, update: argument}
            group.scheduled = replace(group.scheduled, analysis=replace(analysis, in_place=in_place))
            predecessors[group] |= set(readers[argument]) - {group}


def _is_race_free(analysis: Analysis, update: Node, argument: Node) -> bool:
    """Whether, within this kernel, each element of `argument` is used only by the thread that then overwrites it."""
    problem, units = analysis.problem, analysis.domain.units
    layout = problem.arguments[argument]
    if layout is None or layout.aliased or not same_layout(update.shape, layout.strides, problem.stored[update]):
        return False

    # A reduction's spare threads repeat the last row, so they may see new values. They store nothing, which makes that
    # harmless unless a loaded value becomes an address.
    reads = [(unit, read) for unit, placement in units.items() for read in placement.reads]
    has_indirect_read = any(not read.offset.variables <= {*analysis.domain.axes} for _, read in reads)
    if has_indirect_read and analysis.has_rows:
        return False

    reads_of_argument = [(unit, read) for unit, read in reads if read.node is argument]
    if any(read.offset != units[update].write.offset for _, read in reads_of_argument):
        return False

    # With a value for each point of the domain, the offsets above belong to one thread, which loads before it stores.
    level = analysis.levels[update]
    if level is Level.FULL:
        return True

    # Many threads share a row or a column, and one of them stores its results. So the old value may go only into
    # results that this same thread stores, and that nothing else in the kernel reads.
    read_in_kernel = {read.node for _, read in reads}
    return all(
        analysis.levels[unit] is level and not is_reduction(unit) and unit not in read_in_kernel
        for unit, _ in reads_of_argument
    )
