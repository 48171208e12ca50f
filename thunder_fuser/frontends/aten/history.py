"""Which graphs ran in the last call of each compiled function, for `fusions` and `why_unfused`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .internals.contexts import around_each_call, context_of_call, running_call

if TYPE_CHECKING:
    from .specialization import Specialization

    Graphs = dict[Specialization, None]

_MARK = "thunder_fuser graphs"  # No variable can have this name.


class _Running(threading.local):
    call: tuple[_History, Graphs] | None = None  # The innermost compiled function, and what its call has run so far.


class _History:
    def __init__(self) -> None:
        self.last_call: Graphs = {}

    def begin_call(self) -> Callable[[], None]:
        """Returns the function that ends it."""
        outer, _running.call = _running.call, (self, {})
        return partial(setattr, _running, "call", outer)


_running = _Running()
_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def note(specialization: Specialization, *, is_new: bool) -> None:
    """Searching the stack is slow, so it is done only for a call that may be its function's first."""
    call = _running.call
    if (call is None or is_new) and (call := _call_on_stack()) is None:
        return
    history, graphs = call
    graphs[specialization], history.last_call = None, graphs


def _call_on_stack() -> tuple[_History, Graphs] | None:
    if (variables := running_call()) is None:
        return None
    context = context_of_call(variables)
    if (history := _histories.get(context)) is None:
        history = _histories[context] = _History()
        around_each_call(context, history.begin_call)
    if _running.call and _running.call[0] is history:
        return _running.call
    if _MARK not in variables:
        variables[_MARK] = {}
    return history, variables[_MARK]


def last_call(context: Any) -> list[Specialization]:
    return list(_histories[context].last_call) if context in _histories else []
