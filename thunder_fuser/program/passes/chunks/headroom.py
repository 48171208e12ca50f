"""Makes room for the float32 sum of a weight's gradient, which exists while all of the forward's saved tensors do.

    forward:  h = region(gate, up)                  forward:  h = region(gate, up)
    backward: dw = call product(dy, h)       ->     backward: h2 = region(gate, up)
              dgate, dup = region(gate, up)                   dw = call product(dy, h2)

Rematerialization saves whatever a product reads, since computing it again takes a kernel of its own. Here the largest
such tensors get that kernel, until they have freed what the sum takes beyond a 16-bit gradient.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ...dataflow import producers
from ...ops import is_costly, may_be_view
from ...statements import Call, Op, Product, Program, Region, Statement, Value, new_statement_id
from ...storage import Storage
from ..dead_code import remove_dead_code
from .calls import sum_over_rows

_MAX_READ = 3  # A kernel may read this many bytes for each that it frees.


def make_room_for_sums(program: Program) -> Program:
    wanted = sum(call.results[0].typical_bytes // 2 for call in program.statements if _starts_a_wider_sum(call))
    if not wanted:
        return program
    saved = _Saved(program)
    regions: dict[Value, Region] = {}  # By the root that each makes again.
    copies: dict[Value, Value] = {}
    loaded: set[Value] = set()
    for root in sorted(saved.views, key=lambda value: -value.typical_bytes):
        if wanted <= 0:
            break
        if root in loaded or (region := saved.recomputed(root)) is None:
            continue
        if regions.keys().isdisjoint(reads := set(map(saved.storage.root, region.inputs))):
            regions[root] = region
            copies.update(zip(saved.views[root], region.results, strict=True))
            loaded |= reads
            wanted -= root.typical_bytes

    statements = program.forward
    for statement in program.backward:
        roots = map(saved.storage.root, statement.inputs)
        statements += [regions.pop(root) for root in roots if root in regions]
        statements.append(statement.reading(copies))
    return remove_dead_code(program.with_statements(statements))


def _starts_a_wider_sum(statement: Statement) -> bool:
    is_first = isinstance(statement, Call) and statement.function is sum_over_rows and not statement.writes
    return is_first and statement.results[0].dtype != statement.inputs[0].dtype


class _Saved:
    def __init__(self, program: Program) -> None:
        self.storage, self._made_by = Storage(program), producers(program.flattened())
        self._position = {statement: at for at, statement in enumerate(program.flattened())}
        self._values = set(program.saved())
        self.views: dict[Value, list[Value]] = defaultdict(list)  # The saved values, by their root.
        for value in program.saved():
            self.views[self.storage.root(value)].append(value)
        others = (s for s in program.backward if not (isinstance(s, Product) or may_be_view(s)))
        self._needed_anyway = set(map(self.storage.root, (*program.returned, *(x for s in others for x in s.inputs))))

    def recomputed(self, root: Value) -> Region | None:
        """A region of the backward that makes the root's saved views from other saved values, if that is cheap."""
        if root in self._needed_anyway or not (ops := self._ops_behind(root)):
            return None
        own = {op.result: op.result.like() for op in ops}
        copies = (
            replace(op.reading(own), results=(own[op.result],), backward=True, id=new_statement_id()) for op in ops
        )
        region = Region.of(copies, (own[view] for view in self.views[root]))
        return region if sum(x.typical_bytes for x in region.inputs) <= _MAX_READ * root.typical_bytes else None

    def _ops_behind(self, root: Value) -> list[Op]:
        ops: set[Op] = set()
        pending = list(self.views[root])
        for value in pending:
            if self.storage.is_written(value):
                return []
            if value in self._values and self.storage.root(value) is not root:
                continue
            op = self._made_by.get(value)
            if not (isinstance(op, Op) and op.fusible and op.recomputable) or is_costly(op) or op.device != root.device:
                return []
            if op not in ops:
                ops.add(op)
                pending += op.inputs
        return sorted(ops, key=self._position.__getitem__)
