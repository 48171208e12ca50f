"""Which calls in dynamo's graph we trace ourselves. thunderfx would cut the graph there, since it asks only Thunder."""

from __future__ import annotations

import operator
import sys
from typing import Any, cast

import torch
import torch.nn.functional as F
from thunder.core.proxies import NumberProxy, pyval
from thunder.core.symbol import Symbol
from torch import Tensor, fx

from ....composites.table import fits
from ..bindings import BOUND_COMPOSITES, takes
from ..execution.attention_backends import ATTENDING, call_in_blocks
from ..internals import TRACED_AS
from ..proxies import are_fusible, tensors
from .autocast import CONVOLUTIONS, NARROWING
from .composite_calls import CALLS, is_ours
from .fx_graphs import function_of
from .lookasides import PRODUCTS, lookasides
from .torch_calls import CallSite

_AUTOCAST_PRODUCTS = (F.linear, *CONVOLUTIONS, torch.matmul, Tensor.matmul, operator.matmul)


def is_traced_by_us(node: fx.Node) -> bool:
    """Whether a lookaside of ours takes the call, so that Thunder's own trial of it would say nothing."""
    target = function_of(node)
    if target is call_in_blocks:
        target = ATTENDING[cast(int, node.args[1])]
        return target in PRODUCTS and fits(PRODUCTS[target], node.args[2:], node.kwargs)
    if _gets_our_symbol(node, target):
        return True
    if target in PRODUCTS and fits(PRODUCTS[target], node.args, node.kwargs):
        return True
    return _needs_autocast(node, target)


def has_our_composite(node: fx.Node) -> bool:
    """Whether the call becomes a symbol of Thunder's that is bound to one of our composites."""
    symbol = TRACED_AS.get(function_of(node))
    if not isinstance(symbol, Symbol) or symbol.id not in BOUND_COMPOSITES:
        return False
    if not all(isinstance(operand.meta.get("example_value"), Tensor) for operand in node.all_input_nodes):
        return False
    args, kwargs = _proxy_arguments(node)
    return are_fusible(tensors((*args, *kwargs.values()))) and takes(BOUND_COMPOSITES[symbol.id], args, kwargs)


def is_served_by_torchs_definition(node: fx.Node) -> bool:
    """Whether we fuse torch's definition of the call, or Inductor could not improve on that definition either."""
    function = function_of(node)
    if function is getattr(operator, name := getattr(function, "__name__", ""), None):
        function = getattr(Tensor, f"__{name.strip('_')}__", None)
    if function not in lookasides():
        return False
    try:
        site = CallSite(function, *_with_plain_numbers(_proxy_arguments(node)))
        examples: list[Any] = []
        fx.map_arg((node.args, node.kwargs), lambda operand: examples.append(operand.meta.get("example_value")))
        tracked = [x.requires_grad for x in examples if isinstance(x, Tensor)]
        return len(tracked) == len(site.operands) and site.needs_no_other_compiler(tracked)
    except Exception:  # It reads data, or a size depends on data.
        return False


def _gets_our_symbol(node: fx.Node, target: Any) -> bool:
    examples = (operand.meta.get("example_value") for operand in node.all_input_nodes)
    if target not in CALLS or not all(isinstance(x, Tensor | torch.SymInt) for x in examples):
        return False
    try:
        given = _proxy_arguments(node)
    except TypeError:  # A size depends on data.
        return False
    return is_ours(target, *_with_plain_numbers(given))


def _needs_autocast(node: fx.Node, target: Any) -> bool:
    """Thunder tries each op without autocast. Dynamo has accepted operands that differ in dtype, so it is on there."""
    operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
    is_decomposed = target in NARROWING and not getattr(TRACED_AS.get(target), "is_prim", True)
    is_narrowed = is_decomposed or target in _AUTOCAST_PRODUCTS
    return is_narrowed and len({x.dtype for x in operands if isinstance(x, Tensor)}) > 1


def _proxy_arguments(node: fx.Node) -> Any:
    """The call's `args` and `kwargs`, as Thunder's trial would make them."""
    return sys.modules["thunder.dynamo.utils"].get_proxy_inputs_from_node(node)


def _with_plain_numbers(arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda x: pyval(x) if isinstance(x, NumberProxy) else x)
