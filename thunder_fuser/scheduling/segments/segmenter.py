"""Groups units into kernels: greedily, in topological order, wherever the cost model says that a merge pays."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ...ir import Node
from ...ir.graph import ancestors
from ..analysis import Refused, analyse, demand
from ..loops.domain import Domain, domain_of, merge
from ..loops.problem import Problem
from ..schedulers import Scheduled, schedule
from ..target import Target
from .units import MAX_LOADS, MAX_TERMS, choose_units, narrowest

MAX_UNITS = 32  # In one kernel. With the limits on size it also bounds the time that one merge takes.
RECENT_READERS = 4  # How many of the kernels that read the same tensor a unit tries to join.


@dataclass(eq=False)
class Group:
    """One kernel, or with no `scheduled` one library call."""

    units: list[Node]
    reads: list[Node]  # From memory.
    scheduled: Scheduled | None = None
    terms: int = 0
    refusals: list[str] = field(default_factory=list)
    members: int = 0  # A bit for each of its units,
    upstream: int = 0  # and one for each unit of the groups that have to run before it.


def segment(problem: Problem, target: Target, unfit: Collection[frozenset[Node]] = ()) -> list[Group]:
    """No kernel gets all the units of a set in `unfit`."""
    groups = _Segmenter(problem, target, (), unfit).run()
    if worth_storing := _recomputed_at_a_loss(groups):
        regrouped = _Segmenter(problem, target, worth_storing, unfit).run()
        return min(groups, regrouped, key=lambda plan: sum(g.scheduled.choice.cost for g in plan if g.scheduled))
    return groups


class _Segmenter:
    def __init__(
        self, problem: Problem, target: Target, extra_units: Collection[Node], unfit: Collection[frozenset[Node]]
    ) -> None:
        self.problem, self.target, self.unfit = problem, target, unfit
        self.sizes = choose_units(problem, target, extra_units)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.domains: dict[Node, Domain] = {}
        self.group_of: dict[Node, Group] = {}
        for unit in reversed(self.sizes):
            if unit in problem.stored or unit in self.readers:
                self.domains[unit] = domain_of(problem, unit, self.sizes)
                for node in self._reads(unit):
                    self.readers[node].append(unit)
        for result in problem.library:
            for node in self._reads(result):
                self.readers[node].append(result)

    def _reads(self, unit: Node) -> list[Node]:
        if unit in self.problem.library:
            return list(dict.fromkeys(operand.base for operand in self.problem.library[unit].operands))
        return list(dict.fromkeys(read.node for read in self.domains[unit].units[unit].reads))

    def run(self) -> list[Group]:
        recent: dict[Node, list[Node]] = defaultdict(list)
        for position, unit in enumerate(sorted([*self.domains, *self.problem.library], key=lambda node: node.id)):
            reads = self._reads(unit)
            group = self.group_of[unit] = Group([unit], reads, members=1 << position)
            for producer in self._producers(group):
                group.upstream |= producer.members | producer.upstream
            if unit in self.domains:
                group.scheduled, group.terms = self._schedule(self.domains[unit]), self.sizes[unit].terms
                by_size = sorted(reads, key=lambda node: -node.nbytes)
                siblings = [sibling for producer in self._producers(group) for sibling in producer.units]
                fellow_readers = [reader for node in (*by_size, *siblings) for reader in reversed(recent[node])]
                self._absorb(unit, [node for node in (*by_size, *fellow_readers) if node in self.group_of])
            for node in reads:
                recent[node] = [*recent[node][1 - RECENT_READERS :], unit]
        return list(dict.fromkeys(self.group_of.values()))

    def _producers(self, group: Group) -> list[Group]:
        return [self.group_of[node] for node in group.reads if node in self.group_of]

    def _schedule(self, domain: Domain) -> Scheduled:
        def is_needed(unit: Node) -> bool:
            return unit in self.problem.stored or any(reader not in domain.units for reader in self.readers[unit])

        return schedule(analyse(self.problem, domain, is_needed), self.target)

    def _absorb(self, unit: Node, neighbours: list[Node]) -> None:
        """Merges until no neighbour fits. One merge can make another possible, so each starts the search again."""
        while True:
            group, refusals = self.group_of[unit], []
            for other in dict.fromkeys(self.group_of[neighbour] for neighbour in neighbours):
                if other is group or other.scheduled is None:
                    continue
                try:
                    self._install(self._merged(other, group))
                    break
                except Refused as refusal:
                    refusals.append(f"{unit.op} stays apart from the kernel of {other.units[-1].op}: {refusal}")
            else:
                group.refusals += refusals
                return

    def _merged(self, a: Group, b: Group) -> Group:
        assert a.scheduled and b.scheduled
        units = sorted([*a.units, *b.units], key=lambda node: node.id)
        reads = [node for node in dict.fromkeys([*a.reads, *b.reads]) if node not in units]
        small = len(units) <= MAX_UNITS and len(reads) <= MAX_LOADS and a.terms + b.terms <= 2 * MAX_TERMS
        demand(small and not any(known.issubset(units) for known in self.unfit), "the kernel would be too large")
        for first, second in ((a, b), (b, a)):
            between = (g for g in self._producers(second) if g is not first and g.upstream & first.members)
            demand(not any(between), "another kernel has to run between them")
        domain = merge(a.scheduled.analysis.domain, b.scheduled.analysis.domain)
        demand(domain, "their loops have no common axes")
        assert domain is not None
        scheduled = self._schedule(domain)
        demand(scheduled.choice.cost <= a.scheduled.choice.cost + b.scheduled.choice.cost, "one kernel would be slower")
        members = a.members | b.members
        upstream = (a.upstream | b.upstream) & ~members
        return Group(units, reads, scheduled, a.terms + b.terms, a.refusals + b.refusals, members, upstream)

    def _install(self, merged: Group) -> None:
        self.group_of.update(dict.fromkeys(merged.units, merged))
        needs, pending = merged.members | merged.upstream, [merged]
        while pending:
            for unit in pending.pop().units:
                for group in (self.group_of[reader] for reader in self.readers[unit] if reader in self.group_of):
                    if group is not merged and needs & ~group.upstream:
                        group.upstream |= needs
                        pending.append(group)


def _recomputed_at_a_loss(groups: list[Group]) -> set[Node]:
    """Values that several kernels compute from more bytes than storing the value once would move."""
    units = {unit for group in groups for unit in group.units}
    inlined = [
        [node for node in ancestors(group.units, units.__contains__) if node not in units or node in group.units]
        for group in groups
        if group.scheduled
    ]
    uses = Counter(node for nodes in inlined for node in nodes)
    last_shared = {arg for node in uses for arg in node.args if uses[arg] > uses[node]}
    found = set()
    for shared in last_shared:
        node = narrowest(shared, units)[-1]
        if node.args and node not in units:
            cone = ancestors([node], units.__contains__)
            read = sum(
                min(leaf.nbytes, node.numel * leaf.dtype.itemsize) for leaf in cone if leaf in units or not leaf.args
            )
            if (uses[shared] - 1) * read > uses[shared] * node.nbytes:
                found.add(node)
    return found
