"""Tensors that share memory: inputs that overlap, and the views that Thunder does not know as such."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from ...shared_memory import written_overlaps
from ..aliases import bases, written_names
from ..executor_list import is_only_fuser
from ..inspection import fusions_in
from ..internals import cache_info
from ..overlap import CACHE_KEY, NO_OVERLAP, is_overlap_checked
from . import lookup
from .lookup import Lookup, on_lookup
from .registry import Hook, Patch

_written_inputs: WeakKeyDictionary[Callable[..., Any], frozenset[int]] = WeakKeyDictionary()  # By prologue.


def _minding_overlap(look_up: Lookup) -> Lookup:
    """A trace's inputs are known only once its prologue has run. If they overlap, the call needs another trace."""

    def look_up_by_overlap(*args: Any, **kwargs: Any) -> Any:
        info = cache_info()
        info[CACHE_KEY] = NO_OVERLAP
        entry, inputs, _ = found = look_up(*args, **kwargs)
        if (written := _written_inputs.get(entry.prologue_fn)) is None:
            written = _written_inputs[entry.prologue_fn] = _written_positions(entry.computation_traces)
        if groups := written and written_overlaps(inputs, written):
            info[CACHE_KEY] = json.dumps(groups)
            return look_up(*args, **kwargs)
        return found

    return look_up_by_overlap


def writes_inputs(prologue: Callable[..., Any]) -> bool:
    """Whether the prologue's trace writes one of its inputs. That is known once a call has found the trace."""
    return bool(_written_inputs.get(prologue))


def _written_positions(traces: Sequence[TraceCtx]) -> frozenset[int]:
    if not any(fusions_in(traces[-1].bound_symbols)):
        return frozenset()
    names = written_names(traces[0].bound_symbols)
    return frozenset(position for position, arg in enumerate(traces[-1].args) if getattr(arg, "name", None) in names)


def _keep_arguments_apart(replace: Callable[..., Any], trace: TraceCtx, groups: list[list[int]]) -> Any:
    """Thunder's own handling is turned off only where ours is seen to have taken its place."""
    return replace(trace, [] if is_only_fuser() and is_overlap_checked() else groups)


def _is_any_view(is_listed_view: Callable[[BoundSymbol], bool], bsym: BoundSymbol) -> bool:
    """Thunder takes a view's first operand for its base."""
    return is_listed_view(bsym) or any(base.name == bsym.flat_proxy_args[0].name for base in bases(bsym).values())


PATCHES = (
    Patch(
        "unlisted_views",
        fault="After a write, a tensor and its views get new names only for a fixed list of view ops, which lacks "
        "`.T`, `.mT` and `narrow`. One name then stands for the old values and the new, and a backward reads the old.",
        remedy="counts every op whose result may be a view",
        hooks=(Hook("thunder.core.update_aliases:_is_view_creation_op", _is_any_view),),
        relies_on=("core/update_aliases.py:insert_alias_updates",),
    ),
    Patch(
        "overlapping_inputs",
        fault="In a trace that writes in place, two arguments on one storage are taken for one tensor, and memory "
        "that parameters, buffers and closures share is not noticed.",
        remedy="checks the inputs of each call that writes one, and keeps a trace for each overlap; beside a second "
        "fusion executor, arguments on one storage are still merged",
        hooks=(
            on_lookup(_minding_overlap),
            Hook("thunder.core.update_aliases:replace_args_with_alias_map", _keep_arguments_apart),
        ),
        relies_on=(
            *lookup.RELIES_ON,
            "core/update_aliases.py:replace_args_with_alias_map",
            "core/update_aliases.py:insert_alias_updates",
        ),
    ),
)
