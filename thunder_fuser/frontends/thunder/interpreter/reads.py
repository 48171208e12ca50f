"""Tells the objects from outside the traced function from those that it has made, and guards reads of the former."""

from __future__ import annotations

from thunder.core.interpreter import WrappedValue
from thunder.core.jit_ext import should_register_for_prologue

from . import calls, frames
from .guards import Guards, Route
from .wrapped import real
from .writes import Writes

CONTAINERS = (list, tuple, dict, set)
# What these modules read and write decides nothing that is computed.
_BOOKKEEPING = frozenset(("abc", "enum", "importlib", "inspect", "linecache", "logging", "re", "typing", "warnings"))


class Reads:
    def __init__(self, guards: Guards, writes: Writes) -> None:
        self._guards, self._writes = guards, writes

    def route_from_outside(self, wrapped: WrappedValue) -> Route | None:
        """How each call finds the object. None if the traced code has made it, or a module such as `re` reads it."""
        if (route := self._guards.route_to(real(wrapped))) is None:
            return None
        frame = frames.program_frame()
        return None if frame and (frame.module or "").partition(".")[0] in _BOOKKEEPING else route

    def read_whole(self, wrapped: WrappedValue, is_deep: bool) -> None:
        """For a container of which every item may matter. With `is_deep`, so may the items of those."""
        if isinstance(wrapped.value, CONTAINERS) and (route := self.route_from_outside(wrapped)):
            is_guarded = not is_deep and self.is_guarded_by_thunder(wrapped) and _has_spelled_keys(wrapped.value)
            self._guards.read_whole(route, self._writes.as_found(route), is_guarded, is_deep)

    def is_guarded_by_thunder(self, wrapped: WrappedValue) -> bool:
        """False if Thunder's prologue could not find the value, or would expect what the trace has stored."""
        provenance = wrapped.provenance
        if not should_register_for_prologue(provenance) or not calls.can_unpack(provenance):
            return False
        return not (provenance.inputs and self._writes.has_stored(provenance.inputs[1].value, wrapped.value))


def _has_spelled_keys(container: object) -> bool:
    return not isinstance(container, dict) or all(isinstance(key, int | str) for key in dict.keys(container))
