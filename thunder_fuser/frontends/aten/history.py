"""Which graphs ran in the last call of each compiled function, for `fusions` and `why_unfused`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from .internals.contexts import context_of_call, running_call

if TYPE_CHECKING:
    from .specialization import Specialization

_MARK = "thunder_fuser graphs"  # No variable can have this name.
_last_calls: WeakKeyDictionary[Any, dict[Specialization, None]] = WeakKeyDictionary()


def note(specialization: Specialization) -> None:
    if (variables := running_call()) is not None:
        if _MARK not in variables:
            variables[_MARK] = _last_calls[context_of_call(variables)] = {}
        variables[_MARK][specialization] = None


def last_call(context: Any) -> list[Specialization]:
    return list(_last_calls.get(context, ()))
