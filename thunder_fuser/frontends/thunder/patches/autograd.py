"""How a compiled call meets torch's autograd, in reverse and in forward mode."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

# Imported first, the usual autodiff keeps its own reference to the function that `grad_of_varargs` wraps.
import thunder.transforms.autodiff  # noqa: F401
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from ...tangents import is_forward_mode, refuse_tangents
from ..aliases import written_by
from ..execution.autograd import connect
from ..execution.nans import CheckedTrace
from ..inspection import fusions_in
from ..internals import DETACH, thunders_gradient
from ..proxies import is_inexact, tensors
from ..result_links import ResultLinks, result_links
from . import lookup
from .lookup import Lookup, on_lookup
from .registry import Hook, Patch

_our_backwards: WeakKeyDictionary[Callable[..., Any], tuple[CheckedTrace, ResultLinks]] = WeakKeyDictionary()


def _noting_backward(look_up: Lookup) -> Lookup:
    compile_data = lookup.compile_data_of(look_up)

    def look_up_and_note(*args: Any, **kwargs: Any) -> Any:
        found = look_up(*args, **kwargs)
        if (backward := found[0].backward_fn) is not None and backward not in _our_backwards:
            links = result_links(found[0].computation_traces, compile_data().executors_list)
            _our_backwards[backward] = CheckedTrace(compile_data(), found[0].backward_traces[-1]), links
        return found

    return look_up_and_note


def _connect(_: Any, *, backward_fn: Callable[..., Any], **call: Any) -> None:
    checked, links = _our_backwards[backward_fn]
    connect(backward_fn=partial(checked.backward, backward_fn), links=links, **call)


def _is_our_backward(*, backward_fn: Callable[..., Any], **_: Any) -> bool:
    return backward_fn in _our_backwards


def _refusing_tangents(look_up: Lookup) -> Lookup:
    def look_up_and_check(*args: Any, **kwargs: Any) -> Any:
        entry, inputs, _ = found = look_up(*args, **kwargs)
        # Where torch runs every op, it carries the tangents along itself.
        if is_forward_mode() and any(fusions_in(entry.computation_traces[-1].bound_symbols)):
            sources = _differentiated(entry.computation_traces[0])
            args = entry.computation_traces[-1].args
            refuse_tangents(*(x for x, arg in zip(inputs, args, strict=True) if getattr(arg, "name", None) in sources))
        return found

    return look_up_and_check


def _differentiated(trace: TraceCtx) -> set[str]:
    """The tensors whose tangent would reach a result or a write. `no_grad` does not stop a tangent."""
    *body, ending = trace.bound_symbols
    returned = {x.name for x in ending.flat_proxy_args}
    sources: set[str] = set()
    for bsym in reversed(body):
        floats = filter(is_inexact, tensors(bsym.flat_outs))
        is_needed = any(x.name in returned or x.name in sources for x in floats) or written_by(bsym)
        if is_needed and bsym.sym.id not in (DETACH, PrimIDs.UNPACK_TRIVIAL):
            sources.update(x.name for x in bsym.flat_proxy_args)
    return sources


def _thunders_gradient_for_varargs(find: Callable[..., Any], bsym: BoundSymbol, **options: Any) -> Any:
    if inspect.getfullargspec(inspect.unwrap(bsym.sym.meta)).varargs:
        return thunders_gradient(bsym.sym), None
    return find(bsym, **options)


PATCHES = (
    Patch(
        "grad_of_varargs",
        fault="The `grad` and `vjp` transforms raise if an executor has a gradient for a symbol that takes `*args`, "
        "such as `repeat`.",
        remedy="has them use Thunder's own gradient for such a symbol",
        hooks=(Hook("thunder.core.transforms:_get_gradfn_and_executor", _thunders_gradient_for_varargs),),
        relies_on=("core/transforms.py:_get_gradfn_and_executor", "core/vjp_utils.py:make_aug_forward_and_backward"),
        essential=False,
    ),
    Patch(
        "autograd_function",
        fault="`create_graph=True` drops the second-order term. A backward that reads no cotangent fails, an unused "
        "result gets a cotangent full of zeros, and its parameters a gradient of zeros. Every result requires grad. "
        "Saved-tensor hooks do not see what attention saves.",
        remedy="joins the call to autograd by our own function, which raises at a double backward and mends the rest",
        hooks=(
            on_lookup(_noting_backward),
            Hook("thunder:connect_to_autograd", _connect, _is_our_backward),
        ),
        relies_on=(
            *lookup.RELIES_ON,
            "executors/torch_autograd.py:connect_to_autograd",
            "transforms/autodiff.py:split_into_forward_and_backward",
        ),
    ),
    Patch(
        "forward_mode",
        fault="A forward-mode tangent is dropped at the first fusion.",
        remedy="raises if a result would have one",
        hooks=(on_lookup(_refusing_tangents),),
        relies_on=lookup.RELIES_ON,
    ),
)
