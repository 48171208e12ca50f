"""The `mode` and the `options` of `torch.compile`."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from ... import debug_options
from ...debug_options import BACKEND_MODES, COMPILER_OPTIONS, DEBUG_OPTIONS, DISABLE, DUMP, ENABLE, OptionError

_VARIABLES = {"dump": DUMP, "enable": ENABLE, "disable": DISABLE}
_NO_SCOPE = nullcontext()


class BackendOptions:
    def __init__(self, mode: str | None, options: Mapping[str, Any] | None) -> None:
        options = dict(options or {})
        for name, value in options.items():
            _check(name, value)
        entries = {name: options.get(name, entry.default) for name, entry in DEBUG_OPTIONS.items()}
        self.debug = SimpleNamespace(**entries) if any(entries.values()) else None
        self._names = {key: debug_options.parse(variable, options.get(key, ())) for key, variable in _VARIABLES.items()}
        chosen = _mode_named(mode or "default")
        self._names["enable"] |= set(chosen.enable)
        self.asks_for_cuda_graphs = chosen.asks_for_cuda_graphs
        self.has_scope = any(self._names.values())

    def scope(self) -> AbstractContextManager[None]:
        """The compiler options hold while a graph is compiled or runs."""
        return debug_options.options(**self._names) if self.has_scope else _NO_SCOPE

    def scoped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return debug_options.options(**self._names)(function)


def _check(name: Any, value: Any) -> None:
    if name in DEBUG_OPTIONS and not isinstance(value, DEBUG_OPTIONS[name].type):
        expected = getattr(DEBUG_OPTIONS[name].type, "__name__", DEBUG_OPTIONS[name].type)
        raise OptionError(f"the option {name!r} takes {expected}, not {value!r}")
    if name not in DEBUG_OPTIONS and name not in _VARIABLES:
        homes = (key for key, variable in _VARIABLES.items() if name in COMPILER_OPTIONS[variable])
        advice = next((f"Pass {{{key!r}: {name!r}}}." for key in homes), None)
        known = [*DEBUG_OPTIONS, *_VARIABLES]
        raise OptionError(f"thunder_fuser has no option {name!r}. {advice or _nearest(name, known, 'options')}")


def _mode_named(mode: str) -> debug_options.Mode:
    if mode not in BACKEND_MODES:
        raise OptionError(f"thunder_fuser has no mode {mode!r}. {_nearest(mode, BACKEND_MODES, 'modes')}")
    return BACKEND_MODES[mode]


def _nearest(name: Any, known: Collection[str], kind: str) -> str:
    (nearest,) = difflib.get_close_matches(str(name)[:100], known, n=1, cutoff=0)
    return f"The nearest is {nearest!r}. Its {kind} are {', '.join(known)}."
