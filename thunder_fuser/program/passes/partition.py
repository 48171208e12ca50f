"""Groups the fusible ops into regions, by data flow.

    a = exp(x)                      b = call matmul(x, w)
    b = call matmul(x, w)           d = region(x, b):
    c = add(a, b)            ->       a = exp(x); c = add(a, b); d = sin(c)
    d = sin(c)                      e = call matmul(d, w)
    e = call matmul(d, w)

Calls keep their order. Ops run as late as they can, so that all that one call waits for is one region. That region
then adopts any other work that is ready and does not raise the memory in use.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from ...indexing.sizes import known_equal, typical
from ...ir import Kind
from ..dataflow import from_one_read, loaded_tensors, producers
from ..ops import has_kind, is_always_view, is_free, may_be_view
from ..statements import Op, Program, Region, Statement, Value
from .cast_batches import CastBatches

_MAX_ADOPTED = 4096  # The ops explored for one candidate. The limit keeps the pass near-linear.
_MAX_WAIT = 8  # The calls during which ready work waits for a region to join, before it gets its own.


def form_regions(program: Program) -> Program:
    """Each region lists all its ops' results, until dead code is removed."""
    forward = _Partitioner(program, program.forward, program.results).run()
    backward = _Partitioner(program, program.backward, program.gradients).run()
    return program.with_statements([*forward, *backward])


