"""Removes the writes that nobody can observe, such as that of `relu(h, inplace=True)` to an intermediate.

    h = call matmul(x, w)           h = call matmul(x, w)
    new = maximum(h, 0)             new = maximum(h, 0)
    h2 = write(new, h)       ->     h2 = alias(new)
    y = exp(h)                      y = exp(h2)

The backward is left as it is, so there `h` now still has its old value.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import replace

from ...ir import Kind
from ..dataflow import producers
from ..ops import PRESERVED, alias_in_place_of, clone_in_place_of, has_kind, is_op, may_be_view
from ..statements import Call, Op, Program, Statement, Value
from ..storage import Storage

_MAX_DERIVATION_STEPS = 32  # How far back the arithmetic of an in-place op can reach.


def functionalize_writes(program: Program) -> Program:
    storage = Storage(program)
    removable = unobservable_writes(program, storage)
    if not removable:
        return program
    made_by = producers(program.forward)
    operands = (value for statement in program.forward if not is_op(statement, "alias") for value in statement.inputs)
    reads = Counter(map(storage.first_name, (*operands, *program.results)))
    newest: dict[Value, Value] = {}  # By first name, for the tensors that have lost a write.

    def newest_names(values: tuple[Value, ...]) -> dict[Value, Value]:
        return {value: newest.get(storage.first_name(value), value) for value in values}

    def stand_in(original: Op, renamed: Op) -> Op:
        source, target = original.inputs
        # If something else reads the source, under any name, it must not see later writes to the result.
        needs_copy = reads[storage.first_name(source)] > 1
        if len(target.shape) < 2 or _has_strides_of(source, target, storage, made_by):
            return (clone_in_place_of if needs_copy else alias_in_place_of)(renamed, renamed.inputs[0])
        # The result of a call is in memory already. Outside a kernel, `lay_out` copies it only if the strides differ.
        fusible = target.fusible and (needs_copy or made_by[storage.first_name(source)].fusible)
        name = "clone_like" if needs_copy else "lay_out"
        return replace(renamed, name=name, attrs={"layout": PRESERVED}, fusible=fusible)

    statements = []
    for original in program.forward:
        statement = original.reading(newest_names(original.inputs))
        if is_op(statement, "write"):
            tensor = storage.first_name(statement.result)
            if is_op(original, "write") and original in removable:
                statement = stand_in(original, statement)
            if original in removable or tensor in newest:
                newest[tensor] = statement.result
        statements.append(statement)
    results = newest_names(program.results)
    return replace(
        program, statements=(*statements, *program.backward), results=tuple(results[value] for value in program.results)
    )


def unobservable_writes(program: Program, storage: Storage) -> set[Op]:
    """The forward's writes to an intermediate whose memory no older view shows afterwards."""
    if not storage.written:
        return set()
    forward = program.forward
    made_by = producers(forward)
    born = {result: position for position, statement in enumerate(forward) for result in statement.results}
    last_reads: dict[Value, dict[Value, int]] = defaultdict(dict)  # By root, and then by first name.
    for position, statement in enumerate(forward):
        for value in () if is_op(statement, "alias") else statement.inputs:
            last_reads[storage.root(value)][storage.first_name(value)] = position
    for result in program.results:
        last_reads[storage.root(result)][storage.first_name(result)] = len(forward)

    def is_unobservable(write: Op, position: int) -> bool:
        source, target = write.inputs
        root = storage.root(target)
        if root not in made_by or (source.shape, source.dtype) != (target.shape, target.dtype):
            return False
        if target.numel != root.numel:  # A new tensor would not have the strides of a slice.
            return False
        read_later = (tensor for tensor, last in last_reads[root].items() if last > position)
        are_newer = all(tensor is storage.first_name(target) or born[tensor] > position for tensor in read_later)
        return are_newer and _is_computed_from(source, target, storage, made_by)

    return {op for position, op in enumerate(forward) if is_op(op, "write") and is_unobservable(op, position)}


def _is_computed_from(source: Value, target: Value, storage: Storage, made_by: dict[Value, Statement]) -> bool:
    """Whether `source` is a new tensor that is computed from `target`, as that of an in-place op is."""
    if storage.root(source) is not storage.first_name(source):
        return False
    pending = [source]
    for value in itertools.islice(pending, _MAX_DERIVATION_STEPS):
        if (maker := made_by.get(value)) is None or _returns_view(maker):
            continue
        operands = _of_shape(maker, target)
        if any(storage.first_name(operand) is storage.first_name(target) for operand in operands):
            return True
        pending += operands
    return False


def _has_strides_of(source: Value, target: Value, storage: Storage, made_by: dict[Value, Statement]) -> bool:
    """The first operand of an elementwise op decides the strides of its result."""
    while storage.first_name(source) is not storage.first_name(target):
        maker = made_by.get(source)
        if not (has_kind(maker, Kind.ELEMENTWISE) or is_op(maker, "alias")) or not _of_shape(maker, target):
            return False
        source = _of_shape(maker, target)[0]
    return True


def _of_shape(statement: Statement, like: Value) -> list[Value]:
    return [operand for operand in statement.inputs if operand.is_tensor and operand.shape == like.shape]


def _returns_view(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return bool(statement.aliases)
    return is_op(statement, "write") or (may_be_view(statement) and statement.name != "alias")
