"""Groups units into kernels: greedily, in topological order, wherever the cost model says that a merge pays.

    before:  unit total = sum(x * x, axis=1)
             unit y = x * broadcast(rsqrt(total))
    after:   one group {total, y}, which reads x once and never stores total

Each unit starts as a kernel of its own. It then tries to join the kernels of its producers, and those that read the
same tensors. A merge needs common loops, a scheduler that accepts them, and a cost no higher than that of the parts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ...ir import Node
from ..analysis import Refused, demand, is_reduction
from ..loops.analyser import analyse
from ..loops.domain import Domain, domain_of, merge
from ..loops.problem import Problem
from ..schedulers import Scheduled, schedule
from ..target import Target
from .parts import parts_of
from .recompute import values_that_repeat_loads
from .units import MAX_LOADS, MAX_TERMS, CodeSize, choose_units

# A kernel has at most this many units. With the limits on size, that also bounds the time that one merge takes.
MAX_UNITS = 32
# A unit tries to join this many of the latest readers of a tensor, which keeps planning linear.
RECENT_READERS = 4


@dataclass(eq=False)
class Group:
    """The units of one kernel, or the result of one library call."""

    units: list[Node]
    reads: list[Node]  # The tensors that it loads from memory.
    scheduled: Scheduled | None = None  # None for a library call.
    terms: int = 0  # The estimated size of its code.
    refusals: list[str] = field(default_factory=list)  # Why merges with its neighbours were turned down.
    members: int = 0  # A bit set of its units, by their topological position.
    upstream: int = 0  # A bit set of the units of all groups that have to run before it.


# For each group, the groups that it has to wait for directly.
Predecessors = dict[Group, set[Group]]


def segment(problem: Problem, target: Target, unfit: Collection[frozenset[Node]] = ()) -> list[Group]:
    """`unfit` has the sets of units that the lowering found too large for one kernel. No group gets a whole one.

    The first grouping may suggest others, with stacks left whole or with more values stored. The cheapest wins.
    """
    first = _Segmenter(problem, target, (), unfit, cuts_stacks=True)
    groups = first.run()
    has_lone_parts = first.parts_stand_alone()
    if has_lone_parts:
        groups = min(groups, _Segmenter(problem, target, (), unfit, cuts_stacks=False).run(), key=total_cost)
    if worth_storing := values_that_repeat_loads([group.units for group in groups if group.scheduled]):
        regrouped = _Segmenter(problem, target, worth_storing, unfit, cuts_stacks=not has_lone_parts).run()
        return min(groups, regrouped, key=total_cost)
    return groups


def _is_later_rank(unit: Node) -> bool:
    """All the ranks of a top-k share the first one's code."""
    return bool(unit.attrs.get("rank"))


def total_cost(groups: Iterable[Group]) -> float:
    return sum(group.scheduled.choice.cost for group in groups if group.scheduled)


