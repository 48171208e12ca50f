"""Attention stays whole, on whichever back end torch's own dispatch picks at run time.

The forward calls torch's function under autograd, and hands that small graph to the backward as an opaque tape. So
every back end, mask conversion and padding rule is torch's own, in both directions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from torch import Tensor
from torch.nn.attention import SDPBackend

from ....program.statements import Attention, AttentionBackward, Call
from ..operators import operator
from ..proxies import are_fusible, dtype_of, tensors
from .additive_masks import AdditiveMask
from .attention_backends import Blocks, chosen_backend, entered, own_blocks
from .tape import Tape

_MASK, _DROPOUT_P, _IS_CAUSAL, _GROUPED, _BLOCKS = 3, 4, 5, 7, 8  # Positions among the arguments of `_attend`.
_calls = count()


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    blocks: Blocks,
) -> Tensor:
    with entered(blocks) if blocks else nullcontext():
        arguments = mask, dropout_p, is_causal
        # A boolean mask stays as it is, since the back ends differ in what they make of a row that it hides whole.
        is_strided = mask is not None and mask.is_floating_point() and mask.ndim and mask.stride(-1) != 1
        if is_strided and _would_use_math(query, key, value, *arguments, scale=scale, enable_gqa=grouped):
            arguments = mask.contiguous(), dropout_p, is_causal  # type: ignore[union-attr]
        if grouped and _would_use_math(query, key, value, *arguments, scale=scale, enable_gqa=True):
            # Not every fused back end takes grouped heads, and a copy of them costs far less than the math one.
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
            grouped = False
        return F.scaled_dot_product_attention(query, key, value, *arguments, scale=scale, enable_gqa=grouped)


def _would_use_math(*args: Any, **kwargs: Any) -> bool:
    return chosen_backend(*args, **kwargs) == SDPBackend.MATH


def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any, mask_gradient: bool, call: int = 0
) -> tuple[Tensor, Tape]:
    tape = Tape(query.is_cuda and torch.cuda.is_current_stream_capturing())
    if mask_gradient and mask is not None:
        return tape.record(lambda *leaves: _attend(*leaves, *options), (query, key, value, mask)), tape
    constant = None if mask is None else tape.detached(mask)
    return tape.record(lambda q, k, v: _attend(q, k, v, constant, *options), (query, key, value)), tape


def _backward(gradient: Tensor, tape: Tape, likes: Sequence[Any]) -> tuple[Tensor | None, ...]:
    gradients = tape.gradients(gradient)
    return (*gradients, *[None] * (len(likes) - len(gradients)))


def _result(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    mask: TensorProxy | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    blocks: Blocks,
) -> TensorProxy:
    """Thunder's `grad` needs a named parameter for each argument."""
    inner = 3 if grouped else 2
    batch = clang.compute_broadcast_shape(*(tuple(x.shape[:-inner]) for x in (query, key, value)))
    return TensorProxy(like=query, shape=(*batch, *query.shape[-inner:-1], value.shape[-1]))


def _forward_meta(*args: Any, mask_gradient: bool, call: int = 0) -> tuple[TensorProxy, Proxy]:
    """`call` is the same for a checkpoint's repetition of an attention, and differs for any other."""
    return _result(*args), Proxy(prefix="tape")


def _backward_meta(gradient: TensorProxy, tape: Proxy, likes: Sequence[Any]) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(shape=shape, dtype=dtype, device=gradient.device) for shape, dtype in likes)


# The arguments of the first two are those of `_attend`.
attention = operator("attention", _result, _attend)
attention_forward = operator("attention_forward", _forward_meta, _forward)
attention_backward = operator("attention_backward", _backward_meta, _backward)


def is_replaceable_sdpa(bsym: BoundSymbol) -> bool:
    """Whether it is Thunder's own symbol for attention, on tensors for which ours takes its place."""
    is_sdpa = bsym.sym.id == ltorch.scaled_dot_product_attention.id
    return is_sdpa and are_fusible(tensors(bsym.flat_args), symbolic=True)


def is_attention(bsym: BoundSymbol) -> bool:
    return bsym.sym.id in (attention.id, attention_forward.id, attention_backward.id)


def call_maker(bsym: BoundSymbol) -> Callable[..., Call]:
    """The kind of call that any symbol is in a program, with the fields of that kind filled in."""
    if bsym.sym.id not in (attention.id, attention_forward.id):
        return AttentionBackward if bsym.sym.id == attention_backward.id else Call
    dropout_p, grouped, blocks = (bsym.args[at] for at in (_DROPOUT_P, _GROUPED, _BLOCKS))
    is_known = not isinstance(dropout_p, Proxy)
    return partial(
        Attention,
        make_additive=AdditiveMask(dropout_p, grouped, blocks and own_blocks(blocks)) if is_known else None,
        has_mask=bsym.args[_MASK] is not None,
        is_causal=bsym.args[_IS_CAUSAL] is not False,
        mask_gradient=bsym.kwargs.get("mask_gradient", False),
        draw=bsym.kwargs.get("call") if bsym.args[_DROPOUT_P] != 0 else None,
    )


def as_simplified(call: Attention) -> BoundSymbol:
    """The symbol that `call` was made from, with what the passes have changed."""
    args = list(call.origin.args)
    args[_BLOCKS] = args[_BLOCKS] and own_blocks(args[_BLOCKS])
    if args[_MASK] is not None and not call.has_mask:
        args[_MASK], args[_IS_CAUSAL] = None, call.is_causal
    if len(call.results) == 1:
        return call.origin.from_bsym(sym=attention, args=args, kwargs={}, output=call.origin.flat_outs[0])
    return call.origin.from_bsym(args=args, kwargs={"mask_gradient": call.mask_gradient})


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
    return query, key, value, attn_mask, dropout_p, is_causal, scale, False, ()


def execute_sdpa(*args: Any, **kwargs: Any) -> TensorProxy:
    return attention(*_own_arguments(*args, **kwargs))


def differentiate_sdpa(*args: Any, **kwargs: Any) -> TensorProxy:
    return differentiate(*_own_arguments(*args, **kwargs))


def differentiate(*args: Any) -> TensorProxy:
    operands = [x for x in args[:4] if x is not None and dtype_of(x).is_floating_point]
    result, tape = attention_forward(*args, mask_gradient=len(operands) == 4, call=next(_calls))
    gradients = attention_backward(prims.get_grad(result), tape, tuple((tuple(x.shape), x.dtype) for x in operands))
    for operand, gradient in zip(operands, gradients, strict=True):
        prims.put_grad(operand, gradient)
    return result
