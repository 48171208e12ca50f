"""The backend that `torch.compile(model, backend="thunder_fuser")` finds by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from .frontends.aten import graph_store
from .frontends.aten.internals.dynamo_graphs import inline_nested_regions
from .frontends.aten.internals.merged_arguments import guard_of_merged_arguments
from .frontends.aten.options import BackendOptions
from .frontends.aten.substitutes.rewrite import substitute_calls
from .frontends.aten.values import Claims
from .runtime import progress


def thunder_fuser(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph of Dynamo's. A newer torch passes on the `name` of a region, which we have no use for."""
    parsed = BackendOptions(mode, options)
    with parsed.scope():
        claims = Claims.current()
    with parsed.scope(), progress.showing("tracing a graph and its backward"):
        guarded = guard_of_merged_arguments(module, example_inputs)
        inline_nested_regions(module)
        # The key comes first, since the substitutes have numbers that mean nothing in another process.
        key = graph_store.key_for(module, example_inputs, parsed)
        substitute_calls(module, claims)
        return guarded(graph_store.load_or_trace(key, module, example_inputs, claims, parsed))
