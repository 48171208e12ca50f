"""Where thunderfx cuts a graph, and so which calls go to Thunder and which to Inductor."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from thunder.core.langctxs import Languages, langctx
from torch import Tensor, fx

from ....composites.table import fits
from .. import split_reasons
from ..executor_list import assuming
from ..internals import TRACED_AS
from ..tracing import fx_calls, fx_graphs, fx_values
from ..tracing.checkpoints import CHECKPOINT
from ..tracing.fx_transforms import transformed_nodes
from ..tracing.fx_writes import refusals, with_counted_writes
from ..tracing.rewrites import REWRITES
from .registry import Hook, Patch
from .splitter import (
    SPLIT_RELIES_ON,
    SUPPORT_RELIES_ON,
    Compiler,
    IsSupported,
    Options,
    Split,
    Verdict,
    executors_in,
    on_split,
    on_support,
)

_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)
# Thunder tries each call, with its gradient, which takes half of a first step. A model's layers repeat their calls.
_supported_calls: WeakKeyDictionary[fx.Graph, set[Hashable]] = WeakKeyDictionary()
# By a node's name, for those that are asked about ahead of the splitter, which may ask several times.
_verdicts: WeakKeyDictionary[fx.Graph, dict[str, Verdict]] = WeakKeyDictionary()


def _keep_what_we_fuse(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    if node.target not in TRACED_AS and getattr(node.target, "__qualname__", "").startswith("_VariableFunctions"):
        # Thunder's trial would pass any such function that takes no tensor, by running it.
        if not (stays := fx_calls.is_served_by_torchs_definition(node)):
            split_reasons.note(node, "Thunder does not know this function")
        return stays, None
    verdict = is_supported(node, options)
    return (True, None) if not verdict[0] and fx_calls.is_served_by_torchs_definition(node) else verdict


def _ask_our_lookasides(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    target = fx_graphs.function_of(node)
    if target is CHECKPOINT:
        return _ask_for_each_call(node, options)
    with assuming(executors_in(options)):
        if fx_calls.is_traced_by_us(node):
            return True, None
        if target in REWRITES and fits(REWRITES[target], node.args, node.kwargs):
            # Tried without a gradient, for which Thunder's trial would not ask our executor.
            trial = sys.modules["thunder.dynamo.utils"].try_execute_thunder_symbol
            return trial(langctx(Languages.TORCH)(REWRITES[target]), node, {"disable_torch_autograd": True})
        verdict = is_supported(node, options)
        if not verdict[0] and fx_calls.has_our_composite(node):
            # Only Thunder's gradient may have failed, and ours takes its place.
            return is_supported(node, options | {"disable_torch_autograd": True})
        return verdict


def _ask_for_each_call(checkpoint: fx.Node, options: Options) -> Verdict:
    """Thunder would ask its unpatched function about the body."""
    splitter = sys.modules["thunder.dynamo.splitter"]
    for body in fx_graphs.bodies(checkpoint):
        if transformed_nodes(body.graph):
            return _refused(checkpoint, "Thunder cannot trace the transform of torch.func in it")
        for node in (node for node in body.graph.nodes if node.op.startswith("call")):
            verdict = splitter.is_node_supported_by_thunder(node, options)
            if not verdict[0]:
                return verdict
    return True, None


def _try_equal_calls_once(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    call, known = _signature(node), _supported_calls.setdefault(node.graph, set())
    verdict = (True, None) if call in known else is_supported(node, options)
    if verdict[0] and call is not None:
        known.add(call)
    return verdict


def _signature(node: fx.Node) -> Hashable | None:
    """All that Thunder sees of a call, or None if an argument is more than a plain value or a static tensor."""
    is_describable = True

    def described(value: object) -> object:
        nonlocal is_describable
        if not isinstance(value, fx.Node):
            is_describable &= type(value) in _PLAIN
            return value
        x = value.meta.get("example_value")
        if type(x) is not torch._subclasses.FakeTensor or not all(type(size) is int for size in x.shape):
            is_describable = False
            return None
        return Tensor, x.shape, x.dtype, x.device, x.layout, x.requires_grad

    arguments = fx.node.map_aggregate((node.args, node.kwargs), described)  # type: ignore[arg-type]
    return (node.op, node.target, repr(arguments)) if is_describable else None


def _refuse_custom_functions(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    if node.target is torch.ops.higher_order.autograd_function_apply and "args_tensor_mask" not in node.kwargs:
        return _refused(node, "Thunder cannot trace one on this version of torch")
    return is_supported(node, options)


def _spell_transposes_as_attributes(split: Split, graph: fx.GraphModule, *rest: Any) -> Any:
    fx_graphs.transposes_to_attributes(graph)
    return split(graph, *rest)


def _assume_our_executors(split: Split, *args: Any) -> Any:
    with assuming(executors_in(args[-1])):
        return split(*args)


def _spell_out_sequences(split: Split, graph: fx.GraphModule, *rest: Any) -> Any:
    fx_values.spell_out_sequences(graph)
    return split(graph, *rest)


def _keep_with_sequence(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    """Thunder does not ask about the elements of a sequence that Inductor makes."""
    return (True, None) if fx_values.is_element(node) else is_supported(node, options)


def _with_transforms(find: Callable[..., set[fx.Node]], graph: fx.GraphModule) -> set[fx.Node]:
    """Thunder's own search knows only `vmap`, by names that torch has changed, and takes it never to end."""
    nodes = transformed_nodes(graph.graph)
    for previous, node in zip([None, *nodes], nodes, strict=False):
        if node.prev is not previous:
            split_reasons.note_transform(node)
    return set(nodes)


