"""Follows the methods of built-in types, above all those of lists, dicts and sets, on objects from outside."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from thunder.core.interpreter import WrappedValue, default_lookaside
from thunder.core.proxies import Proxy

from . import frames, unfollowed
from .guards import Guards, Route
from .reads import CONTAINERS, Reads
from .unfollowed import Problems
from .wrapped import RAISED, Lookaside, real
from .writes import Writes

# The names of methods: those of a dict that go key by key, those that lengthen a list, and all other changes.
_KEYED = frozenset(("get", "pop", "setdefault", "update", "__ior__", "__init__", "__new__", "__getattribute__"))
_APPENDS = frozenset(("append", "extend", "__iadd__"))
_REWRITES = {"clear", "popitem", "move_to_end", "pop", "remove", "reverse", "sort", "insert", "add", "discard"}
_REWRITES |= {"update", "difference_update", "intersection_update", "symmetric_difference_update"}
_REWRITES |= {"__setitem__", "__delitem__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"}


class Containers:
    def __init__(self, guards: Guards, reads: Reads, writes: Writes, problems: Problems) -> None:
        self._guards, self._reads, self._writes, self._problems = guards, reads, writes, problems
        self._opened: set[Route] = set()  # The dicts that a method has been called on.

    def on_method(self, function: Any, found: Lookaside | None, route: Route, owner: WrappedValue, *args: Any) -> Any:
        """Notes what the method reads or changes, and returns its lookaside. `found` is Thunder's own, if any."""
        name, container = function.__name__, route.value
        if isinstance(container, dict) and route not in self._opened:
            # Thunder guards every tensor of a dict that it looks into, and so has to find each.
            self._opened.add(route)
            for key, item in dict.items(container):
                if not isinstance(key, int | str) and isinstance(item, torch.Tensor):
                    self._guards.read(route, self._guards.item_of(route, key), item)
        if not isinstance(container, CONTAINERS):
            if problem := unfollowed.problem_of_method(container, name):
                self._problems.note(problem)
        elif isinstance(container, dict) and name in ("__getitem__", "__contains__"):
            return found and partial(self._look_up, found, route, name == "__getitem__")
        elif isinstance(container, dict) and name in ("__setitem__", "__delitem__"):
            self._writes.before_change(route, owner, frames.users_line(), args[0].value)
            return default_lookaside(function)  # Thunder's own would note the write for its epilogue.
        elif isinstance(container, list) and name in _APPENDS:
            self._writes.before_change(route, owner, frames.users_line())
        elif isinstance(container, dict) and name in _KEYED:
            pass  # The interpreter implements these by the four methods of a dict above, which are seen.
        elif name in _REWRITES:
            self._writes.before_rewrite(route, owner, frames.users_line())
        elif isinstance(container, tuple) and name == "__getitem__" and type(position := args[0].value) is int:
            if not route.is_fixed:
                self._reads.read_whole(owner, is_deep=False)
            elif -len(container) <= position < len(container):
                self._guards.read_item(route, position, container[position], is_guarded=False, by_library=True)
        else:
            self._reads.read_whole(owner, is_deep=found is None)
        return found

    def _look_up(self, lookaside: Lookaside, route: Route, is_read: bool, owner: Any, key: WrappedValue) -> Any:
        result = lookaside(owner, key)
        if isinstance(key.value, Proxy) or self._writes.has_changed(route, key.value):
            return result
        if is_read and result is not RAISED:
            is_guarded = self._reads.is_guarded_by_thunder(result)
            self._guards.read_item(route, key.value, real(result), is_guarded, frames.is_library_code())
        elif (frame := frames.program_frame()) and frame.module != torch.nn.Module.__module__:
            # A module asks each of its dicts for an attribute. The read that follows is guard enough.
            negation = "" if result is not RAISED and result.value else "not "
            self._guards.require(f"{self._guards.constant(key.value)} {negation}in {route.name}", route)
        return result
