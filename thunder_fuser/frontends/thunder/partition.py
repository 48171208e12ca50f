"""Groups our steps into regions, by data flow.

Everyone else's steps keep their order. Ours run as late as they can, so that all that one matmul waits for is one
region. A region then takes in any other work that is ready and does not raise the memory in use.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy

from .proxies import device_of, nbytes, numel
from .steps import Joint, Step, producers
from .translate import REDUCTIONS, REORDERINGS

_MAX_ADOPTED = 4096  # Steps explored for one candidate, which keeps the pass near-linear.
_MAX_WAIT = 8  # Outside steps that ready work waits for a region to join, before it gets its own.


@dataclass(eq=False)
class Region:
    steps: list[Step]
    device: torch.device
    repeated: list[Step] = field(default_factory=list)  # Steps of earlier regions that this one computes again.

    @property
    def backward(self) -> bool:
        return self.steps[0].backward


Item = Step | Region  # A lone step is left to torch.


def partition(joint: Joint) -> list[Item]:
    made_by = producers(joint.steps)
    items: list[Item] = []
    for backward, results in ((False, joint.forward_results), (True, joint.backward_results)):
        items += _Partitioner([step for step in joint.steps if step.backward == backward], results, made_by).run()
    return items


class _Partitioner:
    def __init__(self, steps: list[Step], results: list[Proxy], made_by: dict[str, Step]) -> None:
        self._steps = steps
        self._made_by = made_by
        self._position = {step: position for position, step in enumerate(steps)}
        self._pending = {step for step in steps if step.claimed}
        self._needs = {step: self._predecessors(step) for step in steps}
        self._only_ours = all(step.claimed or _is_bookkeeping(step) for step in steps)
        self._items: list[Item] = []
        self._bases: dict[str, Proxy] = {}
        self._readers_left = Counter(base.name for step in steps for base in self._loads(step))
        self._readers_left.update(self._base(result).name for result in results)
        escaping = {value.name for value in results} | {o.name for s in steps if not s.claimed for o in s.operands}
        # Work whose results leave our hands, by the last outside step that it waits for.
        self._ready_after: dict[int, list[Step]] = defaultdict(list)
        waits_for: dict[Step, int] = {}
        for position, step in enumerate(steps):
            waits_for[step] = max((waits_for[n] for n in self._needs[step]), default=-1) if step.claimed else position
            if step.claimed and (step.writes or any(result.name in escaping for result in step.results)):
                self._ready_after[waits_for[step]].append(step)

    def run(self) -> list[Item]:
        candidates, waited = self._ready_after[-1], 0
        for position, step in enumerate(self._steps):
            if step.claimed:
                continue
            due = self._cone(self._needs[step])
            self._retire(due)
            waited = waited + 1 if candidates and not _is_bookkeeping(step) else 0
            if _has_work(due, self._made_by) or waited > _MAX_WAIT:
                due += self._adopt(candidates)
                candidates, waited = [], 0
            self._emit(due)
            self._items.append(step)
            self._retire([step])
            candidates += self._ready_after[position]
        self._emit(list(self._pending))
        return self._items

    def _predecessors(self, step: Step) -> list[Step]:
        makers = (self._made_by.get(operand.name) for operand in step.operands)
        return [other for other in (*makers, *step.after) if other in self._position]

    def _base(self, value: Proxy) -> Proxy:
        """The tensor that is really read, behind the views and widening casts that lead to `value`."""
        chain = []
        while value.name not in self._bases:
            chain.append(value.name)
            maker = self._made_by.get(value.name)
            if maker is None or not maker.is_free or not maker.operands:
                break
            value = maker.operands[0]
        base = self._bases.get(value.name, value)
        self._bases.update(dict.fromkeys(chain, base))
        return base

    def _loads(self, step: Step) -> list[Proxy]:
        return [] if step.is_free else [self._base(operand) for operand in step.operands]

    def _cone(self, roots: Iterable[Step], limit: float = float("inf")) -> list[Step]:
        """The pending steps that `roots` need, or nothing if there are more than `limit`."""
        cone = [root for root in dict.fromkeys(roots) if root in self._pending]
        seen = set(cone)
        for step in cone:
            for other in self._needs[step]:
                if other in self._pending and other not in seen:
                    seen.add(other)
                    cone.append(other)
            if len(cone) > limit:
                return []
        return cone

    def _retire(self, steps: list[Step]) -> None:
        self._pending.difference_update(steps)
        self._readers_left.subtract(base.name for step in steps for base in self._loads(step))

    def _adopt(self, candidates: list[Step]) -> list[Step]:
        adopted = []
        for root in sorted(candidates, key=self._position.__getitem__):
            cone = self._cone([root], _MAX_ADOPTED)
            if _has_work(cone, self._made_by) and self._saves_memory(root, cone):
                self._retire(cone)
                adopted += cone
        return adopted

    def _saves_memory(self, root: Step, cone: list[Step]) -> bool:
        if root.writes:
            return True
        inside = set(cone)
        loads = [base for step in cone for base in self._loads(step) if self._made_by.get(base.name) not in inside]
        if not loads and root.is_view:  # A reshape that copies: it takes the place of its base.
            base = self._base(root.results[0])
            return nbytes(base) >= nbytes(root.results[0]) and not _is_argument(self._made_by.get(base.name))
        size = sum(map(numel, root.results))
        if any(step.id in REDUCTIONS and numel(step.operands[0]) > size for step in cone):
            return True
        reads = Counter(base.name for base in loads)
        freed = {
            base.name: nbytes(base)
            for base in loads
            if reads[base.name] == self._readers_left[base.name] and not _is_argument(self._made_by.get(base.name))
        }
        return sum(freed.values()) >= sum(map(nbytes, root.results))

    def _emit(self, steps: list[Step]) -> None:
        """Makes regions of `steps`: one, unless mutation or a second device forces more."""
        steps.sort(key=self._position.__getitem__)
        levels: dict[Step, int] = {}
        groups: dict[tuple[int, torch.device], list[Step]] = defaultdict(list)
        for step in steps:
            device = device_of(step.results[0])
            levels[step] = max(
                (
                    levels[other] + (other in step.apart or device_of(other.results[0]) != device)
                    for other in (*self._needs[step], *step.apart)
                    if other in levels
                ),
                default=0,
            )
            groups[levels[step], device].append(step)
        for (_, device), group in sorted(groups.items(), key=lambda entry: entry[0][0]):
            # Torch makes a view faster than a region is called. A trace of nothing else is still ours.
            if _has_work(group, self._made_by) or (self._only_ours and len(groups) == 1):
                self._items.append(Region(group, device))
            else:
                self._items += group


def _has_work(steps: list[Step], made_by: dict[str, Step]) -> bool:
    return any(not step.is_view or _may_copy(step, made_by) for step in steps)


def _may_copy(view: Step, made_by: dict[str, Step]) -> bool:
    if view.id in REORDERINGS:
        return True
    maker = made_by.get(view.operands[0].name) if view.id is PrimIDs.RESHAPE else None
    while maker is not None and maker.is_view and maker.id not in (PrimIDs.RESHAPE, *REORDERINGS):
        if maker.id is PrimIDs.TRANSPOSE or numel(maker.results[0]) != numel(maker.operands[0]):
            return True
        maker = made_by.get(maker.operands[0].name)
    return False


def _is_argument(step: Step | None) -> bool:
    return step is None or step.bsym.sym.name.startswith("unpack")


def _is_bookkeeping(step: Step) -> bool:
    return _is_argument(step) or step.id is PrimIDs.GET_GRAD
