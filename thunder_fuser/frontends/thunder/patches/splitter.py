"""Where thunderfx cuts a graph, and what each piece is given."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import NumberProxy, pyval
from thunder.core.symbol import Symbol
from thunder.extend import Executor, resolve_executors
from torch import Tensor, fx

from ....composites.table import fits
from .. import split_reasons
from ..bindings import BOUND_COMPOSITES, takes
from ..execution import autograd
from ..execution.attention_backends import ATTENDING, call_in_blocks
from ..execution.autograd import to_first_order
from ..executor_list import assuming, lists_us
from ..internals import TRACED_AS
from ..proxies import are_fusible, tensors
from ..tracing import fx_graphs, fx_values
from ..tracing.autocast import CONVOLUTIONS, NARROWING
from ..tracing.checkpoints import CHECKPOINT
from ..tracing.composite_calls import CALLS, is_ours
from ..tracing.fx_transforms import transformed_nodes
from ..tracing.fx_writes import Piece
from ..tracing.lookasides import PRODUCTS
from ..tracing.rewrites import REWRITES
from .registry import Hook, Patch

Options = dict[str, Any]
Compiler = Callable[..., Any]
Split = Callable[..., tuple[fx.GraphModule, Any]]

_AUTOCAST_PRODUCTS = (F.linear, *CONVOLUTIONS, torch.matmul, Tensor.matmul, operator.matmul)
# Dynamo spells `tensor.data = value` by the first two, or in a newer torch by the last.
_ASSIGNING = ("set_", "_lower_version_count_by_1", "shallow_copy_data_")
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)

# Thunder tries each call, with its gradient, which takes half of a first step. A model's layers repeat their calls.
_supported_calls: WeakKeyDictionary[fx.Graph, set[Hashable]] = WeakKeyDictionary()
_pieces: WeakKeyDictionary[fx.Graph, Piece] = WeakKeyDictionary()


def _executors(options: Options) -> list[Executor]:
    return resolve_executors(options.get("executors"))


def _options_list_us(*args: Any) -> bool:
    """Thunder's options are the last argument of each function that has this gate."""
    return lists_us(_executors(args[-1]))


def on_split(replacement: Split) -> Hook:
    """The replacement takes the original, the graph, the two compilers, the example inputs and Thunder's options."""
    return Hook("thunder.dynamo.compiler:_splitter", replacement, _options_list_us)


def _on_support(replacement: Callable[..., tuple[bool, Any]]) -> Hook:
    return Hook("thunder.dynamo.splitter:is_node_supported_by_thunder", replacement, _options_list_us)


def _assume_our_executors(split: Split, *args: Any) -> Any:
    with assuming(_executors(args[-1])):
        return split(*args)


def _spell_out_sequences(split: Split, graph: fx.GraphModule, *rest: Any) -> Any:
    fx_values.spell_out_sequences(graph)
    return split(graph, *rest)


