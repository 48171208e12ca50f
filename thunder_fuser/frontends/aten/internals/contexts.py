"""Dynamo's contexts. Each call of `torch.compile` makes one, while equal backends share the compiled graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_WRAPPER = "compile_wrapper"  # The function that Dynamo puts around the user's. Its `self` is the context.


def running_call() -> Any:
    """The local variables of the innermost call of a compiled function, or None. A key that is added to them stays."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != _WRAPPER:
        frame = frame.f_back
    return frame and frame.f_locals


def context_of_call(variables: Any) -> Any:
    return variables["self"]


def around_each_call(context: Any, begin: Callable[[], Callable[[], None]]) -> None:
    """Has each later call of the context's functions call `begin` first, and what that returns last."""
    getattr(context, "enter_exit_hooks", []).append(begin)


def contexts_in(compiled: Any) -> Iterator[Any]:
    """The context of a compiled function or module, and those of a module's parts that were compiled in place."""
    if not isinstance(compiled, torch.nn.Module):
        function = getattr(compiled, "__func__", compiled)
        if (code := getattr(function, "__code__", None)) and code.co_name == _WRAPPER:
            yield function.__closure__[code.co_freevars.index("self")].cell_contents
        return
    for module in compiled.modules():
        if context := vars(module).get("dynamo_ctx"):
            yield context
        else:
            yield from contexts_in(module._compiled_call_impl or module.forward)


def backend_of(context: Any) -> Any:
    """The function that the context hands its graphs to. Dynamo keeps it under several wrappers."""
    backend, inner = context.callback, ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn")
    while found := [vars(backend)[name] for name in inner if name in getattr(backend, "__dict__", ())]:
        backend = found[0]
    return backend
