"""Finds the inputs that share memory with one that a trace writes, so that their reads and writes keep their order.

Thunder looks only at plain tensors among the arguments, and not at parameters, buffers or closures.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import thunder
import torch
from thunder.core import update_aliases
from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx

from .executor_list import is_only_fuser
from .inspection import fusions_in
from .storage import viewed_by, written_by

_KEY = "thunder_fuser_overlap"  # In Thunder's cache info. A trace is used only for the value that it was made with.
_NONE = "[]"
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_written_inputs: WeakKeyDictionary[Callable[..., Any], frozenset[int]] = WeakKeyDictionary()  # By prologue.


def install() -> None:
    with_cache_info, replace = thunder._with_cache_info_ctx, update_aliases.replace_args_with_alias_map
    thunder._with_cache_info_ctx = lambda function: with_cache_info(
        _minding_overlap(function) if function.__name__ == "get_computation_and_inputs" else function
    )
    # Thunder would take any two arguments on one storage for the same tensor.
    update_aliases.replace_args_with_alias_map = lambda trace, known: replace(trace, [] if is_only_fuser() else known)


def overlapping_arguments(trace: TraceCtx) -> list[list[Proxy]]:
    groups = json.loads(thunder._cache_info_ctx.get({}).get(_KEY, _NONE))
    return [[trace.args[position] for position in group] for group in groups]


def _minding_overlap(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """A trace's inputs are known only once its prologue has run. If they overlap, the call needs another trace."""

    def get_computation_and_inputs(*args: Any, **kwargs: Any) -> Any:
        info = thunder._get_cache_info()
        info[_KEY] = _NONE
        entry, inputs, _ = found = look_up(*args, **kwargs)
        if (written := _written_inputs.get(entry.prologue_fn)) is None:
            written = _written_inputs[entry.prologue_fn] = _written_positions(entry.computation_traces)
        if groups := written and [group for group in _overlaps(inputs) if not written.isdisjoint(group)]:
            info[_KEY] = json.dumps(groups)
            return look_up(*args, **kwargs)
        return found

    return get_computation_and_inputs


def _written_positions(traces: Sequence[TraceCtx]) -> frozenset[int]:
    if not any(fusions_in(traces[-1].bound_symbols)):
        return frozenset()
    bsyms = traces[0].bound_symbols
    names = viewed_by((target for bsym in bsyms for target in written_by(bsym)), bsyms)
    return frozenset(position for position, arg in enumerate(traces[-1].args) if getattr(arg, "name", None) in names)


def _overlaps(inputs: Sequence[Any]) -> list[list[int]]:
    """The positions of each run of tensors whose ranges of addresses meet."""
    ranges = sorted(
        (x.data_ptr(), _extent(x), position)
        for position, x in enumerate(inputs)
        if type(x) in _PLAIN and x.layout is torch.strided and x.numel()
    )
    runs: list[list[int]] = []
    end = 0
    for start, extent, position in ranges:
        if start >= end:
            runs.append([])
        runs[-1].append(position)
        end = max(end, start + extent)
    return sorted(sorted(run) for run in runs if len(run) > 1)


def _extent(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize
