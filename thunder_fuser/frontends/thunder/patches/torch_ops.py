"""Leads the calls that Thunder does not know to our lookasides, which trace them as torch defines them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from thunder.core import interpreter, jit_ext
from thunder.core.interpreter import BINARY_OP, INTERPRETER_SIGNALS, interpreter_needs_wrap, unwrap
from thunder.core.proxies import TensorProxy
from thunder.core.utils import is_hashable
from torch import Tensor

from ...aten.internals.tracing import OpOverload, OpOverloadPacket
from ..proxies import note_sparse
from ..tracing.lookasides import lookaside_for, lookasides
from ..tracing.named_results import has_names, rebuilt
from ..tracing.torch_calls import CallSite
from ..tracing.torch_functions import attribute
from .registry import Hook, Patch

_IN_PLACE_OPERATORS = {
    BINARY_OP[f"I{name.upper()}"]: getattr(Tensor, f"__i{name}__")
    for name in ("and", "floordiv", "lshift", "mod", "or", "rshift", "xor")
}


def _with_torchs_attributes(get_method: Callable[..., Any], context: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    is_missing = len(args) == 1 and type(args[0]) is TensorProxy and not context.has_method(name)
    if not is_missing or not (found := attribute(name)):
        return get_method(context, name, *args, **kwargs)
    function, is_property = found
    return CallSite(function, args, {}).as_in_torch() if is_property else lookaside_for(function)


def _with_aten_ops(find: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    lookaside: Any
    if isinstance(function, OpOverload | OpOverloadPacket) and str(function).startswith(("aten.", "prims.")):
        lookaside = lookaside_for(function)
    else:
        lookaside = lookasides().get(function, function) if is_hashable(function) else None
    if not (inspect.isfunction(lookaside) and hasattr(lookaside, "is_lookaside")):
        return find(function, *args, **kwargs)
    # The interpreter traces and guards an item of a list only once that is read.
    jit_ext.recursively_proxy(*args, **kwargs)
    is_listed = function in lookasides()  # Another executor's lookaside may then win.
    return find(function, *args, **kwargs) if is_listed else interpreter_needs_wrap(lookaside)


def _noting_layout(make_proxy: Callable[..., Any], value: Any, **options: Any) -> Any:
    proxy = make_proxy(value, **options)
    return note_sparse(proxy) if isinstance(value, Tensor) and value.layout != torch.strided else proxy


def _in_place(binary_op: Callable[..., Any], stack: Any, op: BINARY_OP, a: Any, b: Any) -> Any:
    if op not in _IN_PLACE_OPERATORS or type(unwrap(a)) is not TensorProxy:
        return binary_op(stack, op, a, b)
    result = interpreter_needs_wrap(lookaside_for(_IN_PLACE_OPERATORS[op]))(a, b)
    return result if result is INTERPRETER_SIGNALS.EXCEPTION_RAISED else stack.append(result)


def _build_named(build: Callable[..., Any], wrapped: Any) -> Any:
    value = interpreter.unwrap(wrapped)
    if not has_names(value) or hasattr(wrapped, "anyproxy") or jit_ext.should_register_for_prologue(wrapped.provenance):
        return build(wrapped)
    pairs = zip(wrapped.item_wrappers, value, strict=True)
    return rebuilt(type(value), [x if known is None else jit_ext.build_value_from_wrapped(known) for known, x in pairs])


PATCHES = (
    Patch(
        "torch_attributes",
        fault="A tensor lacks many of torch's methods and properties, such as `broadcast_to`, `normal_` and `mH`.",
        remedy="traces them as torch defines them",
        hooks=(Hook("thunder.torch.langctx:TorchCtx.get_method", _with_torchs_attributes),),
        relies_on=("torch/langctx.py:TorchCtx",),
    ),
    Patch(
        "aten_ops",
        fault="A call of `torch.ops.aten`, or of a method that Thunder lacks, is an error. An executor's "
        "lookaside gets the items of a list untraced and unguarded.",
        remedy="traces the items, and such a call as torch defines it",
        hooks=(Hook("thunder.core.jit_ext:general_jit_lookaside", _with_aten_ops),),
        relies_on=("core/jit_ext.py:general_jit_lookaside",),
    ),
    Patch(
        "sparse_inputs",
        fault="A sparse input looks like a dense one, so torch would be asked about the wrong call.",
        remedy="marks it, and leaves the calls that read it to Thunder",
        hooks=(Hook("thunder.core.jit_ext:proxy", _noting_layout),),
        relies_on=(),
    ),
    Patch(
        "in_place_operators",
        fault="`&=`, `%=` and five other operators make a new tensor, and leave the old one as it was.",
        remedy="has them write in place",
        hooks=(Hook("thunder.core.interpreter:_binary_op", _in_place),),
        relies_on=("core/interpreter.py:_binary_op",),
    ),
    Patch(
        "named_results",
        fault="A function cannot return a named tuple, such as the result of `topk`.",
        remedy="builds it after the call",
        hooks=(Hook("thunder.core.jit_ext:build_value_from_wrapped", _build_named),),
        relies_on=("core/jit_ext.py:build_value_from_wrapped",),
    ),
)
