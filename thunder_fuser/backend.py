"""The backend that `torch.compile(model, backend="thunder_fuser")` finds by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from . import debug_options
from .frontends.aten.compiled_graph import CompiledGraph
from .frontends.aten.internals.aot import compile_with_autograd
from .frontends.aten.internals.dynamo_graphs import inline_nested_regions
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
        enabled = debug_options.current().enable
    claims = Claims(cpu="emulator" in enabled, matmul="matmul" in enabled)
    with parsed.scope(), progress.showing("tracing a graph and its backward"):
        inline_nested_regions(module)
        substitute_calls(module, claims)
        return compile_with_autograd(module, example_inputs, partial(CompiledGraph, claims, parsed))