class _Partitioner:
    """For one direction. An op is pending until it has been placed."""

    def __init__(self, program: Program, statements: list[Statement], returned: Sequence[Value]) -> None:
        self._program = program
        self._statements, self._returned, self._arguments = statements, returned, set(program.arguments)
        self._made_by, self._loaded = producers(program.statements), loaded_tensors(program.statements)
        self._position = {statement: position for position, statement in enumerate(statements)}
        self._by_id = {statement.id: statement for statement in statements}
        self._needs = {statement: self._predecessors(statement) for statement in statements}
        self._companions = from_one_read(statements)
        self._pending = {statement for statement in statements if statement.fusible}
        self._has_calls = len(self._pending) < len(statements)
        self._readers_left = Counter(base for statement in statements for base in self._loads(statement))
        self._readers_left.update(map(self._base, returned))

    def run(self) -> list[Statement]:
        ready_after = self._candidates_by_last_call()
        placed: list[Statement] = []
        candidates, waited = ready_after[-1], 0
        casts = CastBatches(self._program, self._statements)
        for position, call in enumerate(self._statements):
            if call.fusible:
                continue
            due = self._pending_cone(self._needs[call])
            if batch := casts.with_any_of(due, self._pending):
                self._mark_placed(batch)
                placed += self._regions(batch)
                due = self._pending_cone(self._needs[call])
            self._mark_placed(due)
            waited = waited + 1 if candidates else 0
            if self._has_work(due) or waited > _MAX_WAIT:
                due += self._adopt(candidates)
                candidates, waited = [], 0
            placed += [*self._regions(due), call]
            self._mark_placed([call])
            candidates += ready_after[position]
        return placed + self._regions(self._pending)

    def _predecessors(self, statement: Statement) -> list[Statement]:
        makers = (self._made_by.get(value) for value in statement.inputs)
        others = (*makers, *map(self._by_id.get, statement.after))
        return [other for other in others if other is not None and other in self._position]

    def _candidates_by_last_call(self) -> dict[int, list[Statement]]:
        """The ops whose work has to reach memory, by the position of the last call that they wait for, or -1."""
        escaping = {*self._returned, *(value for call in self._statements if not call.fusible for value in call.inputs)}
        waits_for: dict[Statement, int] = {}
        candidates: dict[int, list[Statement]] = defaultdict(list)
        for position, statement in enumerate(self._statements):
            if not statement.fusible:
                waits_for[statement] = position
                continue
            waits_for[statement] = max((waits_for[other] for other in self._needs[statement]), default=-1)
            if statement.written or not escaping.isdisjoint(statement.results):
                candidates[waits_for[statement]].append(statement)
        return candidates

    def _base(self, value: Value) -> Value:
        return self._loaded.get(value, value)

    def _loads(self, statement: Statement) -> list[Value]:
        return [] if is_free(statement) else [self._base(value) for value in statement.inputs]

    def _pending_cone(self, roots: Iterable[Statement], limit: float = math.inf) -> list[Statement]:
        """The pending ops among `roots` and those that they need, or nothing if there are more than `limit`."""
        cone = [root for root in dict.fromkeys(roots) if root in self._pending]
        seen = set(cone)
        for op in cone:
            for other in (*self._needs[op], *self._companions.get(op, ())):
                if other in self._pending and other not in seen:
                    seen.add(other)
                    cone.append(other)
            if len(cone) > limit:
                return []
        return cone

    def _mark_placed(self, statements: list[Statement]) -> None:
        self._pending.difference_update(statements)
        self._readers_left.subtract(base for statement in statements for base in self._loads(statement))

    def _adopt(self, candidates: list[Statement]) -> list[Statement]:
        adopted = []
        for root in sorted(candidates, key=self._position.__getitem__):
            cone = self._pending_cone([root], _MAX_ADOPTED)
            if self._has_work(cone) and self._keeps_memory_down(root, cone):
                self._mark_placed(cone)
                adopted += cone
        return adopted

    def _keeps_memory_down(self, root: Statement, cone: list[Statement]) -> bool:
        """Whether to compute `root` early: it writes in place, reduces a tensor, or frees as much as it needs."""
        if root.written:
            return True
        (result,), inside = root.results, set(cone)
        loads = Counter(base for op in cone for base in self._loads(op) if self._made_by.get(base) not in inside)
        if not loads and may_be_view(root):  # It is a reshape that copies, and takes the place of its base.
            base = self._base(result)
            return base.typical_bytes >= result.typical_bytes and base not in self._arguments
        if any(
            has_kind(op, Kind.REDUCTION, Kind.SELECTION) and typical(op.inputs[0].numel) > typical(result.numel)
            for op in cone
        ):
            return True
        freed = (base for base, count in loads.items() if count == self._readers_left[base])
        return sum(base.typical_bytes for base in freed if base not in self._arguments) >= result.typical_bytes

    def _regions(self, statements: Iterable[Statement]) -> list[Statement]:
        """The ops as one region, unless writes or a second device force more."""
        ops = [op for op in sorted(statements, key=self._position.__getitem__) if isinstance(op, Op)]
        stages: dict[int, int] = {}  # By id. A region holds the ops of one stage on one device.
        devices = {op.id: op.device for op in ops}
        groups: dict[tuple[int, torch.device], list[Op]] = defaultdict(list)
        early = self._views_to_write(ops)
        for op in ops:
            stage = -1 if op in early else 0
            for other in (*(need.id for need in self._needs[op]), *op.apart):
                if other in stages:
                    must_be_later = other in op.apart or devices[other] != op.device
                    stage = max(stage, stages[other] + 1 if must_be_later else stages[other])
            stages[op.id] = stage
            groups[stage, op.device].append(op)
        regions: list[Statement] = []
        for _, group in sorted(groups.items(), key=lambda entry: entry[0][0]):
            # Torch makes a view in less time than a fusion is called in. A function of nothing else is still fused.
            if self._has_work(group) or (not self._has_calls and len(groups) == 1):
                regions.append(Region.of(group, (op.result for op in group)))
            else:
                regions += group
        return regions

    def _views_to_write(self, ops: list[Op]) -> set[Statement]:
        """The targets of writes that only view what exists already. If they come first, a write need not wait."""
        among, ready = set(ops), set[Statement]()
        for op in ops:
            if is_always_view(op) and all(need in ready or need not in among for need in self._needs[op]):
                ready.add(op)
        targets = [view for op in ops for view in map(self._by_id.get, op.apart) if view in ready]
        for view in targets:
            targets += (need for need in self._needs[view] if need in ready)
        return set(targets)

    def _has_work(self, ops: Iterable[Statement]) -> bool:
        return any(not may_be_view(op) or self._is_likely_to_copy(op) for op in ops)

    def _is_likely_to_copy(self, view: Op) -> bool:
        """It asks for a layout, or reshapes what was transposed, sliced or broadcast."""
        if view.is_view or is_always_view(view):
            return False
        if view.name != "reshape":
            return True
        maker = self._made_by.get(view.inputs[0])
        while is_always_view(maker):
            if maker.name == "permute" or not known_equal(maker.result.numel, maker.inputs[0].numel):
                return True
            maker = self._made_by.get(maker.inputs[0])
        return False
