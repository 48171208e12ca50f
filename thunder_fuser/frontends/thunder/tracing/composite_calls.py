"""Records a call that a composite takes as a symbol of ours, whatever Thunder knows of the function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_map
from torch import Tensor
from torch.fx.node import map_aggregate

from ....composites import COMPOSITES
from ....composites.indexing import with_item
from ....composites.table import function_for_method
from ....ir import GraphError
from ..bindings import OWN_SYMBOLS
from ..executor_list import earlier_executors
from ..internals import symbol_of
from ..packed_calls import packed
from ..proxies import are_fusible, device_of, dtype_of, shape_of, tensors
from ..translator import Translator
from .autocast import CONVOLUTIONS, narrowed

Function = Callable[..., Any]


class _Call(NamedTuple):
    function: Function  # It has the composite.
    is_in_place: bool = False  # The result is then copied into the first argument.


def _calls() -> dict[Function, _Call]:
    calls = {function: _Call(function) for function in OWN_SYMBOLS}
    for function in OWN_SYMBOLS:
        if function_for_method(name := function.__name__) is function:
            spellings = {name: _Call(function), f"{name}_": _Call(function, is_in_place=True)}
            calls |= {getattr(Tensor, method): call for method, call in spellings.items() if hasattr(Tensor, method)}
    calls[Tensor.__setitem__] = _Call(with_item, is_in_place=True)
    return calls


CALLS = _calls()  # By the function or the method that the user calls.


def traced_composite(called: Function, args: Any, kwargs: Any) -> Any:
    """What the call returns, or None if it is not ours."""
    if called in CONVOLUTIONS:
        args, kwargs = narrowed(args, kwargs)
    args, kwargs = tree_map(_plain, (args, kwargs))
    if not is_ours(called, args, kwargs):
        return None
    function, is_in_place = CALLS[called]
    result = OWN_SYMBOLS[function](*packed(args, kwargs))
    return ltorch.copy_(args[0], result) if is_in_place else result


def is_ours(called: Function, args: Any, kwargs: Any) -> bool:
    """Whether torch accepts the call on the meta device, and the composite gives results of the same types."""
    function, is_in_place = CALLS[called]
    leaves: list[Any] = []
    map_aggregate((args, kwargs), leaves.append)
    operands = tensors(leaves)
    if len(operands) < sum(isinstance(x, Proxy | Tensor) for x in leaves) or _is_kept_by_another(called):
        return False
    if not are_fusible(operands) or len(set(map(device_of, operands))) != 1:
        return False
    try:
        meta_args, meta_kwargs = map_aggregate((args, kwargs), _on_meta)  # type: ignore[misc]
        example = function(*meta_args, **meta_kwargs)
    except Exception:  # The arguments are wrong, or the function reads data. Thunder deals with either.
        return False
    expected = [(tuple(x.shape), x.dtype) for x in (example if isinstance(example, tuple) else (example,))]
    if is_in_place and expected != [(shape_of(operands[0]), dtype_of(operands[0]))]:
        return False
    return _result_types(function, args, kwargs) == expected


def _result_types(function: Function, args: Any, kwargs: Any) -> list[Any] | None:
    """None if the composite declines the call, or writes, which Thunder would not see inside our symbol."""
    translator = Translator()
    args, kwargs = translator.traced((args, kwargs))
    try:
        if not COMPOSITES[function].takes(args, kwargs):
            return None
        results, pullback = COMPOSITES[function].trace(args, kwargs)
        pullback(results)
    except GraphError:
        return None
    writes = any(statement.written for statement in translator.builder.statements)
    return None if writes else [(result.shape, result.dtype) for result in results]


def _is_kept_by_another(function: Function) -> bool:
    symbol = symbol_of(function)
    return symbol is not None and any(symbol.id in executor.implmap for executor in earlier_executors())


def _plain(x: Any) -> Any:
    """A proxy's `dtype` is one of Thunder's."""
    return dtypes.to_torch_dtype(x) if isinstance(x, dtypes.dtype) else x


def _on_meta(x: Any) -> Any:
    return torch.empty(shape_of(x), dtype=dtype_of(x), device="meta") if isinstance(x, TensorProxy) else x
