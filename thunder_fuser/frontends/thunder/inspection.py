"""Looks inside a compiled function, whichever way it was compiled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import thunder
from thunder.common import CompileStats
from thunder.core.symbol import BoundSymbol
from thunder.extend import resolve_executors

from ..aten.internals.contexts import backend_of, contexts_in
from . import refusals, split_reasons
from .executor_list import NAME, lists_us
from .internals import callables_of

if TYPE_CHECKING:
    from ...fusion import Fusion


def fusions(compiled: Any) -> list[Fusion]:
    """The fusions of the last call of `compiled`: the forward's, then the backward's.

    `compiled` comes from `thunder.jit`, `thunder.compile` or `thunderfx`, or from `torch.compile` with a
    `ThunderCompiler`, or is that backend, or a module that it compiled in place.
    """
    all_stats = [thunder.compile_stats(piece) for piece in _pieces(compiled)]
    traces = [stats.last_traces[-1] for stats in all_stats if stats.last_traces]
    traces += [trace for stats in all_stats for trace in _last_backward(stats)]
    return [fusion for trace in traces for fusion in fusions_in(trace.bound_symbols)]


def why_unfused(compiled: Any) -> list[str]:
    """Each piece that thunderfx gave to Inductor and why, then the reason for each kind of op that others execute."""
    all_data = [thunder.compile_data(piece) for piece in _pieces(compiled)]
    backends = _backends(compiled) if thunder.compile_stats(compiled) is None else []
    executors = [resolve_executors(each.thunder_options.get("executors")) for each in backends]
    if not any(map(lists_us, executors or [all_data[0].executors_list])):
        return ["fuser_ex is not among the executors"]
    graphs = [info for each in backends for info in each.subgraph_infos]
    if backends and not graphs:
        return ["dynamo has captured no graph: the function has not been called, or all of it ran eagerly"]
    pieces = split_reasons.pieces_left_out(graphs)
    return [*pieces, *dict.fromkeys(reason for data in all_data for reason in refusals.noted(data))]


def _last_backward(stats: CompileStats) -> list[Any]:
    # On a cache hit Thunder updates `last_traces`, but leaves the backward of the last compilation.
    entry = next((entry for entry in stats.interpreter_cache if entry.computation_traces is stats.last_traces), None)
    return list((entry.backward_traces if entry else stats.last_backward_traces) or ())[-1:]


def fusions_in(bsyms: Iterable[BoundSymbol]) -> Iterator[Fusion]:
    for bsym in bsyms:
        if getattr(bsym.sym.executor, "name", None) == NAME:
            yield callables_of(bsym)[bsym.sym.name]
        elif bsym.sym.is_fusion:  # Such as a CUDA graph.
            yield from fusions_in(bsym.subsymbols)


def _pieces(compiled: Any) -> list[Any]:
    """The results of `thunder.jit` that make up `compiled`."""
    if thunder.compile_stats(compiled) is not None:
        return [compiled]
    if not (backends := _backends(compiled)):
        raise TypeError(f"this {type(compiled).__name__} was not compiled by Thunder")
    return [piece for each in backends for info in each.subgraph_infos for piece in info.thunder_compiled_fns]


def _backends(compiled: Any) -> list[Any]:
    """Each ThunderCompiler behind `compiled`. The parts of a module that were compiled in place may have their own."""
    candidates = [getattr(compiled, "_backend", compiled), *map(backend_of, contexts_in(compiled))]
    return list({id(each): each for each in candidates if hasattr(each, "subgraph_infos")}.values())
