"""Torch functions that we trace ourselves, because Thunder lacks them or some of their arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.compile_data import get_compile_data
from thunder.core.jit_ext import record_source_loc_in_symbol_header
from thunder.core.options import CACHE_OPTIONS
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx
from torch.nn.attention import sdpa_kernel

from ....composites.table import fits
from ....program.products import has_few_rows
from ..aliases import written_by
from ..execution.attention import attention
from ..execution.attention_backends import Blocks, call_in_blocks, entered, noted_blocks, traced_sdpa_kernel
from ..executor_list import earlier_executors
from ..internals import TRACED_AS, lookasides_of, method_of
from ..proxies import are_fusible, is_static, shape_of, tensors
from . import checkpoints, grad_mode
from .autocast import AUTOCAST, autocast, narrowed
from .composite_calls import CALLS, traced_composite
from .named_results import WITH_NAMED_RESULTS, with_names
from .rewrites import REWRITES

_LOOKBACK = 64  # Symbols searched for the one that repeated a key's heads.


def _recent_producer(value: TensorProxy) -> BoundSymbol | None:
    """The symbol that made `value`, if nothing has been written since."""
    for bsym in reversed(get_tracectx().peek_scope()[-_LOOKBACK:]):
        if written_by(bsym):
            return None
        if any(result is value for result in bsym.flat_proxy_outs):
            return bsym
    return None


def _unrepeated(x: TensorProxy) -> Callable[[], TensorProxy] | None:
    """If `x` only repeats each head of another tensor, a function that traces that tensor."""
    maker = _recent_producer(x)
    if maker is None or x.ndim != 4 or not is_static(x) or ProxyTag.DETACHED_AUTOGRAD_GRAPH in x.tags:
        return None
    batch, heads, *inner = shape_of(x)
    if maker.sym is ltorch.repeat_interleave and maker.args[0].ndim == 4:
        source = maker.args[0]
        return (lambda: source) if shape_of(source)[1] not in (0, heads) else None
    if maker.sym not in (ltorch.reshape, ltorch.flatten) or (expansion := _recent_producer(maker.args[0])) is None:
        return None
    if expansion.sym is not ltorch.expand or expansion.args[0].ndim != 5:
        return None
    source, groups = expansion.args[0], shape_of(expansion.args[0])[1]
    if not 0 < groups < heads or ProxyTag.DETACHED_AUTOGRAD_GRAPH in expansion.output.tags:
        return None
    shapes = (batch, groups, 1, *inner), (batch, groups, heads // groups, *inner)
    return (lambda: ltorch.squeeze(source, 2)) if (shape_of(source), shape_of(expansion.output)) == shapes else None


def _sdpa(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorProxy:
    is_claimed = are_fusible(tensors((query, key, value, attn_mask)), symbolic=True) and not any(
        ltorch.scaled_dot_product_attention.id in executor.implmap for executor in earlier_executors()
    )
    if enable_gqa and any(query.shape[-3] % x.shape[-3] for x in (key, value)):
        raise ValueError("with enable_gqa, the heads of the key and of the value must divide those of the query")
    if not is_claimed:
        if enable_gqa:
            key, value = (ltorch.repeat_interleave(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        return TRACED_AS[F.scaled_dot_product_attention](
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale
        )
    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask must be None when is_causal is set")
    if query.ndim == 4 and query.shape[1] == key.shape[1] == value.shape[1]:
        few_keys, few_values = _unrepeated(key), _unrepeated(value)
        if few_keys and few_values:
            key, value, enable_gqa = few_keys(), few_values(), True
    grouped = bool(enable_gqa) and not query.shape[-3] == key.shape[-3] == value.shape[-3]
    return attention(*narrowed(query, key, value, attn_mask), dropout_p, is_causal, scale, grouped, noted_blocks())


def _addmm(bias: TensorProxy, a: TensorProxy, b: TensorProxy, /, *, beta: float = 1, alpha: float = 1) -> TensorProxy:
    """Its signature says which calls thunderfx keeps in the graph."""
    is_linear = (beta, alpha, bias.ndim, a.ndim) == (1, 1, 1, 2) and bias.dtype == a.dtype == b.dtype
    if is_linear and are_fusible((bias, a, b)) and has_few_rows(shape_of(a), shape_of(b)) and bias.shape == b.shape[1:]:
        return ltorch.linear(a, b.mT, bias)
    return TRACED_AS[torch.addmm](bias, a, b, beta=beta, alpha=alpha)


def _mm(a: TensorProxy, b: TensorProxy, /) -> TensorProxy:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("mm takes two matrices")
    return ltorch.matmul(a, b)


PRODUCTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.scaled_dot_product_attention: _sdpa,
    torch.addmm: _addmm,
    torch.Tensor.addmm: _addmm,
    torch.mm: _mm,
    torch.Tensor.mm: _mm,
}
_TRACED = PRODUCTS | REWRITES


def _thunders(function: Callable[..., Any]) -> Callable[..., Any]:
    """What Thunder would trace for the function."""
    is_method = getattr(torch.Tensor, function.__name__, None) is function
    if known := TRACED_AS.get(function) or (is_method and method_of(function.__name__)):
        return known
    if inspect.isfunction(function):
        return function
    if function in CALLS and CALLS[function].is_in_place and (pure := TRACED_AS.get(CALLS[function].function)):
        return lambda a, /, *args, **kwargs: ltorch.copy_(a, pure(a, *args, **kwargs))

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"Thunder has no {function.__name__}, and ours does not take these arguments")

    return refuse


def _lookaside(function: Callable[..., Any]) -> Callable[..., Any]:
    trace, thunders = _TRACED.get(function), _thunders(function)

    def lookaside(*args: Any, **kwargs: Any) -> Any:
        # Thunder lets the last executor's lookaside win, but the user's order says otherwise.
        for executor in earlier_executors():
            if function in lookasides_of(executor):
                return lookasides_of(executor)[function](*args, **kwargs)
        if not all(type(x) is TensorProxy for x in tensors((*args, *kwargs.values()))):
            return thunders(*args, **kwargs)
        args, kwargs = autocast(function, args, kwargs)
        if function in CALLS and (result := traced_composite(function, args, kwargs)) is not None:
            return result
        # With symbolic values, a rewrite would keep the first call's numbers.
        is_frozen = function in REWRITES and get_compile_data().cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES
        if trace is None or is_frozen or not fits(trace, args, kwargs):
            return thunders(*args, **kwargs)
        return trace(*args, **kwargs)

    return record_source_loc_in_symbol_header(with_names(lookaside) if function in WITH_NAMED_RESULTS else lookaside)


def _attention_in_blocks(blocks: Blocks, _: int, /, *args: Any, **kwargs: Any) -> TensorProxy:
    with entered(blocks):
        return lookasides()[F.scaled_dot_product_attention](*args, **kwargs)


@cache
def lookasides() -> dict[Callable[..., Any], Callable[..., Any]]:
    table = {
        function: _lookaside(function) for function in {*_TRACED, *AUTOCAST, *WITH_NAMED_RESULTS} & TRACED_AS.keys()
    }
    # A method called on a proxy arrives as Thunder's symbol for it.
    methods = [function for function in table if hasattr(torch.Tensor, function.__name__)]
    table |= {TRACED_AS[method]: table[method] for method in methods}
    table |= {function: _lookaside(function) for function in CALLS}
    for method in CALLS:
        if getattr(torch.Tensor, method.__name__, None) is method and (thunders := method_of(method.__name__)):
            table[thunders] = table[method]
    table[TensorProxy.__setitem__] = table[torch.Tensor.__setitem__]
    table[TensorProxy.__floordiv__] = table[torch.floor_divide]
    table[TensorProxy.__pow__] = table[torch.pow]
    table[sdpa_kernel] = traced_sdpa_kernel
    table[inspect.unwrap(sdpa_kernel)] = inspect.unwrap(traced_sdpa_kernel)  # As a decorator, it calls its generator.
    table[call_in_blocks] = _attention_in_blocks
    return table | grad_mode.LOOKASIDES | checkpoints.LOOKASIDES