def _refuse_writes_from_outside(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    if (verdicts := _verdicts.get(node.graph)) is None:
        verdicts = _verdicts[node.graph] = _verdicts_around_writes(is_supported, node.graph, options)
    return verdicts.get(node.name) or is_supported(node, options)


def _verdicts_around_writes(is_supported: IsSupported, graph: fx.Graph, options: Options) -> dict[str, Verdict]:
    """Whether a view may stay with Thunder depends on the cuts that come after it."""
    verdicts: dict[str, Verdict] = {}
    transformed = set(transformed_nodes(graph))

    def is_taken(node: fx.Node) -> bool:
        if node in transformed or getattr(node.target, "thunder_supported", False):  # The splitter does not ask.
            return node not in transformed
        verdicts[node.name] = is_supported(node, options)
        return verdicts[node.name][0]

    writes, eager = refusals(graph, is_taken)
    for node in graph.nodes:
        if node.name in eager:
            split_reasons.note_eager(node)
        if node.name in verdicts and node.name in writes:
            reason = "Thunder would lose the gradient of a write to a tensor from outside its piece"
            verdicts[node.name] = _refused(node, reason)
        elif node.name in eager:
            verdicts[node.name] = _refused(node, "a write to its operand needs a gradient across a cut")
    return verdicts


def _run_views_eagerly(split: Split, graph: fx.GraphModule, jit: Compiler, inductor: Compiler, *rest: Any) -> Any:
    def compile_unless_eager(piece: fx.GraphModule, *args: Any) -> Any:
        return with_counted_writes(piece) if split_reasons.is_eager(piece) else inductor(piece, *args)

    return split(graph, jit, compile_unless_eager, *rest)


def _note_reason(is_supported: IsSupported, node: fx.Node, options: Options) -> Verdict:
    is_taken, reason = is_supported(node, options)
    if not is_taken:
        split_reasons.note_thunders(node, reason)
    return is_taken, reason


def _refused(node: fx.Node, reason: str) -> Verdict:
    split_reasons.note(node, reason)
    return False, None


PATCHES = (
    Patch(
        "fx_torch_ops",
        fault="thunderfx cuts a graph at each op that Thunder lacks, or has only as a fallback to torch.",
        remedy="keeps it in the graph if we fuse torch's definition of it, or if that is a single call of a library",
        hooks=(on_support(_keep_what_we_fuse),),
        relies_on=("dynamo/utils.py:is_node_supported_by_thunder", "dynamo/utils.py:get_proxy_inputs_from_node"),
    ),
    Patch(
        "fx_whole_graphs",
        fault="thunderfx cuts a graph at `addmm`, `enable_gqa`, `nll_loss`, a `linear` under autocast, and each op "
        "that Thunder cannot decompose.",
        remedy="keeps the ops that we trace in the graph",
        hooks=(on_support(_ask_our_lookasides), on_split(_spell_transposes_as_attributes)),
        relies_on=(
            *SPLIT_RELIES_ON,
            *SUPPORT_RELIES_ON,
            "dynamo/utils.py:try_execute_thunder_symbol",
            "dynamo/utils.py:get_proxy_inputs_from_node",
        ),
    ),
    Patch(
        "fx_equal_calls",
        fault="thunderfx tries every call of a graph, which takes half of the first step.",
        remedy="tries equal calls once",
        hooks=(on_support(_try_equal_calls_once),),
        relies_on=SUPPORT_RELIES_ON,
        essential=False,
    ),
    Patch(
        "fx_custom_functions",
        fault="thunderfx fails on a custom `autograd.Function`, for want of an argument that torch has dropped.",
        remedy="gives it to Inductor",
        hooks=(on_support(_refuse_custom_functions),),
        relies_on=SUPPORT_RELIES_ON,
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
        relies_on=(*SPLIT_RELIES_ON, "dynamo/utils.py:checkpoint_converter"),
    ),
    Patch(
        "fx_sequences",
        fault="thunderfx cuts a graph at each call that reads a `torch.Size`, and fails if one passes between pieces.",
        remedy="passes the elements of each sequence, so that a piece takes and returns only tensors and numbers",
        hooks=(on_split(_spell_out_sequences), on_support(_keep_with_sequence)),
        relies_on=(*SPLIT_RELIES_ON, *SUPPORT_RELIES_ON, "dynamo/utils.py:get_proxy_inputs_from_node"),
    ),
    Patch(
        "fx_transforms",
        fault="thunderfx fails on `vmap`, `grad` and the other transforms of `torch.func`.",
        remedy="gives each to Inductor whole",
        hooks=(Hook("thunder.dynamo.splitter:get_nodes_in_unsupported_ctx_regions", _with_transforms),),
        relies_on=(*SPLIT_RELIES_ON, "dynamo/utils.py:get_nodes_in_unsupported_ctx_regions"),
    ),
    Patch(
        "fx_writes_from_outside",
        fault="Under thunderfx, an in-place op on a tensor from an earlier piece or graph has no gradient.",
        remedy="gives that op to Inductor, or has torch run it together with the tensor's earlier views and readers",
        hooks=(on_support(_refuse_writes_from_outside), on_split(_run_views_eagerly)),
        relies_on=(*SPLIT_RELIES_ON, *SUPPORT_RELIES_ON),
    ),
    # It comes after every other hook on the same function, and so sees their verdicts.
    Patch(
        "fx_split_reasons",
        fault="The reasons for a split name neither the piece nor the user's line.",
        remedy="notes each on its node, for `why_unfused`",
        hooks=(on_support(_note_reason),),
        relies_on=SUPPORT_RELIES_ON,
        essential=False,
    ),
)
