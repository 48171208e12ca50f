"""A hook on the function by which `thunder.jit` finds a trace and its inputs for each call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from ..executor_list import lists_us
from .registry import Hook

Lookup = Callable[..., Any]  # From a call's arguments to the cache entry, the trace's inputs and the epilogue's.

RELIES_ON = ("__init__.py:jit", "__init__.py:_with_cache_info_ctx")


def on_lookup(decorate: Callable[[Lookup], Lookup]) -> Hook:
    """`decorate` wraps the lookup before it is handed on, so the last such hook ends up nearest to Thunder's own.

    The gate is passed once, when a function is jitted, so the calls of others' functions cost nothing more.
    """

    def with_cache_info(original: Callable[[Lookup], Lookup], look_up: Lookup) -> Lookup:
        return original(update_wrapper(decorate(look_up), look_up))

    return hook_on_lookup(with_cache_info)


def hook_on_lookup(replacement: Callable[..., Lookup]) -> Hook:
    return Hook("thunder:_with_cache_info_ctx", replacement, _belongs_to_our_function)


def _belongs_to_our_function(function: Callable[..., Any]) -> bool:
    """No compilation is under way yet. The lookup's closure is the only way to the function's executors."""
    reference = compile_data_of(function)
    return reference is not None and lists_us(reference().executors_list)


def compile_data_of(look_up: Lookup) -> Any:
    """A weak reference to it, or None for a function that is no lookup."""
    return free_variable(inspect.unwrap(look_up), "weakref_cd")


def body_of(jitted: Any) -> Any:
    """Thunder's closure behind the function that `thunder.jit` returns, or None for any other function."""
    return free_variable(free_variable(jitted, "thunders_call") or jitted, "fn")


def statistics_of(look_up: Lookup) -> Any:
    """A weak reference to the object that holds the function's traces."""
    return free_variable(inspect.unwrap(look_up), "weakref_cs")


def free_variable(function: Any, name: str) -> Any:
    if not inspect.isfunction(function):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None
