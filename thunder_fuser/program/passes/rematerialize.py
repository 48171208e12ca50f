"""Chooses what each region loads from earlier ones and what it computes again, by a minimum cut over bytes.

    forward:  wide = cast(x, float32)             forward:  wide = cast(x, float32)
              y = exp(wide)               ->                y = exp(wide)
    backward: dx = mul(grad, y)                   backward: y2 = exp(cast(x, float32))
                                                            dx = mul(grad, y2)

The backward now saves the 16-bit `x`, which is in memory anyway, and the forward need not store `y`.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeGuard

import networkx

from ...indexing.sizes import known_equal, typical
from ..dataflow import producers, tensors
from ..ops import alias_in_place_of, is_costly, is_free, is_op, may_be_view
from ..statements import Op, Program, Region, Statement, Value
from ..storage import Storage

# The relative costs of a byte.
_READ = 2
_WRITE = 2  # If it is not in memory yet.
_SAVE = 2  # To keep it from the forward until the backward.
_HOLD = 1  # To keep it for longer within one direction.
_READ_TRANSPOSED = 4  # In addition to `_READ`.

# The search passes through this many tensors that are stored anyway. More would walk a residual stream to its start.
_MAX_STORED_DEPTH = 1
_SOURCE, _SINK = "source", "sink"


def rematerialize(program: Program) -> Program:
    """It leaves dead code in the regions whose results are no longer loaded."""
    planner = _Planner(program)
    statements = (*program.forward, *program.backward)
    return program.with_statements(planner.with_recomputed_ops(s) if isinstance(s, Region) else s for s in statements)


class _Planner:
    """It takes the regions in order, and what one decides to load is in memory for all later ones."""

    def __init__(self, program: Program) -> None:
        statements = list(program.flattened())
        self._made_by = producers(statements)
        self._position = {result: at for at, statement in enumerate(statements) for result in statement.results}
        self._of_backward = {*program.cotangents, *(r for s in statements if s.backward for r in s.results)}
        self._stored = {*program.arguments, *program.cotangents}
        self._stored.update(result for call in statements if not call.fusible for result in call.results)
        self._saved: set[Value] = set()
        self._shared_by_results = _shared_by_results(program)
        self._note_loaded(program.results, backward=False)
        self._note_loaded(program.gradients, backward=True)
        for statement in program.statements:
            if not isinstance(statement, Region):
                self._note_loaded(statement.inputs, statement.backward)

    def _maker(self, value: Value, region: Region) -> Statement | None:
        """Nobody sees the strides of what the backward recomputes, so no tensor is saved for their sake."""
        maker = self._made_by.get(value)
        if region.backward and is_op(maker, "lay_out"):
            return replace(alias_in_place_of(maker, maker.inputs[0]), recomputable=maker.recomputable)
        return maker

    def with_recomputed_ops(self, region: Region) -> Region:
        needs = tensors(region.inputs)
        candidates, leaves = self._explore(region, needs)
        to_recompute = self._cut(region, needs, candidates, leaves) if candidates else {}
        reached = list(needs)
        seen = set(needs)
        for value in reached:
            for operand in tensors(to_recompute[value].inputs) if value in to_recompute else ():
                if operand not in seen:
                    seen.add(operand)
                    reached.append(operand)
        self._note_loaded((value for value in reached if value not in to_recompute), region.backward)
        recomputed = sorted((value for value in reached if value in to_recompute), key=self._position.__getitem__)
        return _with_copies(region, [to_recompute[value] for value in recomputed])

    def _note_loaded(self, values: Iterable[Value], backward: bool) -> None:
        """Notes that `values` are in memory, and so are the tensors that they merely rearrange."""
        for value in values:
            while True:
                self._stored.add(value)
                if backward:
                    self._saved.add(value)
                maker = self._made_by.get(value)
                if not may_be_view(maker) or not known_equal(maker.inputs[0].numel, value.numel):
                    break
                value = maker.inputs[0]

    def _explore(self, region: Region, needs: list[Value]) -> tuple[list[Op], list[Value]]:
        """The ops that `region` could recompute, and the tensors that it can only load."""
        under_broadcast: set[Value] = set()
        for op in reversed(region.ops):
            _note_broadcast(op, under_broadcast)
        depth = dict.fromkeys(needs, 0)  # How many stored tensors lie between the region and each value.
        queue: list[tuple[int, int, Value]] = []
        ties = itertools.count()

        def enqueue(value: Value) -> None:
            """Later values come first, so that all of a value's readers are seen before it."""
            heapq.heappush(queue, (-self._position.get(value, -1), next(ties), value))

        for value in needs:
            enqueue(value)
        candidates, leaves = [], []
        while queue:
            *_, value = heapq.heappop(queue)
            maker = self._maker(value, region)
            passed = depth[value] + 1 if value in self._stored and not is_free(maker) else depth[value]
            must_load = passed > _MAX_STORED_DEPTH or (value in self._shared_by_results and not region.backward)
            if must_load or not _can_recompute(maker, region, value in under_broadcast):
                leaves.append(value)
                continue
            candidates.append(maker)
            _note_broadcast(maker, under_broadcast)
            for operand in tensors(maker.inputs):
                if operand not in depth:
                    enqueue(operand)
                depth[operand] = min(passed, depth.get(operand, passed))
        return candidates, leaves

    def _cut(self, region: Region, needs: list[Value], candidates: list[Op], leaves: list[Value]) -> dict[Value, Op]:
        """The ops to recompute, by result. Of equally cheap cuts, networkx gives the one that recomputes least.

        Each value is an edge from "made" to "loaded", and to cut that edge is to load the value. An edge without a
        capacity cannot be cut.
        """
        flow = networkx.DiGraph()
        flow.add_node(_SOURCE)
        for value in leaves:
            flow.add_edge(_SOURCE, (value, "loaded"), capacity=self._load_cost(value, region))
        for op in candidates:
            made, loaded = (op.result, "made"), (op.result, "loaded")
            if may_be_view(op) and op.result not in self._stored:
                flow.add_edge(made, loaded)
            else:
                flow.add_edge(made, loaded, capacity=self._load_cost(op.result, region))
            flow.add_edges_from(((operand, "loaded"), made) for operand in tensors(op.inputs))
        flow.add_edges_from(((value, "loaded"), _SINK) for value in needs)
        _, (_, inside) = networkx.minimum_cut(flow, _SOURCE, _SINK, flow_func=networkx.flow.boykov_kolmogorov)
        return {op.result: op for op in candidates if (op.result, "made") in inside}

    def _load_cost(self, value: Value, region: Region) -> int:
        per_byte = _READ if value in self._stored else _READ + _WRITE
        if region.backward and value not in self._of_backward:
            per_byte += 0 if value in self._saved else _SAVE
        elif value in self._stored:
            per_byte += _HOLD
        if _moves_innermost_axis(self._made_by.get(value)):
            per_byte += _READ_TRANSPOSED
        return per_byte * value.typical_bytes + 1


