"""Chooses the units: values that are computed in one place. Other nodes are copied into the units that read them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ...ir import OPS, Kind, Node
from ..loops.problem import Problem
from ..target import Target

# Past these a unit is cut, which bounds each kernel's size, parameters and compile time.
MAX_TERMS = 512
MAX_LOADS = 48
MAX_RESHAPES = 6  # Nested ones, each of which can multiply the size of an index expression.


@dataclass(frozen=True)
class Size:
    terms: int = 0
    loads: int = 0
    instructions: int = 0


@dataclass(frozen=True)
class Cone:
    """What inlining a node costs. Work behind a change of index is one part, since another index cannot share it."""

    parts: dict[Node, Size]
    size: Size  # Of all the parts.
    reshapes: int = 0

    @staticmethod
    def of(node: Node, size: Size, reshapes: int = 0) -> Cone:
        return Cone({node: size}, size, reshapes)


def choose_units(problem: Problem, target: Target, extra: Collection[Node] = ()) -> dict[Node, Size]:
    """Each nonempty unit, in topological order, with the size of its code."""
    return _Chooser(problem, target, extra).run()


def narrowest(node: Node, units: Collection[Node]) -> list[Node]:
    """The chain from `node` back through casts that widen and through broadcasts; its end is the cheapest to store."""
    chain = [node]
    while node not in units and node.op in ("cast", "broadcast") and node.args[0].nbytes <= node.nbytes:
        chain.append(node := node.args[0])
    return chain


class _Chooser:
    def __init__(self, problem: Problem, target: Target, extra: Collection[Node]) -> None:
        self.problem, self.tuning, self.extra = problem, target.tuning.cost, extra
        self.cones: dict[Node, Cone] = {}
        self.units: dict[Node, Size] = {}

    def run(self) -> dict[Node, Size]:
        for node in self.problem.nodes:
            self._relieve(node)
            self.cones[node] = self._cone(node)
            is_reduction = OPS[node.op].kind is Kind.REDUCTION
            if node.numel and (is_reduction or node in self.problem.stored or node in self.extra):
                self._cut([node])
        return dict(sorted(self.units.items(), key=lambda item: item[0].id))

    def _cone(self, node: Node) -> Cone:
        if node.op in ("input", "scalar"):
            return Cone.of(node, Size(1, 1))
        own = Size(node.op != "constant", 0, OPS[node.op].cost * (node.op != "constant"))
        cones = [self.cones[arg] for arg in node.args]
        reshapes = max((cone.reshapes for cone in cones), default=0) + (node.op == "reshape")
        if OPS[node.op].kind in (Kind.ELEMENTWISE, Kind.SOURCE):
            # Only what the largest cone lacks is added up, which keeps a long chain linear.
            *rest, largest = sorted([Cone.of(node, own), *cones], key=lambda cone: len(cone.parts))
            more = {part: size for cone in rest for part, size in cone.parts.items() if part not in largest.parts}
            return Cone(largest.parts | more, _added([largest.size, *more.values()]), reshapes)
        return Cone.of(node, _added([own, *(cone.size for cone in cones)]), reshapes)

    def _relieve(self, node: Node) -> None:
        """Cuts operands of `node` until it is small enough, and those that a broadcast would repeat at great cost."""
        chains = [narrowest(arg, self.units) for arg in node.args]
        for chain in sorted(chains, key=lambda chain: -self.cones[chain[0]].size.terms):
            inner = self.cones[chain[-1]]
            if chain[-1] in self.units or inner.size.terms <= 1:
                continue
            cone = self._cone(node)
            size = cone.size
            too_large = size.terms > MAX_TERMS or size.loads > MAX_LOADS or inner.reshapes >= MAX_RESHAPES
            repeats = node.numel - chain[-1].numel if node.op == "broadcast" and _repeats_per_lane(node) else 0
            if too_large or (
                inner.size.instructions > 40 and repeats * inner.size.instructions > self.tuning.instructions_per_launch
            ):
                self._cut(chain)

    def _cut(self, chain: list[Node]) -> None:
        *between, unit = chain
        self.units[unit] = self.cones[unit].size
        self.cones[unit] = Cone.of(unit, Size(1, 1))
        for node in reversed(between):
            self.cones[node] = self._cone(node)


def _repeats_per_lane(broadcast: Node) -> bool:
    """A value that is constant along the last axis is computed once for a whole vector, or for a whole row."""
    source, axes = broadcast.args[0].shape, broadcast.attrs["axes"]
    return bool(axes) and axes[-1] == len(broadcast.shape) - 1 and source[-1] > 1


def _added(sizes: Collection[Size]) -> Size:
    return Size(sum(s.terms for s in sizes), sum(s.loads for s in sizes), sum(s.instructions for s in sizes))
