"""Thunder's `CUDAGraphTransform`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag, get_tracectx
from thunder.executors.data_dependent_partition import consecutive_fusion

from ..aliases import written_names
from ..execution.cuda_graphs import GraphedRegion
from ..execution.unused_cotangents import are_used
from ..internals import callables_of
from ..operators import call_symbol
from ..proxies import device_of, tensors
from .registry import Hook, Patch


def _find_saved_tensors(apply: Callable[..., TraceCtx], transform: Any, trace: TraceCtx, **kwargs: Any) -> TraceCtx:
    """The transform looks for the saved tensors on a fixed line, which moves once a seed or a tape is saved too."""
    are_static, transform.outputs_from_forward = transform.outputs_from_forward, None
    if TraceTag.BACKWARD not in trace.tags:
        return apply(transform, trace, **kwargs)
    (saved_tensors, _), _ = trace.args
    for is_static, saved in zip(are_static, saved_tensors, strict=True):
        if is_static:
            saved.tags.add(ProxyTag.STATIC_MEMORY_LOCATION)
    return transform.generate_fused_trace(trace, **kwargs)


def _keep_effects(fuse: Callable[..., BoundSymbol], transform: Any, region: Any, *args: Any) -> BoundSymbol:
    written = written_names(list(region.bound_symbols))
    graphed = fuse(transform, region, *args)
    name, runner = graphed.sym.name, transform.cuda_graph_runner
    function, are_static = runner.python_callables[name]
    inputs = [(position, x) for position, x in enumerate(graphed.args) if isinstance(x, TensorProxy)]
    callables_of(graphed)[name] = GraphedRegion(
        function,
        runner.build_cuda_graph,
        static=[position for position, _ in inputs if are_static[position]],
        written=[position for position, x in inputs if x.name in written],
        has_backward=TraceTag.AUGMENTED_FORWARD in get_tracectx().tags,
    )
    return graphed


def _leave_out_host_work(can_fuse: Callable[..., bool], transform: Any, bsym: BoundSymbol) -> bool:
    if bsym.sym is call_symbol(are_used.__name__, are_used):  # A graph would show it copies of the cotangents.
        return False
    touched = tensors((*bsym.flat_args, *bsym.flat_outs))
    return can_fuse(transform, bsym) and all(device_of(x).type == "cuda" for x in touched)


def _group_in_order(_: Callable[..., Any], trace: TraceCtx, can_merge: Callable[..., bool]) -> list[list[BoundSymbol]]:
    return consecutive_fusion(trace, can_merge)


_TRANSFORM = "thunder.transforms.cudagraph:CUDAGraphTransform"
_RELIES_ON = ("transforms/cudagraph.py:CUDAGraphTransform", "transforms/cudagraph.py:CUDAGraphRunner")

PATCHES = (
    Patch(
        "cuda_graph_saved_values",
        fault="`CUDAGraphTransform` fails if the backward saves anything but tensors.",
        remedy="finds the saved tensors among the backward's arguments",
        hooks=(Hook(f"{_TRANSFORM}.transform_trace_post_optimization", _find_saved_tensors),),
        relies_on=_RELIES_ON,
    ),
    Patch(
        "cuda_graph_writes",
        fault="Under `CUDAGraphTransform` a write to an input is lost, or is repeated by the warm-up, and a view of "
        "an input is one of a copy.",
        remedy="captures a written input where it lies, and undoes the warm-up",
        hooks=(Hook(f"{_TRANSFORM}.fuse", _keep_effects),),
        relies_on=_RELIES_ON,
    ),
    Patch(
        "cuda_graph_host_work",
        fault="`CUDAGraphTransform` captures ops on CPU tensors, which no replay runs or reads again.",
        remedy="leaves them outside the graphs",
        hooks=(Hook(f"{_TRANSFORM}.can_fuse", _leave_out_host_work),),
        relies_on=_RELIES_ON,
    ),
    Patch(
        "cuda_graph_order",
        fault="Under thunderfx, `CUDAGraphTransform` groups ops by their data alone, so a write or a `del` can move "
        "ahead of a read.",
        remedy="groups neighbours only",
        hooks=(Hook("thunder.transforms.cudagraph:fuse_bound_symbols", _group_in_order),),
        relies_on=(*_RELIES_ON, "executors/data_dependent_partition.py:consecutive_fusion"),
    ),
)
