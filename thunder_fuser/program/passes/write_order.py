"""Notes the order that writes impose beyond the data flow, so that later passes can move statements.

    v = reshape(x)              v = reshape(x)
    y = exp(v)                  y = exp(v)              # not recomputable
    x2 = write(z, x)     ->     x2 = write(z, x)        # after v, y
    w = sin(v)                  w = sin(v)              # after x2; apart from x2

A region reads its inputs as they were before it ran. So it can hold a write and a later read of that memory only where
the read goes through the write's own result. For the same reason the target of a write has to come from outside.

A scatter that is written to its own base happens in place only if its region reads nothing else of that memory.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..dataflow import producers
from ..ops import is_always_view, is_op, may_be_view
from ..statements import Program, Statement, Value
from ..storage import Storage


def order_writes(program: Program) -> Program:
    storage = Storage(program)
    if not storage.written:
        return program
    hazards = _Hazards(program, storage)
    for statement in program.statements:
        for value in filter(storage.is_written, statement.inputs):
            hazards.note_read(statement, value)
        for target in statement.written:
            hazards.note_write(statement, target)
    return program.with_statements(map(hazards.annotated, program.statements))


class _Hazards:
    def __init__(self, program: Program, storage: Storage) -> None:
        self._storage, self._made_by = storage, producers(program.statements)
        self._after: dict[Statement, list[int]] = defaultdict(list)
        self._apart: dict[Statement, list[int]] = defaultdict(list)
        self._not_recomputable: set[Statement] = set()
        self._last_write: dict[Value, Statement] = {}  # By root.
        self._readers: dict[Value, list[Statement]] = defaultdict(list)  # By root, since its last write.
        self._seen_through: dict[Value, Statement] = {}  # The write whose result a value is, or is a view of.

    def note_read(self, reader: Statement, value: Value) -> None:
        root = self._storage.root(value)
        self._readers[root].append(reader)
        if (write := self._last_write.get(root)) is None:
            return
        self._after[reader].append(write.id)
        may_copy = may_be_view(reader) and not is_always_view(reader) and value is reader.inputs[0]
        if self._seen_through.get(value) is not write or may_copy:
            self._apart[reader].append(write.id)
        elif is_always_view(reader):
            self._seen_through[reader.result] = write

    def note_write(self, write: Statement, target: Value) -> None:
        root = self._storage.root(target)
        readers = self._readers.pop(root, [])
        self._not_recomputable.update(readers)
        self._after[write] += (reader.id for reader in readers if reader is not write)
        for value in (root, target):
            if (maker := self._made_by.get(value)) and not is_op(maker, "write"):
                self._not_recomputable.add(maker)
                self._apart[write].append(maker.id)
        self._last_write[root] = write
        if not is_op(write, "write"):
            return
        if is_op(scatter := self._made_by.get(write.inputs[0]), "scatter") and _is_in_place(scatter, write, readers):
            earlier = [reader for reader in readers[:-2] if reader is not scatter]  # They end in it and the write.
            self._after[scatter] += (reader.id for reader in earlier)
            self._apart[scatter] += (reader.id for reader in earlier if not may_be_view(reader))
            self._apart[scatter] += self._apart[write]
        else:
            self._seen_through[write.result] = write

    def annotated(self, statement: Statement) -> Statement:
        after, apart = tuple(self._after.get(statement, ())), tuple(self._apart.get(statement, ()))
        if not after and not apart and statement not in self._not_recomputable:
            return statement
        recomputable = statement.recomputable and statement not in self._not_recomputable
        return replace(statement, after=after, apart=apart, recomputable=recomputable)


def _is_in_place(scatter: Statement, write: Statement, readers: list[Statement]) -> bool:
    return scatter.inputs[0] is write.inputs[1] and readers[-2:] == [scatter, write]
