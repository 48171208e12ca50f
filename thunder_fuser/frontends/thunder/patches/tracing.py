"""What Thunder's interpreter notes while it traces: the state of autocast, and the user's line."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import thunder
import torch
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import InterpreterRuntimeCtx
from thunder.core.jit_ext import recursively_proxy
from thunder.core.proxies import TensorProxy
from thunder.core.utils import is_hashable

from ..internals import cache_info
from ..tracing.composite_calls import CALLS
from ..tracing.lookasides import lookasides
from .registry import Hook, Patch

_LIBRARIES = tuple(os.path.join(package.__path__[0], "") for package in (torch, thunder))


def _trace_without_stale_autocast(acquire: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Thunder pushes the autocast state at each call under it, and never pops it."""
    states = get_compile_data().autocast_stack.stack
    while len(states) > cache_info().get("is_autocast_enabled", len(states)):
        states.popleft()
    try:
        return acquire(*args, **kwargs)
    finally:
        states.clear()


def _locate_outside_torch(locate: Callable[..., Any], context: InterpreterRuntimeCtx) -> tuple[str | None, Any]:
    for frame in reversed(context.frame_stack):
        if not frame.code.co_filename.startswith(_LIBRARIES):
            return frame.code.co_filename, frame.positions
    return locate(context)


def _with_our_methods(get_method: Callable[..., Any], context: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    # This is what `%` asks for, and numbers have it under this name.
    if name == "mod" and any(isinstance(operand, TensorProxy) for operand in args):
        return get_method(context, "remainder", *args, **kwargs)
    method = getattr(torch.Tensor, name, None)
    if not context.has_method(name) and method in CALLS:
        return method
    return get_method(context, name, *args, **kwargs)


def _with_proxies_in_lists(find: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The interpreter makes a proxy of a list's tensor once that is read. For its own symbols it reads them all."""
    if is_hashable(function) and function in lookasides():
        sequences = (x for x in (*args, *kwargs.values()) if type(x.value) in (list, tuple))
        recursively_proxy(*(x for x in sequences if any(isinstance(item, torch.Tensor) for item in x.value)))
    return find(function, *args, **kwargs)


PATCHES = (
    Patch(
        "tensors_in_lists",
        fault="Tensors in a list that is an argument, such as the indices of `index_put`, reach us untraced.",
        remedy="traces them first",
        hooks=(Hook("thunder.core.jit_ext:general_jit_lookaside", _with_proxies_in_lists),),
        relies_on=("core/jit_ext.py:general_jit_lookaside",),
    ),
    Patch(
        "missing_methods",
        fault="A tensor lacks `%`, and methods that we have composites for, such as `scatter_reduce_`.",
        remedy="finds them",
        hooks=(Hook("thunder.torch.langctx:TorchCtx.get_method", _with_our_methods),),
        relies_on=("torch/langctx.py:TorchCtx",),
    ),
    Patch(
        "stale_autocast",
        fault="After one call under autocast, gradients and later traces are autocast too.",
        remedy="casts only in calls under it",
        hooks=(Hook("thunder:thunder_general_jit", _trace_without_stale_autocast),),
        relies_on=("__init__.py:jit", "core/utils.py:AutocastStack"),
    ),
    Patch(
        "source_lines",
        fault="A line inside `torch.nn` is taken for the user's, so repros would quote it.",
        remedy="takes the nearest line outside torch",
        hooks=(
            Hook(
                "thunder.core.interpreter:InterpreterRuntimeCtx.get_current_user_source_location", _locate_outside_torch
            ),
        ),
        relies_on=("core/interpreter.py:InterpreterRuntimeCtx",),
        essential=False,
    ),
)
