"""Merges equal prims. Thunder's own pass takes 0.0 for -0.0, and knows nothing of mutation."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy

from ...ir.graph import NARROW_FLOATS
from .proxies import dtype_of
from .steps import Joint, Step
from .storage import Storage


def merge_equal_steps(joint: Joint, storage: Storage) -> None:
    # The caller may write to a result, so it needs its own memory. Autograd copies a gradient that it gets twice,
    # but cannot tell that of two views.
    apart = {storage.root(result) for result in joint.forward_results}
    apart |= {storage.root(result) for result in joint.backward_results if storage.root(result) != result.name}
    seen: dict[Hashable, Step] = {}
    widened: dict[str, Proxy] = {}
    merged: dict[str, Proxy] = {}
    kept = []
    for step in joint.steps:
        step.rename(merged)
        if step.claimed and not any(map(storage.is_written, (*step.operands, *step.results))):
            key = step.id, step.backward, *map(_key, step.bsym.flat_args), *(r.type_string() for r in step.results)
            twins = _round_trip(step, widened) or seen.setdefault(key, step).results
            if twins[0] is not step.results[0] and not any(storage.root(result) in apart for result in step.results):
                merged.update((old.name, new) for old, new in zip(step.results, twins, strict=True))
                continue
        kept.append(step)
    joint.steps = kept
    joint.backward_results = [merged.get(result.name, result) for result in joint.backward_results]


def _round_trip(step: Step, widened: dict[str, Proxy]) -> list[Proxy]:
    """What `step` gives back, if it undoes a widening. The gradient of a 16-bit sum is such a pair of casts."""
    if step.id is not PrimIDs.CONVERT_ELEMENT_TYPE:
        return []
    (operand,), (result,) = step.operands, step.results
    if dtype_of(operand) in NARROW_FLOATS and dtype_of(result) == torch.float32:
        widened[result.name] = operand
    original = widened.get(operand.name)
    return [original] if original is not None and original.dtype == result.dtype else []


def _key(value: object) -> Hashable:
    return (value.name,) if isinstance(value, Proxy) else repr(value)
