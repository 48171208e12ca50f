"""Puts the substitutes into Dynamo's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..calls import leaves
from ..internals import dynamo_graphs
from ..internals.dynamo_graphs import example_of, is_plain_tensor
from ..internals.tracing import expression_of, hint_of
from ..sizes import layout_symbols
from ..values import Claims
from .attention import AttentionCall
from .composite import CompositeCall, composite_call
from .heads import unrepeated
from .opaque import Slot, Substitute, call_substitute, results_in

_ATTENTION_TENSORS = ("query", "key", "value", "attn_mask")
_ATTENTION_OPTIONS = {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def substitute_calls(module: fx.GraphModule, claims: Claims) -> None:
    """Any call that is left as it is still runs, and is fused through its ATen ops."""
    nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    # A substitute has no second derivative and no batching rule, and its result's metadata is Dynamo's example's.
    if any(dynamo_graphs.transforms(node) or dynamo_graphs.changes_metadata(node) for node in nodes):
        return
    # After a write through `.data` a gradient depends on which values it reads, so it has to read those of torch's own.
    overwritten = list(filter(dynamo_graphs.is_written_data, nodes))
    for part in dynamo_graphs.traced_inline(module):
        for node in part.graph.nodes:
            is_attention = node.target is F.scaled_dot_product_attention
            if operand := _returned_operand(node):
                node.replace_all_uses_with(operand)
                part.graph.erase_node(node)
            elif _touches(node, overwritten):
                continue
            elif found := _attention(node, claims) if is_attention else _composite(node, claims):
                substitute, operands = found
                node.op, node.target = "call_function", call_substitute
                node.args, node.kwargs = (substitute.key, *operands), {}
                node.meta["substitute"] = substitute  # It lives for as long as the graph does.
        part.recompile()


def _touches(node: fx.Node, tensors: Sequence[fx.Node]) -> bool:
    return any(dynamo_graphs.shares_memory(x, tensor) for tensor in tensors for x in (node, *node.all_input_nodes))


def _returned_operand(node: fx.Node) -> fx.Node | None:
    """Where `dropout` drops nothing, eager returns its operand. Torch would trace a copy, which a write would miss."""
    if node.op != "call_function" or node.target not in (F.dropout, torch.dropout):
        return None
    given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    is_off = given.get("training", given.get("train")) is False or given.get("p") == 0
    p = given.get("p", 0.5)
    return given["input"] if is_off and isinstance(p, int | float) and 0 <= p <= 1 else None


def _are_ours(examples: Sequence[Any], claims: Claims) -> bool:
    if not all(is_plain_tensor(x) and claims.refusal(x) is None for x in examples):
        return False
    has_hints = all(hint_of(size) is not None for x in examples for size in x.shape)
    return has_hints and len({x.device for x in examples}) == 1


def _composite(node: fx.Node, claims: Claims) -> tuple[Substitute, list[fx.Node]] | None:
    if not (call := composite_call(node)):
        return None
    function, args, kwargs = call
    given = [x for x in leaves(args, kwargs) if isinstance(x, fx.Node)]
    is_tensor = [isinstance(example_of(x), Tensor) for x in given]
    order = sorted(range(len(given)), key=lambda at: not is_tensor[at])
    operands, count = [given[at] for at in order], sum(is_tensor)
    examples = list(map(example_of, operands))
    tensors = [*results_in(example_of(node)), *examples[:count]]
    if not count or not _are_ours(tensors, claims):
        return None
    sizes = layout_symbols(tensors)
    if not all(isinstance(x, torch.SymInt) and expression_of(x).free_symbols <= sizes for x in examples[count:]):
        return None
    slots: Any = (Slot(order.index(at)) for at in range(len(given)))
    args, kwargs = fx.map_arg((args, kwargs), lambda _: next(slots))
    substitute = CompositeCall(function, args, kwargs, example_of(node))
    return (substitute, operands) if substitute.fits(examples) else None


def _attention(node: fx.Node, claims: Claims) -> tuple[Substitute, list[fx.Node]] | None:
    given: dict[str, Any] = dict(zip((*_ATTENTION_TENSORS, *_ATTENTION_OPTIONS), node.args, strict=False))
    given |= node.kwargs
    operands = [given[name] for name in _ATTENTION_TENSORS if given.get(name) is not None]
    options = {name: given.get(name, default) for name, default in _ATTENTION_OPTIONS.items()}
    example = example_of(node)
    if any(isinstance(x, fx.Node) for x in options.values()):
        return None
    if not _are_ours([example, *map(example_of, operands)], claims):
        return None
    few: list[Any] = [unrepeated(x, node) for x in operands[1:3]]
    if all(few) and _have_equal_heads(*few) and _have_equal_heads(*operands[:3]):
        operands[1:3], options["enable_gqa"] = few, True
    if len(operands) == 3 and not options["enable_gqa"]:
        return None
    return AttentionCall((), options, example), operands


def _have_equal_heads(*nodes: fx.Node) -> bool:
    examples = list(map(example_of, nodes))
    return all(x.ndim == 4 for x in examples) and len({expression_of(x.shape[1]) for x in examples}) == 1
