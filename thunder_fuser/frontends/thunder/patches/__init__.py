"""Every change that we make to Thunder. A function that does not list our executor passes through all of them."""

from . import (
    aliasing,
    autograd,
    checkpoints,
    cuda_graphs,
    fx_cuts,
    fx_pieces,
    host_time,
    indexing,
    many_traces,
    module_members,
    observation,
    promotion,
    python_state,
    repeated_calls,
    torch_ops,
    tracing,
    written_gradients,
    written_results,
)
from .registry import Registry

# Of two hooks on one function, the later one wraps the earlier.
REGISTRY = Registry(
    patch
    for module in (
        promotion,
        indexing,
        python_state,
        module_members,
        tracing,
        torch_ops,
        aliasing,
        written_gradients,
        autograd,
        checkpoints,
        fx_cuts,
        fx_pieces,
        cuda_graphs,
        many_traces,
        observation,
        repeated_calls,
        host_time,  # After every other `on_lookup`, so that its lookup is the innermost.
        written_results,  # It wraps the whole launcher.
    )
    for patch in module.PATCHES
)
