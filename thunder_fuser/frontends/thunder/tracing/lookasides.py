"""What a call of a torch function is traced as: a composite of ours, Thunder's own symbol, or torch's definition."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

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
from ...aten.functions.call import NotStrided, Untraceable
from ..aliases import written_by
from ..execution.attention import attention
from ..execution.attention_backends import Blocks, call_in_blocks, entered, noted_blocks, traced_sdpa_kernel
from ..executor_list import earlier_executors
from ..internals import TRACED_AS, is_auto_registered, is_known_to_another, lookasides_of, method_of, symbol_of
from ..proxies import are_fusible, is_sparse, is_static, note_sparse, shape_of, tensors
from . import checkpoints, grad_mode
from .autocast import autocast, narrowed
from .composite_calls import CALLS, traced_composite
from .named_results import with_names
from .rewrites import REWRITES
from .torch_calls import CallSite, NoTensor
from .torch_functions import DISTRUSTED, torch_ops

_LOOKBACK = 64  # Symbols searched for the one that repeated a key's heads.


def _recent_producer(value: TensorProxy) -> BoundSymbol | None:
    """The symbol that made `value`, if nothing has been written since."""
    for bsym in reversed(get_tracectx().peek_scope()[-_LOOKBACK:]):
        if written_by(bsym):
            return None
        if any(result is value for result in bsym.flat_proxy_outs):
            return bsym
    return None


def _stops_gradient(x: TensorProxy) -> bool:
    """Under `no_grad` every result has this tag, and then there is no gradient to stop."""
    return ProxyTag.DETACHED_AUTOGRAD_GRAPH in x.tags and grad_mode.is_grad_enabled()


def _unrepeated(x: TensorProxy) -> Callable[[], TensorProxy] | None:
    """If `x` only repeats each head of another tensor, a function that traces that tensor."""
    maker = _recent_producer(x)
    if maker is None or x.ndim != 4 or not is_static(x) or _stops_gradient(x):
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
    if not 0 < groups < heads or _stops_gradient(expansion.output):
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
    """With few rows it becomes a linear layer, which a region can hold."""
    is_linear = (beta, alpha, bias.ndim, a.ndim) == (1, 1, 1, 2) and bias.dtype == a.dtype == b.dtype
    if is_linear and are_fusible((bias, a, b)) and has_few_rows(shape_of(a), shape_of(b)) and bias.shape == b.shape[1:]:
        return ltorch.linear(a, b.mT, bias)
    return TRACED_AS[torch.addmm](bias, a, b, beta=beta, alpha=alpha)


def _mm(a: TensorProxy, b: TensorProxy, /) -> TensorProxy:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("mm takes two matrices")
    return ltorch.matmul(a, b)


# thunderfx keeps a call of one of these in its graph if it fits the signature here.
PRODUCTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.scaled_dot_product_attention: _sdpa,
    torch.addmm: _addmm,
    torch.Tensor.addmm: _addmm,
    torch.mm: _mm,
    torch.Tensor.mm: _mm,
}
_TRACED = PRODUCTS | REWRITES
_OPERATORS = """
add sub mul truediv floordiv mod pow matmul and or xor lshift rshift radd rsub rmul rtruediv rfloordiv rmod rpow rmatmul
rand ror rxor rlshift rrshift iadd isub imul itruediv ipow eq ne lt le gt ge abs neg pos invert getitem setitem
""".split()  # noqa: SIM905
# By torch's method, the proxy's own.
_OF_PROXIES = {
    getattr(torch.Tensor, name): vars(TensorProxy)[name] for name in ("float", *(f"__{op}__" for op in _OPERATORS))
}


def _thunders(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """What Thunder would trace for the function."""
    is_method = getattr(torch.Tensor, function.__name__, None) is function
    return TRACED_AS.get(function) or _OF_PROXIES.get(function) or (method_of(function.__name__) if is_method else None)


def _has_another_executor(function: Callable[..., Any]) -> bool:
    symbol = symbol_of(function)
    return symbol is not None and is_known_to_another(symbol, get_compile_data().executors_list)


def _traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Adds the call to the trace, and returns its results.

    A composite comes first. Next is `trace`, which is our rewrite or else Thunder's form, and is checked against torch.
    Where there is none that can be trusted, torch's definition is taken.
    """
    trace, thunders = _TRACED.get(function), _thunders(function)
    if thunders and not all(type(x) is TensorProxy and not is_sparse(x) for x in tensors((*args, *kwargs.values()))):
        return thunders(*args, **kwargs)
    args, kwargs = autocast(function, args, kwargs)
    if function in CALLS and (result := traced_composite(function, args, kwargs)) is not None:
        return result
    is_symbolic = get_compile_data().cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES
    # With symbolic values, a rewrite would keep the first call's numbers, and torch's definition its shapes.
    if trace is not None and not (is_symbolic and function in REWRITES) and fits(trace, args, kwargs):
        if function is F.scaled_dot_product_attention:  # It calls torch's own function, so there is nothing to check.
            return trace(*args, **kwargs)
    elif thunders is None or kwargs.get("out") is not None:
        trace = None
    elif is_auto_registered(function) or (function in DISTRUSTED and not is_symbolic):
        if _has_another_executor(function):
            return thunders(*args, **kwargs)
        trace = None
    else:
        trace = thunders
    site = CallSite(function, args, kwargs)
    try:
        return site.checked(partial(trace, *args, **kwargs)) if trace else site.as_in_torch()
    except NoTensor:
        if thunders and is_auto_registered(function):
            return thunders(*args, **kwargs)
        raise
    except NotStrided:
        if thunders and is_auto_registered(function):  # It can still be returned, or be given to such a symbol.
            return note_sparse(thunders(*args, **kwargs))
        raise


