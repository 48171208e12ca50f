"""Removes the writes that nobody can observe, such as that of `relu(h, inplace=True)` to an intermediate.

    h = call matmul(x, w)           h = call matmul(x, w)
    new = maximum(h, 0)             new = maximum(h, 0)
    h2 = write(new, h)       ->     h2 = alias(new)
    y = exp(h)                      y = exp(h2)

The backward is left as it is, so there `h` now still has its old value.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from ..dataflow import producers
from ..ops import PRESERVED, alias_in_place_of, clone_in_place_of, is_op, is_view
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
        has_strides = len(target.shape) < 2 or _is_derived(source, target, storage, made_by, by_first_operands=True)
        if target.fusible and not has_strides:
            return replace(renamed, name="clone_like", attrs={"layout": PRESERVED}, fusible=True)
        # If something else reads the source, under any name, it must not see later writes to the result.
        in_place_of = alias_in_place_of if reads[storage.first_name(source)] == 1 else clone_in_place_of
        return in_place_of(renamed, renamed.inputs[0])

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
        return are_newer and _is_derived(source, target, storage, made_by)

    return {op for position, op in enumerate(forward) if is_op(op, "write") and is_unobservable(op, position)}


def _is_derived(
    source: Value, target: Value, storage: Storage, made_by: dict[Value, Statement], *, by_first_operands: bool = False
) -> bool:
    """Whether `source` is a new tensor computed from `target`.

    An op's first operand decides its result's strides. So by first operands, `source` has those of `target` too.
    """
    if storage.root(source) is not storage.first_name(source):
        return False
    pending = [source]
    for steps, value in enumerate(pending):
        if steps == _MAX_DERIVATION_STEPS:
            break
        maker = made_by.get(value)
        if maker is None or _may_change_strides(maker):
            continue
        operands = [operand for operand in maker.inputs if operand.is_tensor and operand.shape == target.shape]
        if by_first_operands:
            del operands[1:]
        if any(storage.first_name(operand) is storage.first_name(target) for operand in operands):
            return True
        pending += operands
    return False


def _may_change_strides(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return bool(statement.aliases)
    return is_op(statement, "write") or (is_view(statement) and statement.name != "alias")
