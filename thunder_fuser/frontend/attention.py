"""Attention stays whole, on whichever back end torch's own dispatch picks at run time.

The forward calls torch's function under autograd, and hands that small graph to the backward as an opaque tape. So
every back end, mask conversion and padding rule is torch's own, in both directions.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy
from torch import Tensor
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from .operators import operator
from .proxies import dtype_of

Backends = tuple[tuple[int, ...], bool]  # The arguments of `sdpa_kernel`.


def enabled_backends() -> Backends:
    return tuple(map(int, _cur_sdpa_kernel_backends(with_priority=True))), True


def own_choice(backends: Backends | None) -> Backends | None:
    """What of `backends`, as noted inside the traced code, is that code's doing. The rest is its caller's to choose."""
    if backends is None or backends == enabled_backends():
        return None
    order = torch._C._get_sdp_priority_order()
    return backends[0], list(backends[0]) != sorted(backends[0], key=order.index)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    backends: Backends | None,
) -> Tensor:
    chosen = nullcontext() if backends is None else sdpa_kernel(list(map(SDPBackend, backends[0])), backends[1])
    with chosen:
        arguments = mask, dropout_p, is_causal
        if grouped and _would_use_math(query, key, value, *arguments, scale=scale, enable_gqa=True):
            # Not every fused back end takes grouped heads, and a copy of them costs far less than the math one.
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
            grouped = False
        return F.scaled_dot_product_attention(query, key, value, *arguments, scale=scale, enable_gqa=grouped)


def _would_use_math(*args: Any, **kwargs: Any) -> bool:
    try:
        return SDPBackend(torch._fused_sdp_choice(*args, **kwargs)) == SDPBackend.MATH
    except RuntimeError:  # No enabled back end takes these arguments.
        return True


class _Graph(NamedTuple):
    result: Tensor
    leaves: list[Tensor]


class Tape:
    def __init__(self, result: Tensor, leaves: list[Tensor], is_captured: bool) -> None:
        self.graph: _Graph | None = _Graph(result, leaves)
        self.is_captured = is_captured  # Then the backward is run several times before it is captured too.


def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any, mask_gradient: bool
) -> tuple[Tensor, Tape]:
    is_captured = query.is_cuda and torch.cuda.is_current_stream_capturing()

    def detached(x: Tensor) -> Tensor:
        # A CUDA graph's inputs are refilled before each replay, which autograd would take for a write to saved data.
        return x.data if is_captured else x.detach()

    leaves = [detached(x).requires_grad_() for x in (query, key, value)]
    if mask is not None:
        mask = detached(mask).requires_grad_(mask_gradient)
    with torch.enable_grad():
        result = _attend(leaves[0], leaves[1], leaves[2], mask, *options)
    leaves += [mask] if mask is not None and mask_gradient else []
    return detached(result), Tape(result, leaves, is_captured)


def _backward(gradient: Tensor, tape: Tape, likes: Sequence[Any]) -> tuple[Tensor | None, ...]:
    graph = tape.graph
    if graph is None:
        raise RuntimeError("attention's saved tensors were freed by an earlier backward; pass retain_graph=True to it")
    keep = tape.is_captured or torch._C._autograd._get_current_graph_task_keep_graph()
    if not keep:
        tape.graph = None
    gradients = torch.autograd.grad(graph.result, graph.leaves, gradient, retain_graph=keep)
    return (*gradients, *[None] * (len(likes) - len(gradients)))


def _result(query: TensorProxy, key: TensorProxy, value: TensorProxy, *options: Any) -> TensorProxy:
    *_, grouped, _ = options
    inner = 3 if grouped else 2
    batch = clang.compute_broadcast_shape(*(tuple(x.shape[:-inner]) for x in (query, key, value)))
    return TensorProxy(like=query, shape=(*batch, *query.shape[-inner:-1], value.shape[-1]))


def _forward_meta(*args: Any, mask_gradient: bool) -> tuple[TensorProxy, Proxy]:
    return _result(*args), Proxy(prefix="tape")


def _backward_meta(gradient: TensorProxy, tape: Proxy, likes: Sequence[Any]) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(shape=shape, dtype=dtype, device=gradient.device) for shape, dtype in likes)


# The arguments of the first two are those of `_attend`.
attention = operator("attention", _result, _attend)
attention_forward = operator("attention_forward", _forward_meta, _forward)
attention_backward = operator("attention_backward", _backward_meta, _backward)


def _own_arguments(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, False, None


def execute_sdpa(*args: Any, **kwargs: Any) -> TensorProxy:
    return attention(*_own_arguments(*args, **kwargs))


def differentiate_sdpa(*args: Any, **kwargs: Any) -> TensorProxy:
    return differentiate(*_own_arguments(*args, **kwargs))


def differentiate(*args: Any) -> TensorProxy:
    operands = [x for x in args[:4] if x is not None and dtype_of(x).is_floating_point]
    result, tape = attention_forward(*args, mask_gradient=len(operands) == 4)
    gradients = attention_backward(prims.get_grad(result), tape, tuple((tuple(x.shape), x.dtype) for x in operands))
    for operand, gradient in zip(operands, gradients, strict=True):
        prims.put_grad(operand, gradient)
    return result
