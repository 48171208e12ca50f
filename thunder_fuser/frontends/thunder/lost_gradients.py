"""Warns where Thunder's autodiff loses a gradient at an in-place op, and no patch can mend it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from ...program import Call, Op, Program, Statement, Value
from ...program.ops import is_op
from ...program.passes.functionalize import unobservable_writes
from ...program.statements import Source
from ...program.storage import Storage

Locate = Callable[[Source], Source]  # From a line of the traced code to the user's.


def warn_of_lost_gradients(program: Program, detached: Container[Value], locate: Locate) -> None:
    """Thunder's autodiff carries no gradient from a tensor to a write that was made through another view of it.

    `program` is what `functionalize_writes` is about to get, so it still has all its writes. `detached` are the
    results of `detach`. As in eager, a write through one of those gives its base no new history.
    """
    if not program.gradients or not any(statement.written for statement in program.statements):
        return
    memory = Storage(program)
    harmless = unobservable_writes(program, memory)
    storage = Storage(program.with_statements(_unlinked(statement, detached) for statement in program.statements))
    _warn_of_overwritten(program, memory, storage, locate)
    overlapping = {argument for group in program.overlapping for argument in group}
    tracked = {argument for argument in program.arguments if argument.requires_grad}  # And all that depends on those.
    tensors_on: dict[Value, set[Value]] = defaultdict(set)  # The first names on each root.
    for argument in program.arguments:
        tensors_on[storage.root(argument)].add(argument)
    stale: dict[Value, Op] = {}  # By first name, the write that changed a tensor through another view.

    def warn_of_stale(values: Iterable[Value]) -> None:
        for value in values:
            if storage.first_name(value) in stale and value in tracked:
                _warn(stale.pop(storage.first_name(value)), locate)

    for statement in program.forward:
        warn_of_stale(() if is_op(statement, "alias") else statement.inputs)
        is_tracked = not tracked.isdisjoint(statement.inputs)
        for result in statement.results:
            tensors_on[storage.root(result)].add(storage.first_name(result))
            if is_tracked and result.is_float and result not in detached:
                tracked.add(result)
        if is_op(statement, "write") and statement.attrs["differentiable"] and is_tracked and statement not in harmless:
            target, root = storage.first_name(statement.result), storage.root(statement.result)
            if target is root or target in overlapping:
                stale.update(dict.fromkeys(tensors_on[root] - {target}, statement))
            else:
                _warn(statement, locate)
    warn_of_stale(program.results)


def _warn_of_overwritten(program: Program, memory: Storage, histories: Storage, locate: Locate) -> None:
    """After a write through `.data`, eager's backward reads the new values, and ours a copy of the old."""
    saved = set(program.saved())
    holders: dict[Value, set[Value]] = defaultdict(set)  # By a root in memory, the histories of what is saved so far.

    def note(values: Iterable[Value]) -> None:
        for value in saved.intersection(values):
            holders[memory.root(value)].add(histories.root(value))

    note(program.arguments)
    for statement in program.forward:
        if any(holders[memory.root(x)] - {histories.root(x)} for x in statement.written):
            warnings.warn(
                f"The write through `.data` or `detach()`{_place(statement, locate)} changes a tensor that the "
                "backward reads. The gradients use its old values, where eager uses the new ones or raises. "
                "Write after `backward`.",
                RuntimeWarning,
                stacklevel=1,
            )
        note(statement.results)


def _place(statement: Statement, locate: Locate) -> str:
    return " at {}:{}".format(*locate(statement.source)) if statement.source else ""


def _unlinked(statement: Statement, detached: Container[Value]) -> Statement:
    if isinstance(statement, Call) and any(result in detached for result in statement.results):
        return replace(statement, aliases=())
    return statement


def _warn(write: Op, locate: Locate) -> None:
    warnings.warn(
        f"Thunder does not differentiate the in-place op on a view or its base{_place(write, locate)}, so gradients "
        "may be wrong. Assign instead, as in `x[i] = x[i] * y`, or take the view afterwards.",
        RuntimeWarning,
        stacklevel=1,
    )
