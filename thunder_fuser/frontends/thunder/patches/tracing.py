"""What Thunder's interpreter notes while it traces: the state of autocast, and the user's line."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import thunder
import torch
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import InterpreterRuntimeCtx

from ..internals import cache_info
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


PATCHES = (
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
