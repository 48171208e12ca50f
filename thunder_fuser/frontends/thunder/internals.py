"""Thunder's private names and its habits of naming. Outside `patches/`, no other file relies on either."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import thunder
import thunder.torch as ltorch
import torch
from thunder.core import compile_data, jit_ext, transforms, update_aliases
from thunder.core.codeutils import SigInfo
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import FutureTensorProxy, NumberProxy, Proxy, ProxyTag, TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol, has_tags
from thunder.core.trace import TraceCtx
from thunder.executors import passes
from thunder.extend import Executor, get_always_executors
from thunder.torch.langctx import _method_name_to_fn_map

# Private names.

# What Thunder traces for each torch function. It is a symbol, or a function that calls one.
TRACED_AS: Mapping[Callable[..., Any], Any] = ltorch._torch_to_thunder_function_map

# The symbols that `TRACED_AS` does not lead to.
_INNER_SYMBOLS: Mapping[Callable[..., Any], Symbol] = {
    torch.softmax: ltorch._softmax,
    torch.ops.aten.exponential.default: ltorch.exponential,
}


def symbol_of(function: Callable[..., Any]) -> Symbol | None:
    symbol = _INNER_SYMBOLS.get(function) or TRACED_AS.get(function)
    if not isinstance(symbol, Symbol):  # A dispatcher for DTensors stands before some symbols, such as `reshape`.
        symbol = getattr(ltorch, getattr(function, "__name__", ""), None)
    return symbol if isinstance(symbol, Symbol) else None


def method_of(name: str) -> Callable[..., Any] | None:
    """What a proxy calls for its method of this name."""
    return _method_name_to_fn_map.get(name)


def recorded_shape(tensor: TensorProxy) -> tuple[Any, ...]:
    """Under symbolic values, the `shape` property would add a symbol to the trace."""
    return tuple(tensor._shape)


def lookasides_of(executor: Executor) -> dict[Callable[..., Any], Callable[..., Any]]:
    return executor._lookasides


def callables_of(bsym: BoundSymbol) -> dict[str, Any]:
    """By name, what a fusion's line in the trace calls."""
    return bsym._call_ctx


def torch_executors_function(symbol: Symbol) -> Callable[..., Any] | None:
    return getattr(symbol._module, symbol.name, None)


def fake_argument(value: object) -> Any:
    """An argument of a symbol that is no tensor, as torch takes it."""
    return ltorch._get_fake_arg(value)


def compile_statistics() -> Any:
    """What holds the traces of the function that is being compiled, or None."""
    return compile_data._compile_data.get()[1]


CACHE_INFO = thunder._cache_info_ctx


def cache_info() -> dict[str, Any]:
    """What Thunder compares, beside the arguments, to choose a trace for the running call. It is empty outside one."""
    return CACHE_INFO.get({})


def thunders_gradient(symbol: Symbol) -> Callable[..., Any] | None:
    return transforms._grad_fn_map.get(symbol.id)


def has_thunders_gradient(symbol: Symbol) -> bool:
    return symbol.id in transforms._grad_fn_map or symbol.id in transforms.augmented_forward_impls


def is_constant_to_autodiff(bsym: BoundSymbol) -> bool:
    return bsym.sym.id in transforms.nondifferentiable_vjp_symbols


def is_unchecked(symbol: object) -> bool:
    """Thunder has made the symbol from a list of names, and knows nothing of it."""
    return OpTags.AUTO_REGISTERED in (getattr(symbol, "tags", None) or ())


def is_auto_registered(function: Callable[..., Any]) -> bool:
    return is_unchecked(TRACED_AS.get(function))


def is_looked_aside_by_thunder(function: Callable[..., Any]) -> bool:
    return function in jit_ext._general_jit_lookaside_map


def is_known_to_another(symbol: Symbol, executors: Sequence[Executor]) -> bool:
    """Whether an executor that the user has listed implements the symbol."""
    return any(symbol.id in executor.implmap for executor in executors if executor not in get_always_executors())


def with_own_callable(bsym: BoundSymbol) -> BoundSymbol:
    """For a bound symbol that has been given another operator of ours."""
    return bsym.from_bsym(_call_ctx=bsym.sym.bind(*bsym.args, output=bsym.output)._call_ctx)


def is_in_place(bsym: BoundSymbol) -> bool:
    return update_aliases._is_inplace_op(bsym)


