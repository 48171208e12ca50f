"""Thunder gives a tensor a new name at each in-place op, and its gradient can get lost on the way.

This mends the cases that can be mended, and warns of the others.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import takewhile
from typing import Any

import thunder
from thunder.core import prims, update_aliases
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx

from .executor_list import is_only_fuser
from .proxies import dtype_of, tensors
from .steps import Joint, Step, renamed
from .storage import Storage, is_copy


def install() -> None:
    thunder.insert_alias_updates = _keeping_gradients(thunder.insert_alias_updates)


def _keeping_gradients(insert: Callable[..., TraceCtx]) -> Callable[..., TraceCtx]:
    @wraps(insert)
    def insert_alias_updates(trace: TraceCtx, *args: Any) -> TraceCtx:
        updated = insert(trace, *args)
        given = trace.bound_symbols[-1].args[0]
        has_gradients = any(x.requires_grad for x in tensors(trace.args)) and any(map(_is_tracked, given["output"]))
        if updated is not trace and has_gradients and is_only_fuser():
            with tracectx(updated):
                *body, ending = _across_untracked_writes(updated.bound_symbols)
                updated.bound_symbols = [*body, *_ending(ending, given["flat_args"])]
        return updated

    return insert_alias_updates


def _is_tracked(value: object) -> bool:
    is_float = isinstance(value, TensorProxy) and dtype_of(value).is_floating_point
    return is_float and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in value.tags  # type: ignore[attr-defined]


def _across_untracked_writes(bsyms: list[BoundSymbol]) -> list[BoundSymbol]:
    """A write under `no_grad` changes a tensor's values, but later uses still add to that tensor's gradient."""
    names: dict[str, Proxy] = {}
    mended = []
    for original in bsyms:
        mended.append(bsym := renamed(original, names))
        if not update_aliases._is_inplace_op(bsym) or not isinstance(bsym.output, TensorProxy):
            continue
        target = bsym.flat_proxy_args[0]
        if _is_tracked(target) and not _is_tracked(bsym.output):
            # The first result takes the target's gradient. The second operand only keeps the write ahead of it.
            results = TensorProxy(like=target), TensorProxy(like=target)
            mended.append(prims.update_aliases.bind((target, bsym.output), output=results))
            names[bsym.output.name] = results[0]
    return mended


def _ending(ending: BoundSymbol, arguments: list[Any]) -> list[BoundSymbol]:
    """Each result has a name of its own, for its cotangent, and each argument its first name, for its gradient."""
    fields, seen, bsyms = dict(ending.args[0]), set(), []

    def apart(result: Any) -> Any:
        if _is_tracked(result) and result.name in seen:
            bsyms.append(prims.shallow_copy.bind(result, output=TensorProxy(like=result)))
            return bsyms[-1].output
        seen.add(getattr(result, "name", None))
        return result

    fields["output"] = tree_map(apart, fields["output"])
    flat_args, latest_names = list(fields["flat_args"]), []
    for position, (first, latest) in enumerate(zip(arguments, flat_args, strict=True)):
        if isinstance(first, TensorProxy) and first.requires_grad and first.name != latest.name:
            # The latest name stays in the list, since that is what keeps the writes. It gets no gradient there.
            bsyms.append(prims.shallow_copy.bind(latest, output=TensorProxy(like=latest, requires_grad=False)))
            flat_args[position] = first
            latest_names.append(bsyms[-1].output)
    fields["flat_args"] = flat_args + latest_names
    return [*bsyms, ending.from_bsym(args=(fields,))]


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
