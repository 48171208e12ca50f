"""What a call costs on the host once its trace exists."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from time import perf_counter_ns
from typing import Any

import torch
from thunder.core.compile_data import get_compile_data, reset_compile_data_and_stats, set_compile_data_and_stats
from thunder.core.options import CACHE_OPTIONS
from thunder.core.trace import TraceCtx
from thunder.distributed import get_skip_data_parallel_grad_sync
from torch import Tensor

from ..executor_list import is_only_fuser
from ..internals import cache_info, unpacks_arguments
from . import lookup
from .lookup import Lookup, on_lookup
from .registry import Hook, Patch

_LEAVES = frozenset((Tensor, torch.nn.Parameter, int, float, bool, str, type(None)))
_device_named = cache(torch.device)


def _with_quick_hits(look_up: Lookup) -> Lookup:
    """It does what Thunder's lookup does for a hit, and leaves each miss to that."""
    data_reference, statistics_reference = lookup.compile_data_of(look_up), lookup.statistics_of(look_up)
    if not is_checked_by_prologue(data_reference()) or inspect.unwrap(look_up) is not look_up:
        return lambda *args, **kwargs: look_up(*args, **kwargs)  # A hit must not skip another patch's hook.
    known: dict[Hashable, dict[str, Any]] = {}
    minds_storage = minds_shared_storage(data_reference())

    def look_up_hit(*args: Any, **kwargs: Any) -> Any:
        data, statistics = data_reference(), statistics_reference()
        if not statistics.interpreter_cache:
            return look_up(*args, **kwargs)
        if minds_storage and (kwargs or _may_share_storage(args)):
            data.populate_cache_info(cache_info(), *args, **kwargs)
        else:
            if (info := known.get(state := global_state())) is None:
                data.populate_cache_info(info := {})
                known[state] = info
            cache_info().update(info)
            data.is_grad_enabled = info["is_grad_enabled"]
        statistics.last_trace_cache_start = perf_counter_ns()
        token = set_compile_data_and_stats(data, statistics)
        try:
            for entry in reversed(statistics.interpreter_cache):
                try:
                    inputs, for_epilogue = entry.prologue_fn(*args, **kwargs)
                except Exception:
                    continue
                _note_hit(statistics, entry)
                return entry, inputs, for_epilogue
        finally:
            reset_compile_data_and_stats(token)
        return look_up(*args, **kwargs)

    return look_up_hit


def is_checked_by_prologue(data: Any) -> bool:
    return data.cache_option in (CACHE_OPTIONS.CONSTANT_VALUES, CACHE_OPTIONS.SYMBOLIC_VALUES)


def minds_shared_storage(data: Any) -> bool:
    """Where we are the only fusion executor, a trace is the same whatever Thunder finds: see `aliasing.py`."""
    return not is_only_fuser(data.executors_list)


def _may_share_storage(args: Sequence[Any]) -> bool:
    """Whether Thunder may find two arguments on one storage. Its check leaves parameters out."""
    if not _LEAVES.issuperset(map(type, args)):
        return True
    if len(args) < 2:
        return False
    addresses = [x.untyped_storage().data_ptr() for x in args if type(x) is Tensor and x.layout is torch.strided]
    return len(set(addresses)) < len(addresses)


def global_state() -> Hashable:
    """All that Thunder's cache info depends on, beside the arguments."""
    autocast = torch._C._is_any_autocast_enabled() and tuple(
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    )
    device = torch._C._len_torch_function_stack() and torch.get_default_device()
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, device, get_skip_data_parallel_grad_sync()


def _note_hit(statistics: Any, entry: Any) -> None:
    statistics.cache_hits += 1
    statistics.last_traces, statistics.last_prologue_traces = entry.computation_traces, entry.prologue_traces
    statistics.last_prologue = entry.prologue_fn
    statistics.last_interpreted_instructions = statistics.last_interpreter_log = None
    statistics.last_prologue_transformation_start = statistics.last_prologue_transformation_stop = 0
    statistics.last_computation_transformation_start = statistics.last_computation_transformation_stop = 0


def _with_less_overhead(build: Callable[..., Any], trace: TraceCtx, **options: Any) -> Any:
    function, name = build(trace, **options), trace.siginfo().name
    if name == "prologue":
        names = inspect.unwrap(function).__globals__
        names.update({check: quicker(names[check]) for check, quicker in _QUICKER_CHECKS.items() if check in names})
    elif name == "epilogue" and all(map(unpacks_arguments, trace.bound_symbols[:-1])):
        return inspect.unwrap(function)  # It only arranges the results, which neither autograd nor autocast affects.
    return function


def _tensor_check(check: Callable[..., None]) -> Callable[..., None]:
    def check_tensor(x: Any, shape: Any, device: str, dtype: torch.dtype, requires_grad: bool) -> None:
        is_alike = isinstance(x, Tensor) and x.dtype is dtype and x.requires_grad is requires_grad and x.shape == shape
        if not is_alike or x.device != _device_named(device):
            check(x, shape, device, dtype, requires_grad)

    return check_tensor


def _value_check(check: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, traced: (type(value) is type(traced) and value == traced) or check(value, traced)


# Each passes the usual case at once, and asks Thunder's check about any other.
_QUICKER_CHECKS = {
    "check_tensor_metadata": _tensor_check,
    **dict.fromkeys(("check_number_type_and_value", "check_string_value", "check_literal_like"), _value_check),
}


def _with_whole_launcher(build: Callable[..., Any], trace: TraceCtx, **options: Any) -> Any:
    function, data = build(trace, **options), get_compile_data()
    if options or data is None or trace.siginfo().name not in ("computation", "backward_fn"):
        return function
    from ..execution import whole_trace  # With it comes the runtime, which an import need not wait for.

    if not whole_trace.can_launch_whole(trace):
        return function
    return whole_trace.launching_whole(trace, function, data.debug_options)


_PYTHON_CALLABLE = "thunder.core.trace:TraceCtx.python_callable"

PATCHES = (
    Patch(
        "whole_launcher",
        fault="A trace calls its fusions one by one, so each checks its arguments again, and each view is a tensor.",
        remedy="runs a trace that is called again through one launcher, unless another executor has a part in it",
        hooks=(Hook(_PYTHON_CALLABLE, _with_whole_launcher),),
        relies_on=("core/trace.py:TraceCtx", "executors/torchex.py:no_autocast"),
        essential=False,
    ),
    Patch(
        "quick_hits",
        fault="Finding and checking a call's trace takes several times as long as launching a kernel.",
        remedy="remembers what it found out about torch's global state, and passes the usual arguments sooner",
        hooks=(on_lookup(_with_quick_hits), Hook(_PYTHON_CALLABLE, _with_less_overhead)),
        relies_on=(*lookup.RELIES_ON, "core/trace.py:TraceCtx"),
        essential=False,
    ),
)
