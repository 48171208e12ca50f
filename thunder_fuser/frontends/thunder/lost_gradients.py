"""Warns where Thunder's autodiff loses a gradient at an in-place op, and no patch can mend it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy

from .proxies import dtype_of, tensors
from .steps import Joint, Step
from .storage import Storage, is_copy


def warn_of_lost_gradients(joint: Joint, storage: Storage, first_names: dict[str, Proxy], pure: set[Step]) -> None:
    """Thunder's autodiff carries no gradient from a tensor to a write that was made through another view of it."""
    if not joint.backward_results or not storage.written:
        return
    wholes = {argument.name for group in joint.overlapping for argument in group}
    tracked: set[str] = set()  # Tensors that depend on an argument that requires grad.
    views: dict[str, set[str]] = defaultdict(set)  # The first names on each storage.
    missed: dict[str, Step] = {}  # The write that came after such a name, through another.

    def first(value: Proxy) -> str:
        return first_names.get(value.name, value).name

    def warn_of_stale(values: Iterable[Proxy]) -> None:
        for value in values:
            if first(value) in missed and value.name in tracked:
                _warn(missed.pop(first(value)))

    for step in takewhile(lambda step: not step.backward, joint.steps):
        warn_of_stale(() if step.id is PrimIDs.SHALLOW_COPY else step.operands)
        is_tracked = any(operand.name in tracked for operand in step.operands)
        for result in tensors(step.results):
            views[storage.root(result)].add(first(result))
            if dtype_of(result).is_floating_point and (is_tracked or result.requires_grad):
                tracked.add(result.name)
        if not is_tracked or not is_copy(step.bsym) or step in pure:
            continue
        _, target, grad_enabled = step.bsym.flat_args
        if grad_enabled and first(target) not in wholes | {storage.root(target)}:
            _warn(step)
        elif grad_enabled:
            missed.update(dict.fromkeys(views[storage.root(target)] - {first(target)}, step))
    warn_of_stale(joint.forward_results)


def _warn(write: Step) -> None:
    place = " at {}:{}".format(*write.source) if write.source else ""
    warnings.warn(
        f"Thunder does not differentiate the in-place op on a view or its base{place}, so gradients may be wrong. "
        "Assign instead, as in `x[i] = x[i] * y`, or take the view afterwards.",
        RuntimeWarning,
        stacklevel=1,
    )
