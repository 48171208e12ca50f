"""Chooses what each region loads from earlier ones and what it computes again, by a minimum cut over bytes."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace

import networkx
from thunder.core import prims
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy

from .layouts import in_any_layout
from .partition import Item, Region
from .proxies import device_of, nbytes, numel, tensors
from .rules.table import is_float
from .steps import Joint, Step, producers
from .storage import Storage
from .translate import INDIRECT, LIBRARY, REDUCTIONS

_NEVER_REPEATED = REDUCTIONS | INDIRECT | LIBRARY
# What a byte costs: to read it, to write it, to keep it until the backward, and to keep it within one direction.
_READ, _WRITE, _SAVE, _HOLD = 2, 2, 2, 1
_TURN = 4  # And to read it across its rows.
# The search passes this many tensors that are stored anyway. More would walk a residual stream back to its start.
_STORED_DEPTH = 1
_SOURCE, _SINK = "source", "sink"


def copy_unsaved_buffers(joint: Joint, storage: Storage) -> None:
    """Eager's backward of `x - centre` does not read `centre`, so users update it first. Ours may compute that again.

    The copy costs nothing unless the backward then reads it.
    """
    made_by, returned = producers(joint.steps), set(map(storage.root, joint.forward_results))

    def origin(value: Proxy) -> Proxy:
        while (step := made_by.get(value.name)) and step.is_free and step.operands:
            value = step.operands[0]
        return value

    def is_buffer(value: Proxy) -> bool:
        is_argument = value.name not in made_by or made_by[value.name].bsym.sym.name.startswith("unpack")
        is_shown = storage.is_written(value) or storage.root(value) in returned  # Its broadcast has to stay a view.
        return is_argument and is_float(value) and not value.requires_grad and not is_shown

    saved = {origin(operand).name for step in joint.steps if step.backward for operand in step.operands}
    steps = []
    for step in joint.steps:
        if joint.backward_results and step.claimed and step.id is PrimIDs.BROADCAST_IN_DIM and not step.backward:
            small, source = step.operands[0], origin(step.operands[0])
            if numel(small) < numel(step.bsym.output) and is_buffer(source) and source.name not in saved:
                copy = prims.clone.bind(small, output=TensorProxy(like=small))
                steps.append(Step(copy, True, step.source, repeatable=False))
                step.rename({small.name: copy.output})
        steps.append(step)
    joint.steps = steps


def rematerialize(joint: Joint, items: list[Item]) -> None:
    """Fills in each region's `repeated`."""
    planner = _Planner(joint)
    planner.keep(joint.forward_results, backward=False)
    planner.keep(joint.backward_results, backward=True)
    for item in items:
        if isinstance(item, Step):
            planner.keep(item.operands, item.backward)
    regions = [item for item in items if isinstance(item, Region)]
    for region in regions:
        if not region.backward:
            planner.plan(region)
    planner.ignore_layouts()
    for region in regions:
        if region.backward:
            planner.plan(region)