def _keep_with_sequence(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    """Thunder does not ask about the elements of a sequence that Inductor makes."""
    return (True, None) if fx_values.is_element(node) else is_supported(node, options)


def _mark_results(split: Split, graph: fx.GraphModule, jit: Compiler, *rest: Any) -> Any:
    def compile_marked(piece: fx.GraphModule, **options: Any) -> Any:
        return jit(piece, **options | {"is_differentiable_outputs": fx_graphs.differentiable_results(piece)})

    return split(graph, compile_marked, *rest)


def _note_reason(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    is_taken, reason = is_supported(node, options)
    if not is_taken:
        split_reasons.note_thunders(node, reason)
    return is_taken, reason


def _refused(node: fx.Node, reason: str) -> tuple[bool, Any]:
    split_reasons.note(node, reason)
    return False, None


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
    for function in vars(autograd).values():
        if isinstance(function, type) and function.__module__ == autograd.__name__ and "backward" in vars(function):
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


def _with_transforms(find: Callable[..., set[fx.Node]], graph: fx.GraphModule) -> set[fx.Node]:
    """Thunder's own search knows only `vmap`, by names that torch has changed, and takes it never to end."""
    nodes = transformed_nodes(graph)
    for previous, node in zip([None, *nodes], nodes, strict=False):
        if node.prev is not previous:
            split_reasons.note_transform(node)
    return set(nodes)


def _refuse_custom_functions(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    if node.target is torch.ops.higher_order.autograd_function_apply and "args_tensor_mask" not in node.kwargs:
        return _refused(node, "Thunder cannot trace one on this version of torch")
    return is_supported(node, options)


def _refuse_writes_from_outside(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    if (piece := _pieces.get(node.graph)) is None:
        piece = _pieces[node.graph] = Piece(node.graph)
    if piece.loses_gradient_at(node):
        return _refused(node, "Thunder would lose the gradient of a write to a tensor from outside its piece")
    verdict = is_supported(node, options)
    if verdict[0]:
        piece.add(node)
    return verdict


def _try_equal_calls_once(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    call, known = _signature(node), _supported_calls.setdefault(node.graph, set())
    verdict = (True, None) if call in known else is_supported(node, options)
    if verdict[0] and call is not None:
        known.add(call)
    return verdict


def _ask_our_lookasides(is_supported: Callable[..., Any], node: fx.Node, options: Options) -> tuple[bool, Any]:
    target = fx_graphs.function_of(node)
    if target is CHECKPOINT:
        return _ask_for_each_call(node, options)
    with assuming(_executors(options)):
        if _is_traced_by_us(node, target):
            return True, None
        if target in REWRITES and fits(REWRITES[target], node.args, node.kwargs):
            # Tried without a gradient, for which Thunder's trial would not ask our executor.
            trial = sys.modules["thunder.dynamo.utils"].try_execute_thunder_symbol
            return trial(langctx(Languages.TORCH)(REWRITES[target]), node, {"disable_torch_autograd": True})
        verdict = is_supported(node, options)
        if not verdict[0] and _has_our_composite(node, target):
            # Only Thunder's gradient may have failed, and ours takes its place.
            return is_supported(node, options | {"disable_torch_autograd": True})
        return verdict


def _ask_for_each_call(checkpoint: fx.Node, options: Options) -> tuple[bool, Any]:
    """Thunder would ask its unpatched function about the body."""
    splitter = sys.modules["thunder.dynamo.splitter"]
    for body in fx_graphs.bodies(checkpoint):
        if transformed_nodes(body):
            return _refused(checkpoint, "Thunder cannot trace the transform of torch.func in it")
        for node in (node for node in body.graph.nodes if node.op.startswith("call")):
            verdict = splitter.is_node_supported_by_thunder(node, options)
            if not verdict[0]:
                return verdict
    return True, None


def _is_traced_by_us(node: fx.Node, target: Any) -> bool:
    if target is call_in_blocks:
        target = ATTENDING[cast(int, node.args[1])]
        return target in PRODUCTS and fits(PRODUCTS[target], node.args[2:], node.kwargs)
    if _gets_our_symbol(node, target):
        return True
    if target in PRODUCTS and fits(PRODUCTS[target], node.args, node.kwargs):
        return True
    return _needs_autocast(node)


def _needs_autocast(node: fx.Node) -> bool:
    """Thunder tries each op without autocast. Dynamo has accepted operands that differ in dtype, so it is on there."""
    target = fx_graphs.function_of(node)
    operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
    is_decomposed = target in NARROWING and not getattr(TRACED_AS.get(target), "is_prim", True)
    is_narrowed = is_decomposed or target in _AUTOCAST_PRODUCTS
    return is_narrowed and len({x.dtype for x in operands if isinstance(x, Tensor)}) > 1


def _has_our_composite(node: fx.Node, target: Any) -> bool:
    symbol = TRACED_AS.get(target)
    if not isinstance(symbol, Symbol) or symbol.id not in BOUND_COMPOSITES:
        return False
    if not all(isinstance(operand.meta.get("example_value"), Tensor) for operand in node.all_input_nodes):
        return False
    args, kwargs = sys.modules["thunder.dynamo.utils"].get_proxy_inputs_from_node(node)
    return are_fusible(tensors((*args, *kwargs.values()))) and takes(BOUND_COMPOSITES[symbol.id], args, kwargs)


def _gets_our_symbol(node: fx.Node, target: Any) -> bool:
    examples = (operand.meta.get("example_value") for operand in node.all_input_nodes)
    if target not in CALLS or not all(isinstance(x, Tensor | torch.SymInt) for x in examples):
        return False
    try:
        given = sys.modules["thunder.dynamo.utils"].get_proxy_inputs_from_node(node)
    except TypeError:  # A size depends on data.
        return False
    args, kwargs = fx.node.map_aggregate(given, lambda x: pyval(x) if isinstance(x, NumberProxy) else x)  # type: ignore[misc]
    return is_ours(target, args, kwargs)


def _signature(node: fx.Node) -> Hashable | None:
    """All that Thunder sees of a call, or None if an argument is more than a plain value or a static tensor."""
    strange = []

    def described(value: object) -> object:
        if not isinstance(value, fx.Node):
            strange.append(type(value) not in _PLAIN)
            return value
        x = value.meta.get("example_value")
        if type(x) is not torch._subclasses.FakeTensor or not all(type(size) is int for size in x.shape):
            strange.append(True)
            return None
        return Tensor, x.shape, x.dtype, x.device, x.layout, x.requires_grad

    arguments = fx.node.map_aggregate((node.args, node.kwargs), described)  # type: ignore[arg-type]
    return None if any(strange) else (node.op, node.target, repr(arguments))


_SPLIT = ("dynamo/compiler.py:ThunderCompiler", "dynamo/splitter.py:_splitter")
_SUPPORT = ("dynamo/splitter.py:_splitter", "dynamo/utils.py:is_node_supported_by_thunder")

PATCHES = (
    Patch(
        "fx_whole_graphs",
        fault="thunderfx cuts a graph at `addmm`, `enable_gqa`, `nll_loss`, a `linear` under autocast, and each op "
        "that Thunder cannot decompose.",
        remedy="keeps the ops that we trace in the graph",
        hooks=(_on_support(_ask_our_lookasides),),
        relies_on=(
            *_SUPPORT,
            "dynamo/utils.py:try_execute_thunder_symbol",
            "dynamo/utils.py:get_proxy_inputs_from_node",
        ),
    ),
    Patch(
        "fx_equal_calls",
        fault="thunderfx tries every call of a graph, which takes half of the first step.",
        remedy="tries equal calls once",
        hooks=(_on_support(_try_equal_calls_once),),
        relies_on=_SUPPORT,
        essential=False,
    ),
    Patch(
        "fx_custom_functions",
        fault="thunderfx fails on a custom `autograd.Function`, for want of an argument that torch has dropped.",
        remedy="gives it to Inductor",
        hooks=(_on_support(_refuse_custom_functions),),
        relies_on=_SUPPORT,
    ),
    Patch(
        "fx_checkpoints",
        fault="thunderfx traces the body of a checkpoint without the executors' lookasides.",
        remedy="puts ours into the body",
        hooks=(
            on_split(_assume_our_executors),
            Hook(
                "thunder.dynamo.splitter:checkpoint_converter", lambda _, __, piece: fx_graphs.trace_checkpoints(piece)
            ),
        ),
        relies_on=(*_SPLIT, "dynamo/utils.py:checkpoint_converter"),
    ),
    Patch(
        "fx_sequences",
        fault="thunderfx cuts a graph at each call that reads a `torch.Size`, and fails if one passes between pieces.",
        remedy="passes the elements of each sequence, so that a piece takes and returns only tensors and numbers",
        hooks=(on_split(_spell_out_sequences), _on_support(_keep_with_sequence)),
        relies_on=(*_SPLIT, *_SUPPORT, "dynamo/utils.py:get_proxy_inputs_from_node"),
    ),
    Patch(
        "fx_differentiable_results",
        fault="In training, a piece fails if it returns anything but tensors, such as a size.",
        remedy="says of the tensors alone which are differentiable",
        hooks=(on_split(_mark_results),),
        relies_on=(*_SPLIT, "__init__.py:jit"),
    ),
    Patch(
        "fx_grad_mode",
        fault="A `no_grad` or `inference_mode` block that thunderfx cuts can outlast its end, and the call.",
        remedy="starts each piece in the caller's grad mode",
        hooks=(on_split(_carry_grad_mode),),
        relies_on=_SPLIT,
    ),
    Patch(
        "fx_attention_backends",
        fault="thunderfx cuts a graph at `sdpa_kernel`, whose choice is then lost.",
        remedy="binds the choice to each attention inside the block",
        hooks=(on_split(_bind_backends),),
        relies_on=_SPLIT,
    ),
    Patch(
        "fx_first_order",
        fault="A piece that Inductor compiles drops a forward-mode tangent, and may drop a second-order term.",
        remedy="raises at either",
        hooks=(on_split(_keep_to_first_order),),
        relies_on=_SPLIT,
    ),
    Patch(
        "fx_assigned_data",
        fault="Inductor loses `tensor.data = value` and `set_` in a piece of thunderfx.",
        remedy="runs that piece eagerly",
        hooks=(on_split(_assign_data_eagerly),),
        relies_on=_SPLIT,
    ),
    Patch(
        "fx_inner_backward",
        fault="If the compiled function itself calls `backward` or `autograd.grad`, dynamo traces our compiler.",
        remedy="has dynamo skip our backward",
        hooks=(on_split(_hide_backward_from_dynamo),),
        relies_on=_SPLIT,
    ),
    Patch(
        "fx_transforms",
        fault="thunderfx fails on `vmap`, `grad` and the other transforms of `torch.func`.",
        remedy="gives each to Inductor whole",
        hooks=(Hook("thunder.dynamo.splitter:get_nodes_in_unsupported_ctx_regions", _with_transforms),),
        relies_on=(*_SPLIT, "dynamo/utils.py:get_nodes_in_unsupported_ctx_regions"),
    ),
    Patch(
        "fx_writes_from_outside",
        fault="Under thunderfx, an in-place op on a tensor from an earlier piece or graph has no gradient.",
        remedy="gives that op to Inductor",
        hooks=(_on_support(_refuse_writes_from_outside),),
        relies_on=_SUPPORT,
    ),
    # It comes after every other hook on the same function, and so sees their verdicts.
    Patch(
        "fx_split_reasons",
        fault="The reasons for a split name neither the piece nor the user's line.",
        remedy="notes each on its node, for `why_unfused`",
        hooks=(_on_support(_note_reason),),
        relies_on=_SUPPORT,
        essential=False,
    ),
    Patch(
        "fx_shared_tensors",
        fault="thunderfx keeps a copy of each tensor that a graph holds, such as an optimizer's parameters and state.",
        remedy="has its copy of the graph share them",
        hooks=(Hook("thunder.dynamo.splitter:split_module", _sharing_tensors),),
        relies_on=_SPLIT,
        essential=False,
    ),
    Patch(
        "fx_example_inputs",
        fault="thunderfx notes the range of each input under autograd, which fails in a checkpoint or on a tangent.",
        remedy="detaches the input first",
        hooks=(Hook("thunder.dynamo.utils:_get_min_and_val", lambda measure, x: measure(x.detach())),),
        relies_on=(*_SPLIT, "dynamo/utils.py:_get_example_input_tensor_metadata"),
    ),
)
