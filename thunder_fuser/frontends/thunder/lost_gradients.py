"""Warns where Thunder's autodiff loses a gradient at an in-place op, and no patch can mend it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable

from ...program import Op, Program, Value
from ...program.ops import is_op
from ...program.passes.functionalize import unobservable_writes
from ...program.storage import Storage


def warn_of_lost_gradients(program: Program) -> None:
    """Thunder's autodiff carries no gradient from a tensor to a write that was made through another view of it.

    `program` is what `functionalize_writes` is about to get, so it still has all its writes.
    """
    if not program.gradients or not any(statement.written for statement in program.statements):
        return
    storage = Storage(program)
    harmless = unobservable_writes(program, storage)
    overlapping = {argument for group in program.overlapping for argument in group}
    tracked = {argument for argument in program.arguments if argument.requires_grad}  # And all that depends on those.
    tensors_on: dict[Value, set[Value]] = defaultdict(set)  # The first names on each root.
    for argument in program.arguments:
        tensors_on[storage.root(argument)].add(argument)
    stale: dict[Value, Op] = {}  # By first name, the write that changed a tensor through another view.

    def warn_of_stale(values: Iterable[Value]) -> None:
        for value in values:
            if storage.first_name(value) in stale and value in tracked:
                _warn(stale.pop(storage.first_name(value)))

    for statement in program.forward:
        warn_of_stale(() if is_op(statement, "alias") else statement.inputs)
        is_tracked = not tracked.isdisjoint(statement.inputs)
        for result in statement.results:
            tensors_on[storage.root(result)].add(storage.first_name(result))
            if is_tracked and result.is_float:
                tracked.add(result)
        if is_op(statement, "write") and statement.attrs["differentiable"] and is_tracked and statement not in harmless:
            target, root = storage.first_name(statement.result), storage.root(statement.result)
            if target is root or target in overlapping:
                stale.update(dict.fromkeys(tensors_on[root] - {target}, statement))
            else:
                _warn(statement)
    warn_of_stale(program.results)


def _warn(write: Op) -> None:
    place = " at {}:{}".format(*write.source) if write.source else ""
    warnings.warn(
        f"Thunder does not differentiate the in-place op on a view or its base{place}, so gradients may be wrong. "
        "Assign instead, as in `x[i] = x[i] * y`, or take the view afterwards.",
        RuntimeWarning,
        stacklevel=1,
    )
