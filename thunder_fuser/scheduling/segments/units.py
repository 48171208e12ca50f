"""Chooses the units: the values that are computed in exactly one kernel. Every other node is inlined into its readers.

    before:  sq = x * x;  total = sum(sq);  scale = rsqrt(total);  y = x * broadcast(scale)
    after:   unit total = sum(x * x)
             unit y = x * broadcast(rsqrt(total))

Reductions, scans, scatters and values that must reach memory are always units. A value also becomes one where inlining
it would make a reader too large, or where `recompute.py` finds that storing it is cheaper.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ...indexing.sizes import typical
from ...ir import OPS, Kind, Node
from ...ir.graph import ancestors
from ..loops.problem import Problem
from ..target import Target
from .recompute import (
    narrowest_chain,
    outgrows_memory,
    repeats_too_much_arithmetic,
    repeats_too_much_for_taps,
    tapped_values,
)

# A unit has at most this many scalar operations, which bounds a kernel's size and compile time.
MAX_TERMS = 512
# A unit has at most this many loads, which bounds a kernel's parameters.
MAX_LOADS = 48
# A unit has at most this many nested reshapes, since each can multiply the size of an index expression.
MAX_RESHAPES = 6

_NEVER_INLINED = (Kind.REDUCTION, Kind.SCAN, Kind.SCATTER, Kind.SEGMENTED)


@dataclass(frozen=True)
class CodeSize:
    """An estimate of the code that computes one element."""

    terms: int = 0
    loads: int = 0
    instructions: int = 0


ONE_LOAD = CodeSize(terms=1, loads=1)


@dataclass(frozen=True)
class Inlined:
    """The size of a node with all its operands inlined.

    `parts` lets a value that is reached on two paths count once. A node that changes the index is one part together
    with all that it reads, since code at another index cannot share that work.
    """

    parts: dict[Node, CodeSize]
    size: CodeSize  # The sum of the parts.
    reshapes: int = 0  # How deeply reshapes are nested in it.

    @staticmethod
    def single(node: Node, size: CodeSize, reshapes: int = 0) -> Inlined:
        return Inlined({node: size}, size, reshapes)


def choose_units(problem: Problem, target: Target, extra: Collection[Node] = ()) -> dict[Node, CodeSize]:
    """Each nonempty unit, in topological order, with the size of its code. The nodes in `extra` become units too."""
    return _UnitChooser(problem, target, extra).run()


class _UnitChooser:
    def __init__(self, problem: Problem, target: Target, extra: Collection[Node]) -> None:
        self.problem, self.target, self.extra = problem, target, {*extra, *problem.materialized}
        self.most_elements = max((typical(node.numel) for node in (*problem.arguments, *problem.stored)), default=0)
        self.inlined: dict[Node, Inlined] = {}
        self.units: dict[Node, CodeSize] = {}

    def run(self) -> dict[Node, CodeSize]:
        for node in self.problem.nodes:
            is_unit = OPS[node.op].kind in _NEVER_INLINED or node in self.problem.stored or node in self.extra
            self._store_what_is_tapped(node, is_unit=is_unit)
            self._cut_costly_operands(node)
            self.inlined[node] = self._measure(node)
            if node.numel and is_unit:
                self._make_unit([node])
        return dict(sorted(self.units.items(), key=lambda item: item[0].id))

    def _measure(self, node: Node) -> Inlined:
        if node.op in ("input", "scalar"):
            return Inlined.single(node, ONE_LOAD)
        own = CodeSize() if node.op == "constant" else CodeSize(terms=1, instructions=OPS[node.op].cost)
        operands = [self.inlined[arg] for arg in node.args]
        reshapes = max((operand.reshapes for operand in operands), default=0)
        if node.op == "reshape":
            reshapes += 1
        if OPS[node.op].kind not in (Kind.ELEMENTWISE, Kind.SOURCE):
            return Inlined.single(node, _sum([own, *(operand.size for operand in operands)]), reshapes)
        # Only the parts that the largest operand lacks are added up, which keeps a long chain linear.
        *rest, largest = sorted([Inlined.single(node, own), *operands], key=lambda each: len(each.parts))
        added = {part: size for each in rest for part, size in each.parts.items() if part not in largest.parts}
        return Inlined(largest.parts | added, _sum([largest.size, *added.values()]), reshapes)

    def _is_too_large(self, node: Node) -> bool:
        size = self._measure(node).size
        return size.terms > MAX_TERMS or size.loads > MAX_LOADS

    def _store_what_is_tapped(self, node: Node, *, is_unit: bool) -> None:
        """Stores the operand of a filter if computing it for each tap is too slow, or makes too much code.

        For a filter of a filter that is the inner result, and not some of the outer taps.
        """
        is_too_large = self._is_too_large(node)
        if not is_too_large and not is_unit:
            return
        taps = tapped_values(node, self.units)
        saved_terms = {value: (count - 1) * (self.inlined[value].size.terms - 1) for value, count in taps.items()}
        value = max(saved_terms, key=saved_terms.__getitem__, default=None)
        if value is None:
            return
        is_slow = repeats_too_much_for_taps(value, taps[value], self.inlined[value].size.instructions, self.target)
        if is_slow or (is_too_large and 2 * saved_terms[value] >= self._measure(node).size.terms):
            self._make_unit([value])
            for reader in ancestors(node.args, self.units.__contains__):
                if reader not in self.units:
                    self.inlined[reader] = self._measure(reader)

    def _cut_costly_operands(self, node: Node) -> None:
        """Makes units of the operands of `node`, the largest first, for as long as inlining them costs too much."""
        chains = [narrowest_chain(arg, self.units) for arg in node.args]
        for chain in sorted(chains, key=lambda chain: -self.inlined[chain[0]].size.terms):
            value = chain[-1]
            inlined = self.inlined[value]
            if value in self.units or inlined.size.terms <= 1:
                continue
            is_too_large = self._is_too_large(node) or inlined.reshapes >= MAX_RESHAPES
            instructions = inlined.size.instructions
            if (
                is_too_large
                or repeats_too_much_arithmetic(node, value, instructions, self.target)
                or outgrows_memory(node, value, instructions, self.most_elements, self.target)
            ):
                self._make_unit(chain)

    def _make_unit(self, chain: list[Node]) -> None:
        """Makes a unit of the end of `chain`. From here on it counts as one load, also in the rest of the chain."""
        *readers, unit = chain
        self.units[unit] = self.inlined[unit].size
        self.inlined[unit] = Inlined.single(unit, ONE_LOAD)
        for node in reversed(readers):
            self.inlined[node] = self._measure(node)


def _sum(sizes: Collection[CodeSize]) -> CodeSize:
    return CodeSize(
        terms=sum(size.terms for size in sizes),
        loads=sum(size.loads for size in sizes),
        instructions=sum(size.instructions for size in sizes),
    )
