"""The two places where Thunder has no hook for what we need. Neither changes what other executors get."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import thunder
import torch
from thunder.extend import resolve_executors
from torch import Tensor
from torch.nn import attention

from ..after_import import after_import
from ..fusion import Fusion
from .lookasides import KEYWORDS, NAME, TRACED

# What dynamo makes of `with sdpa_kernel(...)`. Thunder runs them while it traces, and our attention notes their effect.
_BACKEND_SWITCHES = (attention._sdpa_kernel, attention._backend_from_string)

_has_fusions: WeakKeyDictionary[Callable[..., Any], bool] = WeakKeyDictionary()


def install() -> None:
    after_import("thunder.dynamo.splitter", _keep_graphs_whole)
    thunder.connect_to_autograd = _with_cheap_zeros(thunder.connect_to_autograd)


def _keep_graphs_whole() -> None:
    """thunderfx cuts a graph at each function that Thunder lacks, without asking the executors' lookasides."""
    splitter: Any = sys.modules["thunder.dynamo.splitter"]
    is_supported = splitter.is_node_supported_by_thunder

    @wraps(is_supported)
    def is_supported_with_ours(node: torch.fx.Node, thunder_options: dict[str, Any]) -> tuple[bool, Any]:
        target = getattr(torch.Tensor, str(node.target), None) if node.op == "call_method" else node.target
        is_traced = target in _BACKEND_SWITCHES or (target in TRACED and node.kwargs.keys() <= KEYWORDS)
        if is_traced and any(executor.name == NAME for executor in resolve_executors(thunder_options.get("executors"))):
            return True, None
        return is_supported(node, thunder_options)

    splitter.is_node_supported_by_thunder = is_supported_with_ours


def _with_cheap_zeros(connect: Callable[..., None]) -> Callable[..., None]:
    """Autograd fills a whole tensor with zeros for each result that the loss does not use, such as a model's logits.

    Our kernels specialise on strides, so one zero with strides of 0 does as well.
    """

    @wraps(connect)
    def connect_to_autograd(*, backward_fn: Callable[..., Any], flat_output: Sequence[Any], **rest: Any) -> None:
        if len(flat_output) < 2 or not _is_ours(backward_fn):
            return connect(backward_fn=backward_fn, flat_output=flat_output, **rest)
        fresh = [x for x in flat_output if isinstance(x, Tensor) and not x.requires_grad]
        if any(type(x) is not Tensor for x in fresh):
            return connect(backward_fn=backward_fn, flat_output=flat_output, **rest)
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in flat_output]

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            for position, kind in enumerate(kinds):
                if kind is not None and cotangents[position] is None:
                    shape, dtype, device = kind
                    cotangents[position] = torch.zeros((), dtype=dtype, device=device).expand(shape)
            return backward_fn(saved, cotangents)

        connect(backward_fn=backward, flat_output=flat_output, **rest)
        node = next((x.grad_fn for x in fresh if x.grad_fn is not None), None)
        if isinstance(node, torch.autograd.function.FunctionCtx):
            node.set_materialize_grads(False)

    return connect_to_autograd


def _is_ours(backward_fn: Callable[..., Any]) -> bool:
    if backward_fn not in _has_fusions:
        names = getattr(inspect.unwrap(backward_fn), "__globals__", {})
        _has_fusions[backward_fn] = any(isinstance(value, Fusion) for value in names.values())
    return _has_fusions[backward_fn]
