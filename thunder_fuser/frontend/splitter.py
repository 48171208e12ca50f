"""Where thunderfx cuts a graph, if our executor is listed."""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.langctxs import Languages, langctx
from thunder.core.symbol import Symbol
from thunder.extend import resolve_executors
from torch import Tensor, fx
from torch.nn import attention

from . import pieces
from .claims import are_ours
from .executor_list import assuming, lists_us
from .lookasides import PRODUCTS
from .proxies import tensors
from .rewrites import REWRITES
from .rules import RULES
from .rules.table import fits

# What dynamo makes of `with sdpa_kernel(...)`. Thunder runs them while it traces, and our attention notes their effect.
_BACKEND_SWITCHES = (attention._sdpa_kernel, attention._backend_from_string)
_AUTOCAST_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, Tensor.matmul, operator.matmul)
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)

# Thunder tries each call, with its gradient, which takes half of a first step. A model's layers repeat their calls.
_supported_calls: WeakKeyDictionary[fx.Graph, set[Hashable]] = WeakKeyDictionary()


def keep_graphs_whole() -> None:
    """thunderfx cuts a graph at each function that Thunder lacks, without asking the executors' lookasides."""
    splitter: Any = sys.modules["thunder.dynamo.splitter"]
    is_supported, convert = splitter.is_node_supported_by_thunder, splitter.checkpoint_converter

    @wraps(is_supported)
    def is_supported_with_ours(node: fx.Node, thunder_options: dict[str, Any]) -> tuple[bool, Any]:
        if not lists_us(executors := resolve_executors(thunder_options.get("executors"))):
            return is_supported(node, thunder_options)
        node.meta[pieces.OURS] = True
        target = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
        # Thunder would take this, and then fail for want of an argument that newer versions of torch do not pass.
        if target is torch.ops.higher_order.autograd_function_apply and "args_tensor_mask" not in node.kwargs:
            return False, None
        call, known = _signature(node), _supported_calls.setdefault(node.graph, set())
        if call in known or _is_traced_by_us(node, target):
            return True, None
        with assuming(executors):
            if target in REWRITES and fits(REWRITES[target], node.args, node.kwargs):
                # Tried without a gradient, for which Thunder's trial would not ask our executor.
                trial = sys.modules["thunder.dynamo.utils"].try_execute_thunder_symbol
                verdict = trial(langctx(Languages.TORCH)(REWRITES[target]), node, {"disable_torch_autograd": True})
            else:
                verdict = is_supported(node, thunder_options)
        if verdict[0] and call is not None:
            known.add(call)
        return verdict

    @wraps(convert)
    def convert_and_prepare(whole: fx.GraphModule, piece: fx.GraphModule) -> None:
        convert(whole, piece)
        pieces.prepare(piece, whole)

    splitter.is_node_supported_by_thunder, splitter.checkpoint_converter = is_supported_with_ours, convert_and_prepare


def _is_traced_by_us(node: fx.Node, target: Any) -> bool:
    if target in _BACKEND_SWITCHES or _has_only_our_rule(node, target):
        return True
    if target in PRODUCTS and fits(PRODUCTS[target], node.args, node.kwargs):
        return True
    # Thunder tries each op without autocast. Dynamo has accepted operands that differ in dtype, so it is on there.
    operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
    return target in _AUTOCAST_PRODUCTS and len({x.dtype for x in operands if isinstance(x, Tensor)}) > 1


def _has_only_our_rule(node: fx.Node, target: Any) -> bool:
    """Thunder has no decomposition for the call, but a rule of ours takes it."""
    symbol = ltorch._torch_to_thunder_function_map.get(target)
    if not isinstance(symbol, Symbol) or not symbol.is_prim or symbol.id not in RULES:
        return False
    if not all(isinstance(operand.meta.get("example_value"), Tensor) for operand in node.all_input_nodes):
        return False
    args, kwargs = sys.modules["thunder.dynamo.utils"].get_proxy_inputs_from_node(node)
    return are_ours(tensors((*args, *kwargs.values()))) and RULES[symbol.id].takes(args, kwargs)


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
