"""Edits of dynamo's graph, before and after thunderfx cuts it into pieces for Thunder and for Inductor."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import grad_mode
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from ..execution.attention_backends import ATTENDING, Block, Blocks, call_in_blocks, enabled_backends
from ..internals import TRACED_AS
from .checkpoints import CHECKPOINT
from .lookasides import lookasides

_set_grad_enabled = torch._C._set_grad_enabled
_aten = torch.ops.aten
_TRANSPOSES = {_aten.numpy_T: "T", _aten.mT: "mT", _aten.matrix_H: "H", _aten.mH: "mH"}


def function_of(node: fx.Node) -> Any:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target


def recompile(module: fx.GraphModule) -> None:
    sys.modules["thunder.dynamo.utils"].recompile_graph(module)


def bodies(node: fx.Node) -> Iterator[fx.GraphModule]:
    """The subgraphs that a higher-order op, such as a checkpoint, calls."""
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            value = getattr(node.graph.owning_module, str(operand.target), None)
            if isinstance(value, fx.GraphModule):
                yield value


def transposes_to_attributes(module: fx.GraphModule) -> None:
    """A newer Dynamo records `x.T` as the ATen op behind it, but Thunder knows only the attribute."""
    is_changed = False
    for node in module.graph.nodes:
        for body in bodies(node):
            transposes_to_attributes(body)
        if node.op == "call_function" and node.target in _TRANSPOSES and not node.kwargs:
            node.target, node.args = getattr, (*node.args, _TRANSPOSES[node.target])
            is_changed = True
    if is_changed:
        recompile(module)


def trace_checkpoints(module: fx.GraphModule) -> None:
    """Thunder calls a checkpoint's body without its interpreter, so the body has to call what the interpreter would."""
    symbols, ours = TRACED_AS, lookasides()
    for call in module.graph.find_nodes(op="call_function", target=CHECKPOINT):
        for body in bodies(call):
            trace_checkpoints(body)
            for node in body.graph.nodes:
                function = function_of(node)
                if node.op.startswith("call") and function in ours:
                    node.op, node.target = "call_function", ours[function]
                elif node.op == "call_function":
                    node.target = symbols.get(function, function)
            recompile(body)


def differentiable_results(piece: fx.GraphModule) -> list[bool]:
    """For each tensor that the piece returns, whether autograd recorded how eager made it."""
    (output,) = piece.graph.find_nodes(op="output")
    examples = tree_leaves([node.meta.get("example_value") for node in output.all_input_nodes])
    return [example.grad_fn is not None for example in examples if isinstance(example, Tensor)]


def last_grad_mode(module: fx.GraphModule) -> bool | None:
    """The grad mode that the graph ends in, or None if it never sets one."""
    switches = module.graph.find_nodes(op="call_function", target=_set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else None


def reset_grad_mode_between_pieces(whole: fx.GraphModule, at_entry: bool, at_exit: bool) -> None:
    """A piece begins by setting the mode that it needs. The mode that it leaves behind cannot be relied on.

    Thunder applies a trace's last mode only at the call that made the trace, and Inductor only if it differs from the
    mode that it was compiled in.
    """
    pieces = [node for node in whole.graph.nodes if node.op == "call_module"]
    for piece in pieces:
        with whole.graph.inserting_after(piece):
            whole.graph.call_function(_set_grad_enabled, (at_exit if piece is pieces[-1] else at_entry,))
    recompile(whole)


def inference_mode_to_grad_mode(module: fx.GraphModule, at_entry: bool) -> None:
    """No piece could hand an open `inference_mode` block on. Only its effect on gradients is kept."""
    mode, outer_modes = at_entry, {}
    for node in module.graph.nodes:
        if node.target is grad_mode._enter_inference_mode:
            outer_modes[node] = mode
            node.target, node.args = _set_grad_enabled, (not node.args[0],)
        elif node.target is grad_mode._exit_inference_mode:
            node.target, node.args = _set_grad_enabled, (outer_modes[node.args[0]],)
        if node.target is _set_grad_enabled:
            mode = node.args[0]
    if outer_modes:
        recompile(module)


def bind_attention_to_blocks(module: fx.GraphModule, outer: Blocks = ()) -> None:
    """Removes dynamo's calls that switch the back ends, and has each attention enter the blocks that it lies in."""
    switches = module.graph.find_nodes(op="call_function", target=attention._sdpa_kernel)
    stack: list[Block] = []
    is_edited = bool(switches)
    for node in module.graph.nodes:
        blocks = (*outer, *stack)
        if node.target is attention._sdpa_kernel:
            # Dynamo marks the end of a block only by a switch back to the back ends that enclose it.
            block, enclosing = _block_of(node), blocks[-2][0] if len(blocks) > 1 else enabled_backends()
            if stack and set(block[0]) == set(enclosing):
                stack.pop()
            else:
                stack.append(block)
        elif blocks and node.op == "call_function" and node.target in ATTENDING:
            node.target, node.args, is_edited = call_in_blocks, (blocks, ATTENDING.index(node.target), *node.args), True
        else:
            for body in bodies(node):
                bind_attention_to_blocks(body, blocks)
    for node in (*switches, *module.graph.find_nodes(op="call_function", target=attention._backend_from_string)):
        if not node.users:
            module.graph.erase_node(node)
    if is_edited:
        recompile(module)


def _block_of(switch: fx.Node) -> Block:
    names, set_priority = switch.args
    backends = (attention._backend_from_string(name.args[0]) for name in names)  # type: ignore[union-attr, arg-type]
    return tuple(map(int, backends)), bool(set_priority)