class _Segmenter:
    def __init__(
        self,
        problem: Problem,
        target: Target,
        extra_units: Collection[Node],
        unfit: Collection[frozenset[Node]],
        *,
        cuts_stacks: bool,
    ) -> None:
        self.problem, self.target, self.unfit = problem, target, unfit
        self.sizes = choose_units(problem, target, extra_units)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.domains: dict[Node, Domain] = {}
        self.group_of: dict[Node, Group] = {}
        self.parts: dict[Node, CodeSize] = {}
        self._note_reads(problem.library)
        # Going backwards drops the units whose only reads were simplified away, such as those under a dead branch.
        for unit in reversed(self.sizes):
            if unit in problem.stored or unit in self.readers:
                domain = domain_of(problem, unit, self.sizes)
                parts = parts_of(problem, unit, domain) if cuts_stacks and unit not in self.readers else {}
                self.parts |= dict.fromkeys(parts, CodeSize(terms=self.sizes[unit].terms // max(len(parts), 1)))
                self.domains |= parts or {unit: domain}
                self._note_reads(parts or [unit])

    def _note_reads(self, units: Iterable[Node]) -> None:
        for unit in units:
            for node in self._reads(unit):
                self.readers[node].append(unit)

    def parts_stand_alone(self) -> bool:
        """Whether a part has found no reduction to join, so that the whole might have been better."""
        return any(not any(map(is_reduction, self.group_of[part].units)) for part in self.parts)

    def run(self) -> list[Group]:
        recent_readers: dict[Node, list[Node]] = defaultdict(list)
        for position, unit in enumerate(sorted([*self.domains, *self.problem.library], key=lambda node: node.id)):
            reads = self._reads(unit)
            group = self.group_of[unit] = Group([unit], reads, members=1 << position)
            for producer in self._producers(group):
                group.upstream |= producer.members | producer.upstream
            if unit in self.domains:
                group.scheduled = self._schedule(self.domains[unit])
                group.terms = 1 if _is_later_rank(unit) else (self.parts.get(unit) or self.sizes[unit]).terms
                self._merge_with_neighbours(unit, self._neighbours(group, recent_readers))
            for node in reads:
                recent_readers[node] = [*recent_readers[node], unit][-RECENT_READERS:]
        return list(dict.fromkeys(self.group_of.values()))

    def _reads(self, unit: Node) -> list[Node]:
        if unit in self.problem.library:
            return list(dict.fromkeys(operand.base for operand in self.problem.library[unit].operands))
        base = unit.args[:1] if unit.op == "scatter" else ()
        return list(dict.fromkeys([*base, *(read.node for read in self.domains[unit].units[unit].reads)]))

    def _producers(self, group: Group) -> list[Group]:
        return [self.group_of[node] for node in group.reads if node in self.group_of]

    def _neighbours(self, group: Group, recent_readers: dict[Node, list[Node]]) -> list[Node]:
        """The units whose kernels `group` tries to join, with those that could save the most traffic first.

        Producers come first. Then come the other readers of its operands, and of whatever else its producers compute.
        """
        operands = sorted(group.reads, key=lambda node: -node.typical_bytes)
        siblings = [unit for producer in self._producers(group) for unit in producer.units]
        shared = [*operands, *siblings]
        if all(unit in self.problem.updates and unit.numel > 1 for unit in group.units):
            # The updates of an optimizer all read its rate. Apart they are equal, and so can share their code.
            shared = [node for node in shared if node.numel > 1]
        other_readers = [reader for node in shared for reader in reversed(recent_readers[node])]
        return [node for node in (*operands, *other_readers) if node in self.group_of]

    def _schedule(self, domain: Domain) -> Scheduled:
        def is_needed_outside(unit: Node) -> bool:
            is_stored = unit in self.problem.stored or unit in self.parts
            return is_stored or any(reader not in domain.units for reader in self.readers[unit])

        return schedule(analyse(self.problem, domain, is_needed_outside), self.target)

    def _merge_with_neighbours(self, unit: Node, neighbours: list[Node]) -> None:
        """Merges until no neighbour fits. One merge can make another possible, so each starts the search again."""
        while True:
            group, refusals = self.group_of[unit], []
            for other in dict.fromkeys(self.group_of[neighbour] for neighbour in neighbours):
                if other is group or other.scheduled is None:
                    continue
                try:
                    self._commit(self._merged(other, group))
                    break
                except Refused as refusal:
                    refusals.append(f"{unit.op} stays apart from the kernel of {other.units[-1].op}: {refusal}")
            else:
                group.refusals += refusals
                return

    def _merged(self, a: Group, b: Group) -> Group:
        """The one group that could replace both. Raises Refused if it is not possible, or would not pay."""
        assert a.scheduled and b.scheduled
        units = sorted([*a.units, *b.units], key=lambda node: node.id)
        reads = [node for node in dict.fromkeys([*a.reads, *b.reads]) if node not in units]
        terms = a.terms + b.terms
        distinct = {unit.id for unit in units if not _is_later_rank(unit)}  # The parts of a unit have its id.
        is_small = len(distinct) <= MAX_UNITS and len(reads) <= MAX_LOADS and terms <= 2 * MAX_TERMS
        demand(is_small and not any(known.issubset(units) for known in self.unfit), "the kernel would be too large")
        demand(not self._has_detour(a, b) and not self._has_detour(b, a), "another kernel has to run between them")
        domain = merge(a.scheduled.analysis.domain, b.scheduled.analysis.domain)
        if domain is None:
            raise Refused("their loops have no common axes")
        scheduled = self._schedule(domain)
        demand(scheduled.choice.cost <= a.scheduled.choice.cost + b.scheduled.choice.cost, "one kernel would be slower")
        members = a.members | b.members
        upstream = (a.upstream | b.upstream) & ~members
        return Group(units, reads, scheduled, terms, a.refusals + b.refusals, members, upstream)

    def _has_detour(self, first: Group, second: Group) -> bool:
        """Whether `second` depends on `first` through a third group. Merging the two would then make a cycle."""
        return any(producer is not first and producer.upstream & first.members for producer in self._producers(second))

    def _commit(self, merged: Group) -> None:
        """Puts `merged` in place of its parts. Whatever waited for either part now waits for all of it."""
        self.group_of.update(dict.fromkeys(merged.units, merged))
        awaited, pending = merged.members | merged.upstream, [merged]
        while pending:
            for unit in pending.pop().units:
                for group in (self.group_of[reader] for reader in self.readers[unit] if reader in self.group_of):
                    if group is not merged and awaited & ~group.upstream:
                        group.upstream |= awaited
                        pending.append(group)
