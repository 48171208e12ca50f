"""The interpreter wraps each value with its provenance. Lookasides take and return such wrappers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from thunder.core.interpreter import (
    INTERPRETER_SIGNALS,
    ProvenanceRecord,
    PseudoInst,
    WrappedValue,
    interpreter_needs_wrap,
    partial_call_lookaside,
    wrap,
)

Lookaside = Callable[..., Any]

RAISED = INTERPRETER_SIGNALS.EXCEPTION_RAISED  # What a lookaside returns in place of a wrapper.


def real(wrapped: WrappedValue) -> Any:
    """The object itself, where the interpreter has put a proxy or a copy in its place."""
    return wrapped.value if wrapped.original_value is wrapped.nothing else wrapped.original_value


def natively(function: Callable[..., Any], /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
    return interpreter_needs_wrap(function)(*args, **kwargs)


def interpreted(function: Callable[..., Any], /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
    """A partial is the one public way to have the interpreter call a function."""
    wrapped = wrap(partial(function), provenance=ProvenanceRecord(PseudoInst.LOOKASIDE, []))
    return partial_call_lookaside(wrapped, *args, **kwargs)