@cache
def lookaside_for(function: Callable[..., Any]) -> Callable[..., Any]:
    @record_source_loc_in_symbol_header
    def lookaside(*args: Any, **kwargs: Any) -> Any:
        # Thunder lets the last executor's lookaside win, but the user's order says otherwise.
        for executor in earlier_executors():
            if function in lookasides_of(executor):
                return lookasides_of(executor)[function](*args, **kwargs)
        try:
            return with_names(function, _traced(function, args, kwargs))
        except Untraceable as reason:  # To the user it is one more thing that Thunder cannot trace.
            raise NotImplementedError(str(reason)) from reason.__cause__

    lookaside.is_lookaside = True
    return lookaside


def _attention_in_blocks(blocks: Blocks, _: int, /, *args: Any, **kwargs: Any) -> TensorProxy:
    with entered(blocks):
        return lookasides()[F.scaled_dot_product_attention](*args, **kwargs)


@cache
def lookasides() -> dict[Callable[..., Any], Callable[..., Any]]:
    table = {function: lookaside_for(function) for function in {*torch_ops(), *_TRACED, *CALLS}}
    # A method called on a proxy arrives as Thunder's symbol for it, and an operator as the proxy's own function.
    for name in dir(torch.Tensor):
        if (thunders := method_of(name)) and (method := getattr(torch.Tensor, name)) in table:
            table[thunders] = table[method]
    table |= {own: lookaside_for(method) for method, own in _OF_PROXIES.items()}
    table[TensorProxy.__floordiv__] = table[torch.floor_divide]
    table[TensorProxy.__pow__] = table[torch.pow]
    # Run, not interpreted: it compares the module's weights with weak references, which no proxy is equal to.
    table[torch.nn.RNNBase._update_flat_weights] = torch.nn.RNNBase._update_flat_weights
    # It reads a mask's values for a hint, and the mask is applied without one too.
    table[torch.nn.modules.transformer._detect_is_causal_mask] = lambda mask, is_causal=None, size=None: bool(is_causal)
    table[sdpa_kernel] = traced_sdpa_kernel
    table[inspect.unwrap(sdpa_kernel)] = inspect.unwrap(traced_sdpa_kernel)  # As a decorator, it calls its generator.
    table[call_in_blocks] = _attention_in_blocks
    return table | grad_mode.LOOKASIDES | checkpoints.LOOKASIDES
