"""Lets the caller change a result in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.core.trace import TraceCtx

from ..internals import cache_info, compile_statistics
from ..result_views import detaching, own_views
from .registry import Hook, Patch


def _detaching_own_views(build: Callable[..., Any], trace: TraceCtx, **options: Any) -> Any:
    function, statistics = build(trace, **options), compile_statistics()
    traces = statistics and statistics.last_traces
    if options or not traces or not _is_copy(trace, traces[-1]):
        return function
    has_backward = bool(statistics.last_backward_traces)
    # Without gradients, eager's own view could not be written under autograd either.
    if (has_backward or cache_info()["is_grad_enabled"]) and (positions := own_views(traces)):
        return detaching(function, positions, has_backward)
    return function


def _is_copy(trace: TraceCtx, listed: TraceCtx) -> bool:
    """What Thunder runs is the last trace that it has listed, with another return statement."""
    ours, theirs = ([id(bsym) for bsym in x.bound_symbols[:-1]] for x in (trace, listed))
    return trace.args is listed.args and ours == theirs


PATCHES = (
    Patch(
        "written_results",
        fault="Autograd refuses an in-place op on a result that is a view of an intermediate, as that of `linear` "
        "with three axes is.",
        remedy="returns it as a plain tensor, unless an input or another result shares its memory",
        hooks=(Hook("thunder.core.trace:TraceCtx.python_callable", _detaching_own_views),),
        relies_on=(
            "__init__.py:jit",
            "core/trace.py:TraceCtx",
            "transforms/autodiff.py:split_into_forward_and_backward",
        ),
        essential=False,
    ),
)
