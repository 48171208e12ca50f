"""Merges equal prims. Thunder's own pass takes 0.0 for -0.0, and knows nothing of mutation."""

from __future__ import annotations

from collections.abc import Hashable

from thunder.core.proxies import Proxy

from .steps import Joint, Step
from .storage import Storage


def merge_equal_steps(joint: Joint, storage: Storage) -> None:
    # Results stay apart: the caller may write to one of them.
    returned = {storage.root(result) for result in (*joint.forward_results, *joint.backward_results)}
    seen: dict[Hashable, Step] = {}
    merged: dict[str, Proxy] = {}
    kept = []
    for step in joint.steps:
        step.rename(merged)
        if step.claimed and not any(map(storage.is_written, (*step.operands, *step.results))):
            key = step.id, step.backward, *map(_key, step.bsym.flat_args), *(r.type_string() for r in step.results)
            twin = seen.setdefault(key, step)
            if twin is not step and not any(storage.root(result) in returned for result in step.results):
                merged.update((old.name, new) for old, new in zip(step.results, twin.results, strict=True))
                continue
        kept.append(step)
    joint.steps = kept


def _key(value: object) -> Hashable:
    return (value.name,) if isinstance(value, Proxy) else repr(value)