class _Planner:
    def __init__(self, joint: Joint) -> None:
        self._made_by = producers(joint.steps)
        self._position = {step: position for position, step in enumerate(joint.steps)}
        self._stored = {name for name, step in self._made_by.items() if not step.claimed}
        self._saved: set[str] = set()

    def keep(self, values: Iterable[Proxy], backward: bool) -> None:
        """Notes that `values` are in memory, and so is what they are mere rearrangements of."""
        for value in values:
            while True:
                self._stored.add(value.name)
                if backward:
                    self._saved.add(value.name)
                maker = self._made_by.get(value.name)
                if maker is None or not maker.is_view or numel(maker.operands[0]) != numel(value):
                    break
                value = maker.operands[0]

    def ignore_layouts(self) -> None:
        """Nobody sees the strides of what the backward computes again, so no tensor is saved for them."""
        for name, step in self._made_by.items():
            if not step.backward and (bsym := in_any_layout(step.bsym)) is not step.bsym:
                self._made_by[name] = replace(step, bsym=bsym)
                self._position[self._made_by[name]] = self._position[step]

    def plan(self, region: Region) -> None:
        inside = set(region.steps)
        needs = {
            operand.name: operand
            for step in region.steps
            for operand in tensors(step.operands)
            if self._made_by.get(operand.name) not in inside
        }
        candidates, leaves = self._explore(region, needs)
        recomputed = self._cut(region, needs, candidates, leaves) if candidates else set()
        pending, seen, loaded = list(needs.values()), set(needs), []
        for value in pending:
            if value.name not in recomputed:
                loaded.append(value)
                continue
            region.repeated.append(self._made_by[value.name])
            fresh = [operand for operand in tensors(region.repeated[-1].operands) if operand.name not in seen]
            seen.update(operand.name for operand in fresh)
            pending += {operand.name: operand for operand in fresh}.values()
        region.repeated.sort(key=self._position.__getitem__)
        self.keep(loaded, region.backward)

    def _explore(self, region: Region, needs: dict[str, TensorProxy]) -> tuple[list[Step], list[TensorProxy]]:
        """The steps that `region` could repeat, and the tensors that it can only load."""
        # Work under a broadcast would be done again for each element that it is broadcast to.
        spread: set[str] = set()
        for own in reversed(region.steps):
            _note_spread(own, spread)
        depth = dict.fromkeys(needs, 0)
        queue = [self._entry(value) for value in needs.values()]
        heapq.heapify(queue)
        candidates, leaves = [], []
        while queue:
            *_, value = heapq.heappop(queue)
            step = self._made_by.get(value.name)
            passed = depth[value.name] + (value.name in self._stored and not (step and step.is_free))
            if step is None or not _can_repeat(step, region, value.name in spread) or passed > _STORED_DEPTH:
                leaves.append(value)
                continue
            candidates.append(step)
            _note_spread(step, spread)
            for operand in tensors(step.operands):
                if operand.name not in depth:
                    heapq.heappush(queue, self._entry(operand))
                depth[operand.name] = min(passed, depth.get(operand.name, passed))
        return candidates, leaves

    def _entry(self, value: TensorProxy) -> tuple[int, str, TensorProxy]:
        """Later steps come first, so that all of a value's readers are seen before it."""
        step = self._made_by.get(value.name)
        return -self._position[step] if step else 0, value.name, value

    def _cut(self, region: Region, needs: Iterable[str], candidates: list[Step], leaves: list[TensorProxy]) -> set[str]:
        """The names to compute again. Of cuts that cost the same, networkx gives the one that repeats the least."""
        flow = networkx.DiGraph()  # An edge without a capacity cannot be cut.
        flow.add_node(_SOURCE)
        for value in leaves:
            flow.add_edge(_SOURCE, (value.name, "loaded"), capacity=self._cost(value, region))
        for step in candidates:
            value = step.bsym.output
            made, loaded = (value.name, "made"), (value.name, "loaded")
            if step.is_view and value.name not in self._stored:
                flow.add_edge(made, loaded)
            else:
                flow.add_edge(made, loaded, capacity=self._cost(value, region))
            flow.add_edges_from(((operand.name, "loaded"), made) for operand in tensors(step.operands))
        flow.add_edges_from(((name, "loaded"), _SINK) for name in needs)
        _, (_, late) = networkx.minimum_cut(flow, _SOURCE, _SINK, flow_func=networkx.flow.boykov_kolmogorov)
        return {step.bsym.output.name for step in candidates if (step.bsym.output.name, "made") in late}

    def _cost(self, value: TensorProxy, region: Region) -> int:
        maker = self._made_by.get(value.name)
        weight = _READ if value.name in self._stored else _READ + _WRITE
        if region.backward and not (maker and maker.backward):
            weight += 0 if value.name in self._saved else _SAVE
        elif value.name in self._stored:
            weight += _HOLD
        return (weight + _TURN * _turns(maker)) * nbytes(value) + 1


def _can_repeat(step: Step, region: Region, is_spread: bool) -> bool:
    if not step.claimed or not step.repeatable or step.id in _NEVER_REPEATED or len(step.results) > 1:
        return False
    if _turns(step):
        return False
    return device_of(step.bsym.output) == region.device and (step.is_free or not is_spread)


def _turns(step: Step | None) -> bool:
    """It moves the innermost axis, so reading through it takes a tile or wastes most of each memory transaction."""
    return step is not None and step.id is PrimIDs.TRANSPOSE and _moves_last(*step.bsym.args, **step.bsym.kwargs)


def _moves_last(a: TensorProxy, permutation: Sequence[int]) -> bool:
    return bool(permutation) and permutation[-1] != a.ndim - 1


def _note_spread(step: Step, spread: set[str]) -> None:
    result = step.results[0]
    expands = step.id is PrimIDs.BROADCAST_IN_DIM and numel(result) > numel(step.operands[0])
    if expands or (result.name in spread and step.id not in _NEVER_REPEATED):
        spread.update(operand.name for operand in step.operands)
    elif step.id not in _NEVER_REPEATED:  # A tensor of rank 0 needs no broadcast.
        spread.update(operand.name for operand in tensors(step.operands) if numel(operand) == 1 < numel(result))
