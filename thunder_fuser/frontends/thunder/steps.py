"""The passes' view of a trace: a flat list of our prims and everyone else's symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import Proxy, variableify
from thunder.core.symbol import BoundSymbol, has_tags

from .proxies import nbytes
from .translate import VIEWS

Source = tuple[str, int]  # A file and a line.


@dataclass(eq=False)
class Step:
    bsym: BoundSymbol
    claimed: bool
    source: Source | None = None
    backward: bool = False
    # What mutation adds to the data flow: steps that must run first, and those of them that no region may share.
    after: list[Step] = field(default_factory=list)
    apart: list[Step] = field(default_factory=list)
    repeatable: bool = True  # It gives the same result later on.
    writes: bool = False

    @property
    def id(self) -> object:
        return self.bsym.sym.id

    @property
    def operands(self) -> tuple[Proxy, ...]:
        # The operand of get_grad only tells whose cotangent it is.
        return () if self.id is PrimIDs.GET_GRAD else self.bsym.flat_proxy_args

    @property
    def results(self) -> list[Proxy]:
        given = {operand.name for operand in self.bsym.flat_proxy_args}
        return [result for result in self.bsym.flat_proxy_outs if result.name not in given]

    @property
    def is_view(self) -> bool:
        return self.claimed and self.id in VIEWS

    @property
    def is_free(self) -> bool:
        """It costs nothing inside a kernel, and its result is not worth storing."""
        if self.id is PrimIDs.CONVERT_ELEMENT_TYPE:
            return self.claimed and nbytes(self.bsym.output) >= nbytes(self.bsym.args[0])
        return self.is_view or (self.claimed and self.id in (PrimIDs.IOTA, PrimIDs.FULL))

    @property
    def has_effects(self) -> bool:
        return self.writes or self.id is PrimIDs.UNPACK_TRIVIAL or has_tags(self.bsym, {OpTags.DONT_DCE})

    def rename(self, names: Mapping[str, Proxy], *, results_too: bool = False) -> None:
        self.bsym = renamed(self.bsym, names, results_too=results_too)


@dataclass
class Joint:
    """A trace without its return. The forward's steps all come first."""

    steps: list[Step]
    forward_results: list[Proxy]
    backward_results: list[Proxy]
    overlapping: list[list[Proxy]] = field(default_factory=list)  # Groups of arguments that share memory.

    @property
    def returned(self) -> set[str]:
        return {result.name for result in (*self.forward_results, *self.backward_results)}


def renamed(bsym: BoundSymbol, names: Mapping[str, Proxy], *, results_too: bool = False) -> BoundSymbol:
    proxies = (*bsym.flat_proxy_args, *bsym.flat_proxy_outs) if results_too else bsym.flat_proxy_args
    swaps = {variableify(old): names[old.name] for old in proxies if old.name in names}
    swaps = {old: new for old, new in swaps.items() if new.name != old.proxy.name}
    return bsym.from_bsym_swap_proxies(swaps, skip_output=not results_too)


def producers(steps: Iterable[Step]) -> dict[str, Step]:
    return {result.name: step for step in steps for result in step.results}


def needed(steps: list[Step], results: Iterable[Proxy], roots: Iterable[Step]) -> list[Step]:
    """The steps that `results` and `roots` depend on, in order."""
    names, kept = {result.name for result in results}, set(roots)
    for step in reversed(steps):
        if step in kept or any(result.name in names for result in step.results):
            kept.add(step)
            names.update(operand.name for operand in step.operands)
    return [step for step in steps if step in kept]


def remove_dead(joint: Joint) -> None:
    results = (*joint.forward_results, *joint.backward_results)
    joint.steps = needed(joint.steps, results, (step for step in joint.steps if step.has_effects))
