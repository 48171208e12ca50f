"""Asks torch, on fake tensors, which results of an op share memory with its operands.

Thunder knows nothing of the kind about the ops that torch runs whole.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_flatten, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.executors.torchex import ex as torch_executor
from torch._subclasses.fake_tensor import FakeTensorMode

from .internals import TRACED_AS, fake_argument, symbol_of, torch_executors_function
from .proxies import device_of, dtype_of, is_static, shape_of, tensors
from .torch_symbols import call_of

Pair = tuple[TensorProxy, TensorProxy]  # A result and an operand.


class _Alias(NamedTuple):
    result: int  # Positions among the tensors.
    operand: int
    is_same_tensor: bool


_known: dict[tuple[object, str, bool], list[_Alias] | None] = {}  # The layers of a model repeat their calls.


def shared_with_operands(bsym: BoundSymbol) -> list[Pair]:
    """The results that may be an operand or a view of it. Contiguous operands allow the most views."""
    if call := call_of(bsym):
        return [(bsym.output[at], bsym.args[0][base]) for at, base in call.bases.items()]
    return _pairs(bsym, _aliases(bsym, gaps=False) or [])


def returned_operands(bsym: BoundSymbol) -> list[Pair]:
    """The results that are an operand itself, whatever its strides, or all of it under another name."""
    if bsym.sym.id is PrimIDs.SHALLOW_COPY:
        return [(bsym.output, bsym.args[0])]
    aliases = _aliases(bsym, gaps=False)
    if aliases != [] and bsym.sym.id in _functions_by_id() and _decomposes_to_shallow_copy(bsym):
        return [(bsym.output, bsym.args[0])]
    same = [alias for alias in aliases or () if alias.is_same_tensor]
    return _pairs(bsym, [alias for alias in same if alias in (_aliases(bsym, gaps=True) or ())])


def may_make_view(bsym: BoundSymbol) -> bool:
    """Whether a result may be a view of anything, as that of `linear` is of a product with fewer axes."""
    if (function := _askable_function(bsym)) is None:
        return True
    try:
        return any(x._base is not None for gaps in (False, True) for x in _on_fake_tensors(function, bsym, gaps)[1])
    except Exception:  # The op reads data, or takes what only Thunder's own symbol does.
        return True


def _decomposes_to_shallow_copy(bsym: BoundSymbol) -> bool:
    """This alone does not make the result an alias: eager's `ceil` of an integer tensor is a copy."""
    is_unary = bool(bsym.args) and isinstance(bsym.args[0], TensorProxy) and isinstance(bsym.output, TensorProxy)
    parts = [part for part in bsym.subsymbols if tensors(part.flat_outs)]
    has_only_such_parts = bool(parts) and all(map(_decomposes_to_shallow_copy, parts))
    return is_unary and (bsym.sym.id is PrimIDs.SHALLOW_COPY or has_only_such_parts)


def _pairs(bsym: BoundSymbol, aliases: list[_Alias]) -> list[Pair]:
    results, operands = tensors(bsym.flat_outs), tensors(bsym.flat_args)
    return [(results[alias.result], operands[alias.operand]) for alias in aliases]


def _aliases(bsym: BoundSymbol, *, gaps: bool) -> list[_Alias] | None:
    """None if torch cannot be asked. With `gaps` the operands are slices of larger tensors, and not contiguous."""
    if (function := _askable_function(bsym)) is None:
        return None
    described = tree_map(lambda x: x.type_string() if isinstance(x, TensorProxy) else x, (bsym.args, bsym.kwargs))
    key = function, repr(described), gaps
    if key not in _known:
        _known[key] = _ask_torch(function, bsym, gaps)
    return _known[key]


def _askable_function(bsym: BoundSymbol) -> Callable[..., Any] | None:
    operands = tensors(bsym.flat_args)
    return (
        _torch_function(bsym) if operands and all(type(x) is TensorProxy and is_static(x) for x in operands) else None
    )


def _ask_torch(function: Callable[..., Any], bsym: BoundSymbol, gaps: bool) -> list[_Alias] | None:
    try:
        operands, results = _on_fake_tensors(function, bsym, gaps)
        return [
            _Alias(position, at, result is operand)
            for position, result in enumerate(results[: len(tensors(bsym.flat_outs))])
            for at, operand in enumerate(operands)
            if result.untyped_storage() is operand.untyped_storage()
        ]
    except Exception:  # The op reads data, or takes what only Thunder's own symbol does. Its decomposition decides.
        return None


def _on_fake_tensors(function: Callable[..., Any], bsym: BoundSymbol, gaps: bool) -> list[list[torch.Tensor]]:
    """The operands and the results."""

    def fake(x: object) -> object:
        if not isinstance(x, TensorProxy):
            return fake_argument(x)
        gap = 1 if gaps else 0
        wide = torch.empty((*(size + gap for size in shape_of(x)), 1 + gap), dtype=dtype_of(x), device=device_of(x))
        return wide[..., 0][tuple(slice(size) for size in shape_of(x))]

    with FakeTensorMode(), torch.no_grad():
        args, kwargs = tree_map(fake, (bsym.args, bsym.kwargs))
        return [_tensors((args, kwargs)), _tensors(function(*args, **kwargs))]


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _torch_function(bsym: BoundSymbol) -> Callable[..., Any] | None:
    symbol = bsym.sym
    if symbol.executor is None:
        return _functions_by_id().get(symbol.id)
    return torch_executors_function(symbol) if symbol.executor is torch_executor else None


@cache
def _functions_by_id() -> dict[object, Callable[..., Any]]:
    return {symbol.id: function for function in TRACED_AS if callable(function) and (symbol := symbol_of(function))}
