"""Looks inside a compiled function, whichever way it was compiled."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .frontends.aten import history
from .frontends.aten.internals.contexts import backend_of, contexts_in

if TYPE_CHECKING:
    from .frontends.aten.specialization import Specialization
    from .fusion import Fusion


def fusions(compiled: Any) -> list[Fusion]:
    """The fusions of the last call of `compiled`: the forward's, then the backward's.

    `compiled` is what `torch.compile`, `thunder.jit`, `thunder.compile` or `thunderfx` returned, a module that was
    compiled in place or has parts that were, or a `ThunderCompiler`.
    """
    if (graphs := _graphs_of_backend(compiled)) is None:
        return _thunders_inspection(compiled).fusions(compiled)
    forward = [fusion for graph in graphs for fusion in graph.fusions[: graph.forward_count]]
    return forward + [fusion for graph in graphs for fusion in graph.fusions[graph.forward_count :]]


def why_unfused(compiled: Any) -> list[str]:
    """The reason for each kind of op that `compiled` leaves to torch or to other executors."""
    if (graphs := _graphs_of_backend(compiled)) is None:
        return _thunders_inspection(compiled).why_unfused(compiled)
    if not graphs:
        return ["Dynamo has handed over no graph; TORCH_LOGS=graph_breaks shows what it left to eager"]
    return list(dict.fromkeys(reason for graph in graphs for reason in graph.unfused))


def _graphs_of_backend(compiled: Any) -> list[Specialization] | None:
    backend = getattr(sys.modules.get("thunder_fuser.backend"), "thunder_fuser", None)
    contexts = [context for context in contexts_in(compiled) if backend and backend_of(context) is backend]
    return list(dict.fromkeys(graph for each in contexts for graph in history.last_call(each))) if contexts else None


def _thunders_inspection(compiled: Any) -> ModuleType:
    if "thunder" not in sys.modules:
        raise TypeError(f'this {type(compiled).__name__} was not compiled by Thunder or with backend="thunder_fuser"')
    return import_module(".frontends.thunder.inspection", __package__)
