"""Once two calls in a row have found the same trace, the next that is like them goes straight to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from thunder.core.compile_data import reset_compile_data_and_stats, set_compile_data_and_stats
from thunder.core.trace import get_tracectx

from ....debug_options import debug_entries
from ....runtime import activity
from ...tangents import is_forward_mode
from ..internals import CACHE_INFO
from ..overlap import CACHE_KEY, NO_OVERLAP
from . import lookup
from .aliasing import writes_inputs
from .host_time import global_state, is_checked_by_prologue, minds_shared_storage
from .registry import Hook, Patch

Call = Callable[..., Any]

_jitting = threading.local()


class _Repeated(NamedTuple):
    entry: Any
    state: Hashable
    cache_info: dict[str, Any]


def _note_our_function(original: Callable[[Call], Call], look_up: Call) -> Call:
    data = lookup.compile_data_of(look_up)()
    _jitting.is_ours = is_checked_by_prologue(data) and not minds_shared_storage(data)
    return original(look_up)


def _ends_our_jit(*_: Any, **__: Any) -> bool:
    """`thunder.jit` makes its lookup, and then ends by wrapping the function that it returns."""
    return vars(_jitting).pop("is_ours", False)


def _wrapping(wraps: Callable[[Call], Callable[[Call], Call]], users_function: Call) -> Callable[[Call], Call]:
    return lambda thunders_call: wraps(users_function)(_with_shortcut(thunders_call))


def _with_shortcut(thunders_call: Call) -> Call:
    """`lookup.body_of` finds Thunder's function in the closure of ours by the name `thunders_call`."""
    body = lookup.body_of(thunders_call)
    data_reference, statistics_reference = lookup.compile_data_of(body), lookup.statistics_of(body)
    connect = lookup.free_variable(body, "maybe_connect_to_autograd")

    def the_long_way(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        statistics, state = statistics_reference(), global_state()
        statistics.thunder_fuser_repeated, before, hits = None, statistics.last_prologue, statistics.cache_hits
        result = thunders_call(*args, **kwargs)
        is_repeated = statistics.cache_hits == hits + 1 and statistics.last_prologue is before
        if is_repeated and not writes_inputs(before) and state == global_state():
            data_reference().populate_cache_info(info := {CACHE_KEY: NO_OVERLAP})
            entry = next(entry for entry in statistics.interpreter_cache if entry.prologue_fn is before)
            statistics.thunder_fuser_repeated = _Repeated(entry, state, info)
        return result

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        data, statistics, started = data_reference(), statistics_reference(), perf_counter_ns()
        # Each of these gives work to one of the hooks on Thunder's lookup, or to Thunder itself.
        if activity.observed or is_forward_mode() or get_tracectx() or debug_entries(data.debug_options):
            return thunders_call(*args, **kwargs)
        repeated = statistics.thunder_fuser_repeated
        if repeated is None or not statistics.interpreter_cache or repeated.state != global_state():
            return the_long_way(args, kwargs)
        entry, data.is_grad_enabled = repeated.entry, repeated.cache_info["is_grad_enabled"]
        info_token, data_token = CACHE_INFO.set(repeated.cache_info), set_compile_data_and_stats(data, statistics)
        try:
            unpacked = entry.prologue_fn(*args, **kwargs)
        except Exception:
            unpacked = None
        finally:
            reset_compile_data_and_stats(data_token)
            CACHE_INFO.reset(info_token)
        if unpacked is None or statistics.last_prologue is not entry.prologue_fn:
            return the_long_way(args, kwargs)
        statistics.calls += 1
        statistics.cache_hits += 1
        statistics.last_trace_host_start, statistics.last_trace_host_execution_start = started, perf_counter_ns()
        result = entry.computation_fn(*unpacked[0])
        statistics.last_trace_host_execution_stop = perf_counter_ns()
        result = entry.epilogue_fn(*unpacked[1], *(connect(entry, result) if entry.backward_fn else result))
        torch._C._set_grad_enabled(data.is_grad_enabled)
        statistics.last_trace_host_stop = perf_counter_ns()
        return result

    # It is kept with the traces, so that the function does not keep them alive by itself.
    statistics_reference().thunder_fuser_repeated = None
    return shortcut


PATCHES = (
    Patch(
        "repeated_calls",
        fault="Each call passes through a dozen wrappers, which take longer than a kernel's launch.",
        remedy="runs only the checks, the trace and the epilogue while the calls stay alike",
        hooks=(lookup.hook_on_lookup(_note_our_function), Hook("thunder:wraps", _wrapping, _ends_our_jit)),
        relies_on=lookup.RELIES_ON,
        essential=False,
    ),
)
