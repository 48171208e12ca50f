"""The Python around the tensors: what a trace reads of it, what it changes in it, and what it cannot follow."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import INTERPRETER_CALLBACKS, ProvenanceRecord
from thunder.core.jit_ext import get_jit_ctx
from thunder.core.options import CACHE_OPTIONS
from thunder.core.trace import TraceCtx, TraceResults

from ....program.statements import Source
from .. import advice
from ..executor_list import is_listed
from ..interpreter import queries, unfollowed
from ..interpreter.calls import argument, insert_calls, python_call
from ..interpreter.guards import Guards
from ..interpreter.observer import Observer
from .registry import Hook, Patch

_observer: ContextVar[Observer] = ContextVar("observer")
# By compile data, the lines at which its last trace changed a number that it had read.
_changed_numbers: WeakKeyDictionary[Any, set[Source | None]] = WeakKeyDictionary()
_input_names: WeakKeyDictionary[Any, dict[str, list[object]]] = WeakKeyDictionary()  # The paths that gave each name.


def traces_users_python(*_: Any, **__: Any) -> bool:
    return is_listed() and not advice.is_piece(get_compile_data())


def _trace_as_python(acquire: Callable[..., TraceResults], fn: Any, args: Any, kwargs: Any, /, **options: Any) -> Any:
    """Eager's answer to a question may lead to code that Thunder cannot trace. Thunder's own answer is then tried."""
    data, withheld = get_compile_data(), list[str]()
    grad_mode, autocast = data.is_grad_enabled, list(data.autocast_stack.stack)
    failure: Exception | None = None
    while True:
        observer = Observer(Guards(fn, args, kwargs, data.cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES), withheld)
        try:
            with _observing(observer):
                traces = acquire(fn, args, kwargs, **options)
            break
        except Exception as error:
            failure = failure or error
            untried = [question for question in observer.answers.answered if question not in withheld]
            if not untried or advice.is_users_own(error):
                raise failure from failure.__cause__
            withheld.append(untried[-1])
            data.is_grad_enabled = grad_mode
            data.autocast_stack.stack.clear()
            data.autocast_stack.stack.extend(autocast)
    if failure is not None:
        observer.problems.add(unfollowed.OTHER_BRANCH, advice.line_of(failure))
    if data.is_grad_enabled != grad_mode:
        observer.problems.add(unfollowed.GRAD_MODE, None)
    insert_calls(traces.prologue_trace, observer.guards.checker(), observer.guards.fetcher(observer.fetched))
    for problem, source in observer.problems.found:
        advice.warn_once(data, problem, source)
    return traces


@contextmanager
def _observing(observer: Observer) -> Iterator[None]:
    # The observer adds frames to each interpreted call, and a deep model must still fit.
    token, limit = _observer.set(observer), sys.getrecursionlimit()
    sys.setrecursionlimit(raised := limit + limit // 2)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(limit)
        _observer.reset(token)
        observer.writes.undo()


def _interpret_observed(interpret: Callable[..., Any], function: Any, **options: Any) -> Any:
    observer, callbacks = _observer.get(), dict(options["callbacks"])
    on_wrap = INTERPRETER_CALLBACKS.WRAP_CALLBACK
    callbacks[on_wrap] = partial(observer.on_wrap, callbacks[on_wrap])
    ours = {
        "callbacks": callbacks,
        "fn_lookaside": partial(observer.on_call, options["fn_lookaside"]),
        "opcode_interpreter": observer.on_instruction,
    }
    return interpret(function, **options | ours)


def _write_in_epilogue(record: Callable[..., None], context: Any, epilogue: TraceCtx) -> None:
    record(context, epilogue)
    observer, data = _observer.get(), get_compile_data()
    observer.finish()
    replay = observer.writes.replay(queries.requires_grad)
    for source in replay.lost:
        observer.problems.add(unfollowed.LOST_WRITE, source)
    # A number that two traces in a row change is a counter. One change may only be an initialisation.
    before, _changed_numbers[data] = _changed_numbers.get(data, set()), set(observer.writes.changed_numbers())
    for source in before & _changed_numbers[data]:
        observer.problems.add(unfollowed.COUNTER, source)
    if generated := replay.function():
        write, keys = generated
        epilogue.bound_symbols.append(python_call(write, *map(argument, keys), *replay.proxies.values()))


def _distinct_name(infer: Callable[[ProvenanceRecord], str], provenance: ProvenanceRecord) -> str:
    """Thunder spells the path to a tensor without its root, and joins its parts by underscores."""
    name = re.sub(r"\W", "_", infer(provenance))
    paths = _input_names.setdefault(get_jit_ctx(), {}).setdefault(name, [])
    if (path := _path(provenance)) not in paths:
        paths.append(path)
    return f"{name}__{paths.index(path)}" if name and paths.index(path) else name


def _path(provenance: ProvenanceRecord) -> object:
    if provenance.inst in ("LOAD_ATTR", "BINARY_SUBSCR"):
        return provenance.inst, *map(_path, provenance.inputs)
    is_key = provenance.inst == "CONSTANT" and isinstance(provenance.value, int | str)
    return repr(provenance.value) if is_key else _Same(provenance)


class _Same:
    """Compares a record by identity, since its own equality would compare the tensors in it."""

    def __init__(self, provenance: ProvenanceRecord) -> None:
        self.provenance = provenance

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.provenance is self.provenance


PATCHES = (
    Patch(
        "python_state",
        fault="A tensor's dtype and device equal none of torch's, and an intermediate never requires grad. A trace is "
        "reused for another dtype, function, list or hook, and most writes to Python objects happen only once.",
        remedy="answers as eager does, guards what a trace has read, repeats its writes in each call, and warns of "
        "what is left",
        hooks=(
            Hook("thunder:thunder_general_jit", _trace_as_python, traces_users_python),
            Hook("thunder.core.jit_ext:interpret", _interpret_observed, traces_users_python),
            Hook("thunder.core.jit_ext:process_recorded_modifications", _write_in_epilogue, traces_users_python),
        ),
        relies_on=(
            "__init__.py:jit",
            "core/jit_ext.py:thunder_general_jit",
            "core/jit_ext.py:unpack_inputs",
            "core/interpreter.py:interpret",
            "core/interpreter.py:_call_dispatch",
            "core/interpreter.py:WrappedValue",
            "core/interpreter.py:MutMappingWrapperMethods",
        ),
    ),
    Patch(
        "input_names",
        fault="Two tensors whose paths are spelled alike, such as the keyword `scale` and `self.scale`, become one.",
        remedy="gives each its own name",
        hooks=(Hook("thunder.core.jit_ext:_infer_name_postfix_from_provenance", _distinct_name),),
        relies_on=("core/jit_ext.py:JitCtx", "core/jit_ext.py:_infer_name_postfix_from_provenance"),
    ),
)