def _shared_by_results(program: Program) -> set[Value]:
    """The values whose memory two results show. Were one computed again, a write to a result would miss the other."""
    storage = Storage(program)
    results_by_root = Counter(map(storage.root, set(program.results)))
    values = (result for statement in program.flattened() for result in statement.results)
    return {value for value in values if results_by_root[storage.root(value)] > 1}


def _with_copies(region: Region, ops: list[Op]) -> Region:
    """The region, reading its own copy of each of `ops`."""
    if not ops:
        return region
    own = {op.result: op.result.like() for op in ops}
    copies = (
        Op(
            name=op.name,
            operands=op.operands,
            results=(own[op.result],),
            attrs=op.attrs,
            backward=region.backward,
            source=op.source,
        )
        for op in ops
    )
    return Region.of((op.reading(own) for op in (*copies, *region.ops)), region.results)


def _can_recompute(op: Statement | None, region: Region, is_under_broadcast: bool) -> TypeGuard[Op]:
    """Work under a broadcast would be done again for each element that it is broadcast to."""
    if not isinstance(op, Op) or not (op.fusible and op.recomputable) or op.device != region.device:
        return False
    return not is_costly(op) and not _moves_innermost_axis(op) and (is_free(op) or not is_under_broadcast)


def _moves_innermost_axis(op: Statement | None) -> bool:
    """Reading through such an op takes a tile, or else wastes most of each memory transaction."""
    return is_op(op, "permute") and bool(op.attrs["order"]) and op.attrs["order"][-1] != len(op.result.shape) - 1


def _note_broadcast(op: Op, under_broadcast: set[Value]) -> None:
    """Adds the inputs of `op` of which the region reads each element more than once."""
    if is_costly(op):
        return
    expands = op.name == "broadcast" and typical(op.result.numel) > typical(op.operands[0].numel)
    if expands or op.result in under_broadcast:
        under_broadcast.update(op.inputs)
    else:  # A tensor of rank 0 is read everywhere without a broadcast.
        under_broadcast.update(value for value in op.inputs if value.numel == 1 < op.result.numel)
