"""Every change that we make to Thunder. A function that does not list our executor passes through all of them."""

from . import (
    aliasing,
    autograd,
    checkpoints,
    cuda_graphs,
    host_time,
    indexing,
    many_traces,
    module_members,
    observation,
    promotion,
    python_state,
    repeated_calls,
    splitter,
    torch_ops,
    tracing,
    written_gradients,
)
from .registry import Registry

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
        splitter,
        cuda_graphs,
        many_traces,
        observation,
        repeated_calls,
        host_time,  # Last, so that its lookup is the innermost.
    )
    for patch in module.PATCHES
)
