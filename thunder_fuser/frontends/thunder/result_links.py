"""What autograd would know of a compiled call in eager: which results require grad, and which inputs each leads to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from thunder.core.prims import PrimIDs
from thunder.core.proxies import FutureTensorProxy, TensorProxy
from thunder.core.pytree import tree_flatten_with_dataclass
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from .ending import Ending
from .gradient_flow import GradientFlow
from .proxies import tensors
from .torch_symbols import Role, role_of

# It marks a sum with a term that reads no cotangent, as when an `autograd.Function` gives an auxiliary loss a gradient.
_NO_RESULT = -1


class ResultLinks(NamedTuple):
    constants: tuple[int, ...] = ()  # The positions of the results that do not require grad.
    # By an argument's position, the results whose cotangents make its gradient. Without any of them it is None.
    feeders: tuple[tuple[int, frozenset[int]], ...] = ()
    has_unreached: bool = False  # An argument has no such result at all.


def result_links(traces: Sequence[TraceCtx], executors: Sequence[Executor]) -> ResultLinks:
    """`traces` are the forms that one computation went through. Both answers err towards a gradient of zeros."""
    at = next((at for at, trace in enumerate(traces) if Ending(trace.bound_symbols[-1], trace).is_joint), None)
    if not at:  # No trace is joint, or no forward comes before it.
        return ResultLinks()
    forward, joint = traces[at - 1], traces[at]
    fields = joint.bound_symbols[-1].args[0]
    results = tree_flatten_with_dataclass(fields["fw_flat_out"])[0]
    made_from: dict[str, frozenset[int]] = {}
    for bsym in joint.bound_symbols:
        if any(isinstance(x, FutureTensorProxy) for x in bsym.flat_outs):  # Another rank may have a gradient to add.
            return ResultLinks()
        if bsym.sym.id is PrimIDs.GET_GRAD:
            found = frozenset(at for at, x in enumerate(results) if getattr(x, "name", None) == bsym.args[0].name)
        else:
            found = frozenset().union(*(made_from.get(x.name, ()) for x in bsym.flat_proxy_args))
            is_sum = bsym.sym.name in ("add", "cat") or role_of(bsym.sym) is Role.BACKWARD
            if found and is_sum and any(x.name not in made_from for x in tensors(bsym.flat_args)):
                found |= {_NO_RESULT}
        made_from.update((x.name, found) for x in bsym.flat_proxy_outs if found)
    gradients = {at: g.name for at, g in enumerate(fields["output"]) if g is not None}
    feeders = {at: made_from[name] for at, name in gradients.items() if name in made_from}
    every = frozenset().union(*feeders.values()) - {_NO_RESULT}
    feeders = {at: every if _NO_RESULT in found else found for at, found in feeders.items()}
    # Even one result may get no cotangent, from a later call that has no gradient for it.
    if len(results) < 2 and len(feeders) == len(gradients):
        return ResultLinks((), tuple(feeders.items()))

    *body, ending = forward.bound_symbols
    sources = {x.name: number for number, x in enumerate(tensors(forward.args)) if x.requires_grad}
    flow = GradientFlow(sources, body, executors, keeps_overwritten=True)
    returned = tree_flatten_with_dataclass(ending.args[0]["output"])[0]
    reached = {at: flow.of([x]) for at, x in enumerate(returned) if isinstance(x, TensorProxy)}
    # A gradient that reads no cotangent is zero. Eager has such a one for `floor`, but Thunder also makes one for each
    # tensor that a write gives a new name, even beyond a `detach`.
    for at in gradients.keys() - feeders.keys():
        if (source := sources.get(fields["flat_args"][at].name)) is not None:
            feeders[at] = frozenset(result for result, found in reached.items() if source in found)
    fed = frozenset().union(*feeders.values())
    constants = tuple(at for at, found in reached.items() if at not in fed and not found)
    return ResultLinks(constants, tuple(feeders.items()), not all(feeders.values()))
