"""How the pieces of a graph that thunderfx has cut are compiled, and the state that each of them runs in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..execution import autograd, spent_history
from ..execution.autograd import to_first_order
from ..tracing import fx_graphs
from .registry import Hook, Patch
from .splitter import (
    SPLIT_RELIES_ON,
    Compiler,
    Split,
    on_split,
)

# Dynamo spells `tensor.data = value` by the first two, or in a newer torch by the last.
_ASSIGNING = ("set_", "_lower_version_count_by_1", "shallow_copy_data_")


def _mark_results(split: Split, graph: fx.GraphModule, jit: Compiler, *rest: Any) -> Any:
    def compile_marked(piece: fx.GraphModule, **options: Any) -> Any:
        return jit(piece, **options | {"is_differentiable_outputs": fx_graphs.differentiable_results(piece)})

    return split(graph, compile_marked, *rest)


def _carry_grad_mode(split: Split, graph: fx.GraphModule, jit: Compiler, inductor: Compiler, *rest: Any) -> Any:
    at_entry = torch.is_grad_enabled()

    def compile_in_entry_mode(*args: Any) -> Any:
        with torch.set_grad_enabled(at_entry):
            return inductor(*args)

    fx_graphs.inference_mode_to_grad_mode(graph, at_entry)
    at_exit = fx_graphs.last_grad_mode(graph)
    whole, info = split(graph, jit, compile_in_entry_mode, *rest)
    if at_exit is not None:
        fx_graphs.reset_grad_mode_between_pieces(whole, at_entry, at_exit)
    return whole, info


def _bind_backends(split: Split, graph: fx.GraphModule, *rest: Any) -> Any:
    fx_graphs.bind_attention_to_blocks(graph)
    return split(graph, *rest)


def _keep_to_first_order(split: Split, graph: fx.GraphModule, jit: Compiler, inductor: Compiler, *rest: Any) -> Any:
    return split(graph, jit, lambda *args: to_first_order(inductor(*args)), *rest)


def _assign_data_eagerly(split: Split, graph: fx.GraphModule, jit: Compiler, inductor: Compiler, *rest: Any) -> Any:
    def compile_unless_assigning(piece: fx.GraphModule, *args: Any) -> Any:
        is_assigning = any(getattr(fx_graphs.function_of(x), "__name__", "") in _ASSIGNING for x in piece.graph.nodes)
        return piece if is_assigning else inductor(piece, *args)

    return split(graph, jit, compile_unless_assigning, *rest)


def _hide_backward_from_dynamo(split: Split, *args: Any) -> Any:
    """The mark is on the code, and holds for all that it calls. So unlike `torch.compiler.disable` it costs nothing."""
    skip = torch._dynamo.types.FrameAction.SKIP
    modules = autograd, spent_history
    for function in (x for module in modules for x in vars(module).values() if isinstance(x, type)):
        if function.__module__ in (module.__name__ for module in modules) and "backward" in vars(function):
            strategy = torch._dynamo.types.FrameExecStrategy(skip, skip)
            torch._dynamo.eval_frame.set_code_exec_strategy(function.backward.__code__, strategy)  # type: ignore[attr-defined]
    return split(*args)


def _sharing_tensors(split_module: Callable[..., fx.GraphModule], *args: Any, **kwargs: Any) -> fx.GraphModule:
    """Each graph module has a class of its own, so only this one's copies change."""
    whole: Any = split_module(*args, **kwargs)
    deep_copy = whole.__class__.__deepcopy__

    def copy_beside_tensors(module: fx.GraphModule, memo: dict[int, Any]) -> fx.GraphModule:
        attributes = (x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor))
        memo.update((id(x), x) for x in (*module.parameters(), *module.buffers(), *attributes))
        return deep_copy(module, memo)

    whole.__class__.__deepcopy__ = copy_beside_tensors
    return whole


PATCHES = (
    Patch(
        "fx_differentiable_results",
        fault="In training, a piece fails if it returns anything but tensors, such as a size.",
        remedy="says of the tensors alone which are differentiable",
        hooks=(on_split(_mark_results),),
        relies_on=(*SPLIT_RELIES_ON, "__init__.py:jit"),
    ),
    Patch(
        "fx_grad_mode",
        fault="A `no_grad` or `inference_mode` block that thunderfx cuts can outlast its end, and the call.",
        remedy="starts each piece in the caller's grad mode",
        hooks=(on_split(_carry_grad_mode),),
        relies_on=SPLIT_RELIES_ON,
    ),
    Patch(
        "fx_attention_backends",
        fault="thunderfx cuts a graph at `sdpa_kernel`, whose choice is then lost.",
        remedy="binds the choice to each attention inside the block",
        hooks=(on_split(_bind_backends),),
        relies_on=SPLIT_RELIES_ON,
    ),
    Patch(
        "fx_first_order",
        fault="A piece that Inductor compiles drops a forward-mode tangent, and may drop a second-order term.",
        remedy="raises at either",
        hooks=(on_split(_keep_to_first_order),),
        relies_on=SPLIT_RELIES_ON,
    ),
    Patch(
        "fx_assigned_data",
        fault="Inductor loses `tensor.data = value` and `set_` in a piece of thunderfx.",
        remedy="runs that piece eagerly",
        hooks=(on_split(_assign_data_eagerly),),
        relies_on=SPLIT_RELIES_ON,
    ),
    Patch(
        "fx_inner_backward",
        fault="If the compiled function itself calls `backward` or `autograd.grad`, dynamo traces our compiler.",
        remedy="has dynamo skip our backward",
        hooks=(on_split(_hide_backward_from_dynamo),),
        relies_on=SPLIT_RELIES_ON,
    ),
    Patch(
        "fx_shared_tensors",
        fault="thunderfx keeps a copy of each tensor that a graph holds, such as an optimizer's parameters and state.",
        remedy="has its copy of the graph share them",
        hooks=(Hook("thunder.dynamo.splitter:split_module", _sharing_tensors),),
        relies_on=SPLIT_RELIES_ON,
        essential=False,
    ),
    Patch(
        "fx_example_inputs",
        fault="thunderfx notes the range of each input under autograd, which fails in a checkpoint or on a tangent.",
        remedy="detaches the input first",
        hooks=(Hook("thunder.dynamo.utils:_get_min_and_val", lambda measure, x: measure(x.detach())),),
        relies_on=(*SPLIT_RELIES_ON, "dynamo/utils.py:_get_example_input_tensor_metadata"),
    ),
)
