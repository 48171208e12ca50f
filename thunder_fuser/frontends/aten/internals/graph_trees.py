"""Torch's CUDA graph trees, which warm a function up, record it and replay it, with one pool of memory for all.

They are imported only where CUDA graphs are asked for, since that takes most of Inductor with it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

Boxed = Callable[[list[Any]], Any]  # It empties the list that it gets.

_CAPTURABLE_HIGHER_ORDER_OPS = ("auto_functionalized", "flex_attention", "triton_kernel_wrapper")


def _examples(module: fx.GraphModule) -> Iterator[tuple[fx.Node, Any]]:
    return ((node, node.meta.get("val")) for node in module.graph.nodes)


def first_gpu(module: fx.GraphModule) -> torch.device | None:
    return next((x.device for _, x in _examples(module) if isinstance(x, Tensor) and x.is_cuda), None)


def first_uncapturable(module: fx.GraphModule) -> fx.Node | None:
    """A node that waits for the GPU, or whose Python has to run in every call."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    for node, example in _examples(module):
        is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_higher_order and not str(node.target).startswith(_CAPTURABLE_HIGHER_ORDER_OPS):
            return node
        if any(isinstance(x, Tensor) and x.layout != torch.strided for x in tree_leaves(example)):
            return node
    return get_first_incompatible_cudagraph_node(module)


@contextmanager
def noting_waits(device: torch.device) -> Iterator[list[str]]:
    """Afterwards the list has an entry for each op that waited for the GPU, which no capture allows."""
    waits: list[str] = []
    if device.type != "cuda":
        yield waits
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for each in caught:
        if "called a synchronizing CUDA operation" in (message := str(each.message)):
            waits.append(message)
        elif "Synchronization debug mode" not in message:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


def constants_of(module: fx.GraphModule) -> tuple[Tensor, ...]:
    attributes = (getattr(module, str(node.target), None) for node in module.graph.find_nodes(op="get_attr"))
    return tuple(x for x in attributes if isinstance(x, Tensor))


def serves_this_thread() -> bool:
    """The trees belong to the thread that imported them, and to autograd's threads while they work for it."""
    from torch._inductor import cudagraph_trees

    name = "tree_manager_containers"
    return hasattr(cudagraph_trees.local, name) or torch._C._is_key_in_tls(name)


def add_function(
    function: Boxed,
    tensors: list[Any],
    device: torch.device,
    *,
    static: Sequence[int],
    written: Sequence[int],
    constants: tuple[Tensor, ...],
    output_count: int,
    is_backward: bool,
    is_inference: bool,
) -> tuple[Boxed, Any]:
    """The function that stands for `function` from now on, and the outputs of its first call.

    A replay reads the `static` tensors where they are, and copies of the others.
    """
    from torch._inductor.cudagraph_trees import cudagraphify
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    return cudagraphify(
        function,
        tensors,
        static,
        device_index=device.index,
        is_backward=is_backward,
        is_inference=is_inference,
        stack_traces=[None] * output_count,
        constants=constants,
        placeholders=tuple(PlaceholderInfo(f"tensor {at}", None, [], None) for at in range(len(tensors))),
        mutated_input_idxs=tuple(written),
    )


def note_backward(device: torch.device) -> None:
    """The trees start no new step while they take a forward to be waiting for its backward."""
    from torch._inductor.cudagraph_trees import get_manager

    if serves_this_thread() and (manager := get_manager(device.index, create_if_none_exists=False)):
        manager.set_to_running_backward()
