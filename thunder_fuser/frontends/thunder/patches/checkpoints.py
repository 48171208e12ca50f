"""Thunder repeats a checkpoint's ops in the backward, and does not restore the generator for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol, BoundSymbolTag
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from ..claims import refusal
from ..executor_list import earlier_executors
from ..internals import is_known_to_another, may_draw
from ..operators import is_own_symbol
from .registry import Hook, Patch


def _save_draws(differentiate: Callable[..., TraceCtx], trace: TraceCtx, /, *args: Any, **kwargs: Any) -> TraceCtx:
    earlier = list(earlier_executors())
    for bsym in trace.bound_symbols:
        is_recomputed = any(ProxyTag.RECOMPUTE_IN_BACKWARD in x.tags for x in bsym.flat_proxy_outs)
        # Our own draws have an identity, by which a repetition gets the same numbers.
        if is_recomputed and not is_own_symbol(bsym) and may_draw(bsym) and (_is_taken(bsym, earlier) or refusal(bsym)):
            _save(bsym)
    return differentiate(trace, *args, **kwargs)


def _is_taken(bsym: BoundSymbol, executors: Sequence[Executor]) -> bool:
    parts = filter(may_draw, bsym.subsymbols)
    return is_known_to_another(bsym.sym, executors) or any(_is_taken(part, executors) for part in parts)


def _save(bsym: BoundSymbol) -> None:
    bsym.tags.discard(BoundSymbolTag.RECOMPUTE_IN_BACKWARD)
    for result in bsym.flat_proxy_outs:
        result.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    for part in bsym.subsymbols:
        _save(part)


PATCHES = (
    Patch(
        "checkpointed_draws",
        fault="In a checkpoint, a random op that torch or another executor runs draws other numbers for the backward.",
        remedy="has the forward save what that op makes",
        hooks=(Hook("thunder.transforms.autodiff:grad_transform_on_trace", _save_draws),),
        relies_on=("transforms/autodiff.py:grad_transform_on_trace",),
    ),
)
