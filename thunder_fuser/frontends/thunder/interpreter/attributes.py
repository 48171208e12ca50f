"""Follows the reads, assignments and deletions of attributes. Each public method wraps a lookaside of Thunder's."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from thunder.core.interpreter import WrappedValue, do_raise, wrap_const
from thunder.core.proxies import Proxy, TensorProxy

from . import frames, queries, stand_ins, unfollowed
from .answers import Answers
from .guards import MISSING, Guards, Route
from .reads import Reads
from .unfollowed import Problems
from .wrapped import RAISED, Lookaside, interpreted, real
from .writes import Writes


class Attributes:
    def __init__(self, guards: Guards, reads: Reads, writes: Writes, answers: Answers, problems: Problems) -> None:
        self._guards, self._reads, self._writes = guards, reads, writes
        self._answers, self._problems = answers, problems
        # These are only kept alive, since the interpreter forgets an assignment with its owner's wrapper.
        self._assigned: list[WrappedValue] = []

    def on_getattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue, *default: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            return self._answers.get_attribute(lookaside, owner, name, *default)
        result = lookaside(owner, name, *default)
        _forget_property(owner, name.value)
        route = self._reads.route_from_outside(owner)
        if route is None or type(name.value) is not str or self._writes.has_assigned(route, name.value):
            return result
        if result is RAISED or (default and result is default[0]):
            self._require_attribute(route, name.value)
        if result is not RAISED and not isinstance(value := real(result), Proxy):
            is_guarded = self._reads.is_guarded_by_thunder(result)
            self._guards.read_attribute(route, name.value, value, is_guarded, frames.is_library_code())
        return result

    def on_hasattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            return self._answers.has_attribute(lookaside, owner, name)
        if (route := self._reads.route_from_outside(owner)) and not self._writes.has_assigned(route, name.value):
            self._require_attribute(route, name.value)
        return lookaside(owner, name)

    def on_setattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue, value: WrappedValue) -> Any:
        result = lookaside(owner, name, value)
        _forget_property(owner, name.value)
        return result

    def on_store(self, assign: Any, lookaside: Lookaside, owner: Any, name: Any, value: Any) -> Any:
        """`assign` is the `__setattr__` of a built-in type, in which every assignment ends."""
        descriptor = getattr(type(owner.value), name.value, None)
        if isinstance(owner.value, TensorProxy):
            is_torchs = hasattr(torch.Tensor, name.value)
            is_same = name.value == "requires_grad" and value.value is queries.requires_grad(owner.value)
            if (is_torchs or queries.is_input(owner.value)) and not is_same:
                self._problems.note(unfollowed.LOST_TENSOR_WRITE)
        elif isinstance(descriptor, property) and descriptor.fset is not None:
            return interpreted(descriptor.fset, owner, value)
        elif (route := self._reads.route_from_outside(owner)) is not None:
            self._assigned.append(owner)
            if type(getattr(route.value, "__dict__", None)) is dict:
                interpreted(stand_ins.fields_of, owner)  # This wraps them, so that they can be told of the assignment.
            try:
                self._writes.assign(route, name.value, value.value, assign, frames.users_line())
            except Exception as error:
                return do_raise(error)
            owner.attribute_wrappers[name.value] = value
            if (fields := owner.attribute_wrappers.get("__dict__")) is not None and not isinstance(owner.value, type):
                fields.item_wrappers[name.value], fields.key_wrappers[name.value] = value, name
            return wrap_const(None)
        return lookaside(owner, name, value)

    def on_delattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue) -> Any:
        if (route := self._reads.route_from_outside(owner)) is None:
            return lookaside(owner, name)
        if name.value not in getattr(route.value, "__dict__", ()) or isinstance(route.value, type):
            self._problems.note(unfollowed.LOST_WRITE)
            return lookaside(owner, name)
        self._writes.assign(route, name.value, MISSING, object.__setattr__, frames.users_line())
        owner.attribute_wrappers.pop(name.value, None)
        if (fields := owner.attribute_wrappers.get("__dict__")) is not None:
            fields.item_wrappers.pop(name.value, None)
            fields.key_wrappers.pop(name.value, None)
        return wrap_const(None)

    def _require_attribute(self, route: Route, name: str) -> None:
        is_assumed = route.is_fixed and (frames.is_library_code() or isinstance(route.value, ModuleType))
        if not name.startswith("__") and not is_assumed and not hasattr(type(route.value), name):
            negation = "" if hasattr(route.value, name) else "not "
            self._guards.require(f"{negation}hasattr({route.name}, {name!r})", route)


def _forget_property(owner: WrappedValue, name: str) -> None:
    """The interpreter would remember its value, though the fields behind it may change."""
    if isinstance(getattr(type(owner.value), name, None), property) and not isinstance(owner.value, Proxy):
        owner.attribute_wrappers.pop(name, None)
