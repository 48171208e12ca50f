"""What the debugging tools need to know of a compiled function: the lines of its backward, and when it is traced."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from thunder.core.compile_data import get_compile_data
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, get_tracectx
from torch import fx

from ....diagnostics.nan_boundary import checks_nans
from ....runtime import activity
from .. import advice, refusals, split_reasons
from ..execution.nans import CheckedTrace, checked_piece
from ..sources import SourceTag, position_of
from . import lookup
from .lookup import Lookup, on_lookup
from .registry import Hook, Patch
from .splitter import Compiler, Split, on_split

# A compilation begins inside a lookup that has missed, and lasts until that returns. The key is the compile data's id.
_compilations: dict[int, ExitStack] = {}
_traces: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # How many came before the last, by compile data.


def _tag_forward(differentiate: Callable[..., Any], trace: TraceCtx, /, *args: Any, **kwargs: Any) -> Any:
    for bsym in trace.bound_symbols[:-1]:
        if source := position_of(bsym):
            bsym.tags.add(SourceTag(source, 0))
    return differentiate(trace, *args, **kwargs)


def _tag_interpreted(
    interpret: Callable[..., Any], trace: TraceCtx, *args: Any, symbol_mapper: Any = None, **kwargs: Any
) -> Any:
    """The two halves of an `autograd.Function` are traces of their own, whose symbols are called again."""

    def tagging(bsym: BoundSymbol) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            scope = (context.peek_scope() if (context := get_tracectx()) else None) or []
            start = len(scope)
            result = bsym.sym(*args, **kwargs)
            if context and (source := position_of(bsym)):
                for made in (context.peek_scope() or [])[start:]:
                    made.tags.add(SourceTag(source, 1))
            return result

        return call

    return interpret(trace, *args, symbol_mapper=symbol_mapper or tagging, **kwargs)


def _observing(look_up: Lookup) -> Lookup:
    reference = lookup.compile_data_of(look_up)

    def look_up_and_report(*args: Any, **kwargs: Any) -> Any:
        data, compilation = reference(), None
        try:
            found = look_up(*args, **kwargs)
        except Exception as error:
            advice.advise(error, data.fn, advice.is_piece(data))
            raise
        finally:
            if _compilations and (compilation := _compilations.pop(id(data), None)):
                compilation.close()
        if compilation is not None:
            found = _with_advice(found[0], data), *found[1:]
        if activity.observed:
            activity.note_unfused(refusals.noted(data))
        if not checks_nans(data.debug_options):
            return found
        entry, *inputs = found
        trace = CheckedTrace(data, entry.computation_traces[-1])
        checked = partial(trace.forward, entry.computation_fn, entry.backward_fn is not None)
        return entry._replace(computation_fn=checked), *inputs

    return look_up_and_report


def _with_advice(entry: Any, data: Any) -> Any:
    """The entry for the call that made it. An op that Thunder hands to torch wrongly fails only when it runs."""
    function, is_piece = data.fn, advice.is_piece(data)

    def run(trace: Callable[..., Any], *inputs: Any) -> Any:
        try:
            return trace(*inputs)
        except Exception as error:
            advice.advise(error, function, is_piece)
            raise

    backward = entry.backward_fn and partial(run, entry.backward_fn)
    return entry._replace(computation_fn=partial(run, entry.computation_fn), backward_fn=backward)


def _begin_compilation(acquire: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if id(data := get_compile_data()) not in _compilations:
        earlier = _traces[data] = _traces.get(data, -1) + 1
        name = getattr(data.fn, "__name__", type(data.fn).__name__)
        cause = (
            f"its {earlier} earlier traces are for other sizes, dtypes or constants" if earlier else "its first call"
        )
        compilation = _compilations[id(data)] = ExitStack()
        compilation.enter_context(activity.compiling(f"Thunder's trace of {name}", cause))
    return acquire(*args, **kwargs)


def _report_pieces(split: Split, graph: fx.GraphModule, jit: Compiler, inductor: Compiler, *rest: Any) -> Any:
    def compile_reporting(piece: fx.GraphModule, *args: Any) -> Any:
        reason, compiled = split_reasons.why_left_out(piece), inductor(piece, *args)
        reasons, debug_options = [f"a piece went to Inductor: {reason}"], rest[-1].get("debug_options")

        def run(*args: Any) -> Any:
            activity.note_unfused(reasons)
            return checked_piece(compiled, reason, *args) if checks_nans(debug_options) else compiled(*args)

        return run

    try:
        return split(graph, jit, compile_reporting, *rest)
    except Exception as error:
        advice.advise(error, graph, is_under_thunderfx=True)
        raise


PATCHES = (
    Patch(
        "backward_lines",
        fault="No symbol of the backward has a source line, so `check_nans`, repros and profiles could name none.",
        remedy="tags each with the line of its forward op, or of the `autograd.Function` that it stands in",
        hooks=(
            Hook("thunder.transforms.autodiff:grad_transform_on_trace", _tag_forward),
            Hook("thunder.core.trace_interpreter:interpret_trace", _tag_interpreted),
        ),
        relies_on=("transforms/autodiff.py:grad_transform_on_trace", "core/trace_interpreter.py:interpret_trace"),
        essential=False,
    ),
    Patch(
        "observation",
        fault="Nothing tells an executor that a function is called, is traced or fails, or that a piece of it runs in "
        "Inductor.",
        remedy="reports those to `profile()`, to the progress line and to `check_nans`, and adds the user's line and "
        "another way in to an error",
        hooks=(
            on_lookup(_observing),
            Hook("thunder:thunder_general_jit", _begin_compilation),
            on_split(_report_pieces),
        ),
        relies_on=(*lookup.RELIES_ON, "dynamo/splitter.py:_splitter"),
        essential=False,
    ),
)
