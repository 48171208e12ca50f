"""Finds the results that are views only of the call's own intermediates, and hands them out as plain tensors.

Autograd refuses a write to a view that a custom function or a `no_grad` block has made. A detached view shares its
base's version, so a write to memory that the backward reads still raises.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.trace import TraceCtx

from .aliases import bases
from .eager_aliases import may_make_view
from .proxies import tensors


def own_views(traces: Sequence[TraceCtx]) -> list[int]:
    """The positions of such results. `traces` are the forms that one computation went through.

    A view of an input or of another result is left as it is, since a write to it would have to reach that history too.
    """
    first, last = traces[0], traces[-1]
    written, run = _results(first), _results(last)
    if len(written) != len(run):  # A transform has changed them.
        return []
    positions = [at for at, x in enumerate(run) if type(x) is TensorProxy and type(written[at]) is TensorProxy]
    names = {at: written[at].name for at in positions}
    first_roots, last_roots = _roots(first), _roots(last)
    alone = _alone(first, first_roots, names) & _alone(last, last_roots, names)
    makers = {x.name: bsym for bsym in reversed(last.bound_symbols) for x in bsym.flat_proxy_outs}

    def may_be_view(at: int) -> bool:
        if names[at] in first_roots or run[at].name in last_roots:
            return True
        maker = makers.get(run[at].name)
        return maker is not None and not maker.sym.is_fusion and may_make_view(maker)

    return [at for at in positions if at in alone and may_be_view(at)]


def detaching(compute: Callable[..., Any], positions: Sequence[int], has_backward: bool) -> Callable[..., Any]:
    """Whether a result is a view may depend on the strides of the call's inputs."""

    @wraps(compute)
    def compute_and_detach(*inputs: Any) -> Any:
        returned = compute(*inputs)
        results = returned[0]["output"] if has_backward else returned
        plain = {id(x): x.detach() for at in positions if (x := results[at])._base is not None}
        if not plain:
            return returned
        if not has_backward:
            return tuple([plain.get(id(x), x) for x in results])
        for key in ("output", "flat_output"):
            returned[0][key] = tuple([plain.get(id(x), x) for x in returned[0][key]])
        return returned

    return compute_and_detach


def _results(trace: TraceCtx) -> Sequence[Any]:
    """Thunder returns them bare, or under a key beside the arguments."""
    returned = trace.bound_symbols[-1].args
    if returned and isinstance(returned[0], dict) and "flat_args" in returned[0]:
        return returned[0]["output"]
    return returned[0] if len(returned) == 1 and isinstance(returned[0], tuple) else returned


def _roots(trace: TraceCtx) -> dict[str, str]:
    """By the name of each tensor that may be a view, the tensor whose history it would share."""
    roots: dict[str, str] = {}
    for bsym in trace.bound_symbols:
        if bsym.sym.name != "detach":
            roots.update((name, roots.get(x.name, x.name)) for name, x in bases(bsym).items() if name != x.name)
    return roots


def _alone(trace: TraceCtx, roots: dict[str, str], names: dict[int, str]) -> set[int]:
    """The results that share their root with no input and no other result. One tensor may be returned twice."""
    results, inputs = _results(trace), {x.name for x in tensors(trace.args)}
    by_root: dict[str, list[int]] = defaultdict(list)
    for at in names:
        by_root[roots.get(results[at].name, results[at].name)].append(at)
    groups = (group for root, group in by_root.items() if root not in inputs)
    return {at for group in groups if len({names[at] for at in group}) == 1 for at in group}