def as_grad_transform(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` for Thunder's `grad` and `vjp`, which reject partials and pass constants as proxies."""

    def constant(x: Any) -> Any:
        return x.value if isinstance(x, NumberProxy) and x.is_static_constrained() and x.value is not None else x

    def transform(*args: Any, **kwargs: Any) -> Any:
        return function(*tree_map(constant, args), **tree_map(constant, kwargs))

    # One cached trace for all calls with equal types would give two dropouts the same mask.
    vars(transform)["_disable_caching"] = True
    return transform


def run_by_torch(bsyms: list[BoundSymbol], arguments: Sequence[Proxy]) -> Callable[..., Any]:
    """A function of `arguments` that runs the symbols, of which the last returns."""
    trace = TraceCtx()
    trace._siginfo = SigInfo.from_name_and_args("run_by_torch", arguments)
    trace.args, trace.kwargs, trace.bound_symbols = tuple(arguments), {}, bsyms
    trace.names.update(proxy.name for bsym in bsyms for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
    return passes._transform_for_operator_executor_execution(trace, get_always_executors()).python_callable()


# Habits of naming. Once a symbol has an executor it has another id, so only its name tells what it is.

DETACH = "torch.detach"
_RENAMES = ("shallow_copy", "update_aliases")
_CONVOLUTIONS = ("convolution", "conv2d", "conv3d")
_PRODUCTS = ("matmul", "linear", "addmm")
_VIEW_NAMES = frozenset(
    {symbol.name for symbol in (*ltorch._syms_returning_views, *ltorch._syms_that_may_return_views)}
    | {"broadcast_in_dim", "shallow_copy", "slice", "squeeze", "transpose", "stride_order", "reshape", "slice_prim"}
    | {"torch_slice_prim_impl", "torch_stride_order_prim_impl", "bitcast", "bitcast_impl", "device_put"}
    | {"torch_prims_reshape_impl", "thunder_fuser_lay_out", "thunder_fuser_reshape_new"}
)
_IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast")
_RANDOM = ("rand", "uniform", "normal", "bernoulli", "dropout", "multinomial", "exponential")
_IMPURE = ("unpack", "empty", *_RANDOM)
_RECOMPUTED = "bw_"


def only_renames(bsym: BoundSymbol) -> bool:
    """Each result is a new name of the operand at its position."""
    return bsym.sym.name in _RENAMES


def unpacks_arguments(bsym: BoundSymbol) -> bool:
    return bsym.sym.name.startswith("unpack")


def clears_collection(bsym: BoundSymbol) -> bool:
    return bsym.sym.name == "clear_mutable_collection"


def only_rearranges(bsym: BoundSymbol) -> bool:
    """Any view that it returns is an ordinary one, at a place that follows from its operand's."""
    return may_return_view(bsym) and bsym.sym.name not in ("detach", "as_strided", "thunder_fuser_reshape_new")


def is_copy(bsym: BoundSymbol) -> bool:
    """`copy_(source, target)`, as the prim or as the torch executor's operator."""
    return bsym.sym.id in (PrimIDs.COPY_, "copy_")


def makes_zeros(bsym: BoundSymbol) -> bool:
    fill = bsym.args[1] if bsym.sym.name == "full" and len(bsym.args) > 1 else None
    return bsym.sym.name == "zeros" or (type(fill) in (int, float) and fill == 0)


def is_convolution(bsym: BoundSymbol) -> bool:
    return bsym.sym.name in _CONVOLUTIONS and len(bsym.args) > 1


def is_plain_product(bsym: BoundSymbol) -> bool:
    """Torch runs it, and it has no factor beside its tensors. Another executor's may compute in another precision."""
    if bsym.sym.name not in _PRODUCTS or bsym.sym.executor not in (None, *get_always_executors()):
        return False
    others = [x for x in bsym.flat_args if x is not None and not isinstance(x, TensorProxy)]
    has_no_factors = all(type(x) in (int, float) and x == 1 for x in others)
    return has_no_factors and not any(isinstance(x, Proxy) for name, x in bsym.kwargs.items() if name != "bias")


def may_return_view(bsym: BoundSymbol) -> bool:
    return bsym.sym.name in _VIEW_NAMES


def is_in_place_collective(bsym: BoundSymbol) -> bool:
    is_collective = any(word in bsym.sym.name for word in _IN_PLACE_COLLECTIVES)
    return is_collective and any(isinstance(result, FutureTensorProxy) for result in bsym.flat_outs)


def is_pure(bsym: BoundSymbol) -> bool:
    """Equal operands give equal results. Thunder tags only some of the ops that draw random numbers."""
    return not has_tags(bsym, {OpTags.RANDOM_OP}) and not any(word in bsym.sym.name for word in _IMPURE)


def may_draw(bsym: BoundSymbol) -> bool:
    """Whether it may draw random numbers. Its parts decide, since dropout in evaluation draws none."""
    if bsym.subsymbols:
        return any(map(may_draw, bsym.subsymbols))
    return has_tags(bsym, {OpTags.RANDOM_OP}) or any(word in bsym.sym.name for word in _RANDOM)


def original_name(bsym: BoundSymbol) -> str:
    """The name of its first result, or of the forward's if `bsym` is a checkpoint's recomputation.

    Thunder gives recomputed results a prefix, which a user's variable may have too.
    """
    result = bsym.flat_proxy_outs[0]
    is_checkpointed = BoundSymbolTag.RECOMPUTE_IN_BACKWARD in bsym.tags or ProxyTag.RECOMPUTE_IN_BACKWARD in result.tags
    is_recomputed = is_checkpointed and BoundSymbolTag.BACKWARD in bsym.tags
    return result.name.removeprefix(_RECOMPUTED) if is_recomputed else result.name
