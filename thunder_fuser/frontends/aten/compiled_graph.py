"""One graph of AOTAutograd's, ready to run. It is translated again only for sizes that fail its guards."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ... import debug_options
from ...diagnostics.program_dump import ProgramDump
from ...program.passes import run_passes
from ...runtime import activity
from ..tangents import is_forward_mode, refuse_tangents
from . import history
from .graphs import Demand, Expander
from .internals.aot import TracedGraph
from .options import BackendOptions
from .replay import Capturable, capturable
from .saved import Saved
from .sizes import GraphSymbols, Key, KeyReader, Sizes
from .specialization import Specialization
from .to_program import Translation, to_program
from .values import Claims

_MAX_SPECIALIZATIONS = 256  # One usually serves all sizes.
_MAX_KEYS = 1024


class CompiledGraph:
    """Finds the specialization for each call. A subclass says where new ones come from."""

    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        self._specializations: deque[Specialization] = deque(maxlen=_MAX_SPECIALIZATIONS)
        self._by_key: dict[Key, Specialization] = {}  # For recent sizes, the oldest first.
        self._lock = threading.Lock()
        if options.has_scope:
            vars(self).update(forward=options.scoped(self.forward), backward=options.scoped(self.backward))

    @cached_property
    def _reader(self) -> KeyReader:
        raise NotImplementedError

    def _specialize(self, key: Key) -> Specialization:
        raise NotImplementedError

    def forward(self, args: list[Any]) -> tuple[list[Any], Any]:
        """While Dynamo's hook is set, each call of a Python function is slow. So this path makes few of them."""
        if is_forward_mode():
            refuse_tangents(*args)
        key = self._reader.key(args) if self._reader.places else ()
        known = self._by_key.get(key)
        specialization = known or self._specialization_for(key)
        history.note(specialization, is_new=known is None)
        if activity.observed:
            activity.note_unfused(specialization.unfused)
        results, saved, key = specialization.forward(args, key)
        return results, (specialization, saved, key)

    def backward(self, state: tuple[Specialization, Saved, Key], cotangents: list[Any]) -> list[Any]:
        specialization, saved, key = state
        return specialization.backward(saved, key, cotangents)

    def _cause(self, key: Key) -> str:
        return f"the sizes {list(key)} fail its guards" if self._specializations else "its first call"

    def _specialization_for(self, key: Key) -> Specialization:
        with self._lock:
            values = self._reader.values(key)
            found = next((each for each in self._specializations if each.translation.accepts(values)), None)
            if found is None:
                found = self._specialize(key)
                if len(self._specializations) == _MAX_SPECIALIZATIONS:
                    self._by_key.clear()
                self._specializations.append(found)
            self._by_key[key] = found
            if len(self._by_key) > _MAX_KEYS:
                del self._by_key[next(iter(self._by_key))]
            return found


class FreshGraph(CompiledGraph):
    """A graph that this process has traced. `keep` is given each new translation."""

    def __init__(
        self,
        claims: Claims,
        options: BackendOptions,
        keep: Callable[[KeyReader, Capturable | None, Translation], None] | None,
        traced: TracedGraph,
    ) -> None:
        super().__init__(options)
        self._claims, self._keep, self._traced = claims, keep, traced
        self._graph = Expander(claims).analysed(traced.module, Demand.OWN_MEMORY)
        self._captured = capturable(traced) if options.asks_for_cuda_graphs else None

    @cached_property
    def _symbols(self) -> GraphSymbols:
        """Torch may still merge symbols, until it has finished compiling."""
        return GraphSymbols(self._traced.module.graph, self._traced.arguments)

    @cached_property
    def _reader(self) -> KeyReader:
        return self._symbols.reader

    def _specialize(self, key: Key) -> Specialization:
        with activity.compiling("regions of a graph", self._cause(key)):
            specialization = self._as_general_as_possible(key)
            # A stored graph would not warn that it runs without CUDA graphs.
            if self._keep and (self._captured or not self._options.asks_for_cuda_graphs):
                self._keep(self._reader, self._captured, specialization.translation)
        return specialization

    def _as_general_as_possible(self, key: Key) -> Specialization:
        """A graph that cannot be translated for all sizes may still run, at a cost for each new one."""
        is_static = not (key or self._symbols.told_by) or "size_ranges" in debug_options.current().disable
        if not is_static:
            try:
                return self._translated(Sizes(self._symbols, key, symbolic=True))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
        specialization = self._translated(Sizes(self._symbols, key, symbolic=False))
        if not is_static:
            warnings.warn(
                f"thunder_fuser compiles a graph anew for each size ({cause}); please report it", stacklevel=1
            )
        return specialization

    def _translated(self, sizes: Sizes) -> Specialization:
        translation = to_program(self._traced, self._graph, self._claims, sizes)
        dump = ProgramDump(translation.program) if "program" in debug_options.current().dump else None
        translation = replace(translation, program=run_passes(translation.program, dump))
        return Specialization(translation, self._options.debug, self._captured)


class NotStored(Exception):
    """No stored translation takes a call's sizes. Nothing of the call has run."""


class StoredGraph(CompiledGraph):
    """A graph from the disk cache, which has its translations but not the ATen graph."""

    def __init__(
        self,
        options: BackendOptions,
        reader: KeyReader,
        captured: Capturable | None,
        translations: Sequence[Translation],
    ) -> None:
        super().__init__(options)
        self._reader, self._captured, self._translations = reader, captured, translations

    def _specialize(self, key: Key) -> Specialization:
        for translation in self._translations:
            if translation.accepts(self._reader.values(key)):
                with activity.compiling("regions of a graph, from the disk cache", self._cause(key)):
                    return Specialization(translation, self._options.debug, self._captured)
        raise NotStored
