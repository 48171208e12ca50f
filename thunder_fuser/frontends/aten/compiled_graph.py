"""One graph of AOTAutograd's, ready to run. It is translated again only for sizes that fail its guards."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from typing import Any

import torch
from torch import fx

from ... import debug_options
from ...indexing.sizes import evaluated
from ...runtime import activity
from . import history
from .graphs import Demand, Expander
from .internals.aot import TracedGraph
from .options import BackendOptions
from .saved import Saved
from .sizes import Key, SizeReader, Sizes, is_strided
from .specialization import Specialization, Zeros
from .to_program import to_program
from .values import Claims

_MAX_SPECIALIZATIONS = 256  # One usually serves all sizes.
_MAX_KEYS = 1024


class CompiledGraph:
    def __init__(self, claims: Claims, options: BackendOptions, traced: TracedGraph) -> None:
        self._claims, self._options, self._traced = claims, options, traced
        self._graph = Expander(claims).analysed(traced.module, Demand.OWN_MEMORY)
        self._reader: SizeReader | None = None  # Torch may still merge symbols, until it has finished compiling.
        self._specializations: deque[Specialization] = deque(maxlen=_MAX_SPECIALIZATIONS)
        self._by_key: dict[Key, Specialization] = {}  # For recent sizes, the oldest first.
        self._lock = threading.Lock()

    def forward(self, args: list[Any]) -> tuple[list[Any], Any]:
        with self._options.scope():
            self._reader = self._reader or SizeReader(self._traced.module.graph, self._traced.arguments)
            key = self._reader.key(args)
            specialization = self._by_key.get(key) or self._specialization_for(self._reader, key)
            history.note(specialization)
            activity.note_unfused(specialization.unfused)
            results, saved, key = specialization.forward(args, key)
            return results, (specialization, saved, key)

    def backward(self, state: tuple[Specialization, Saved, Key], cotangents: list[Any]) -> list[Any]:
        specialization, saved, key = state
        with self._options.scope():
            return specialization.backward(saved, key, cotangents)

    def _specialization_for(self, reader: SizeReader, key: Key) -> Specialization:
        with self._lock:
            values = reader.values(key)
            found = next((each for each in self._specializations if each.accepts(values)), None)
            if found is None:
                cause = f"the sizes {list(key)} fail its guards" if self._specializations else "its first call"
                with activity.compiling("regions of a graph", cause):
                    found = self._specialize(reader, key)
                if len(self._specializations) == _MAX_SPECIALIZATIONS:
                    self._by_key.clear()
                self._specializations.append(found)
            self._by_key[key] = found
            if len(self._by_key) > _MAX_KEYS:
                del self._by_key[next(iter(self._by_key))]
            return found

    def _specialize(self, reader: SizeReader, key: Key) -> Specialization:
        """A graph that cannot be translated for all sizes may still run, at a cost for each new one."""
        is_static = not (key or reader.told_by) or "size_ranges" in debug_options.current().disable
        if not is_static:
            try:
                return self._translated(Sizes(reader, key, symbolic=True))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
        specialization = self._translated(Sizes(reader, key, symbolic=False))
        if not is_static:
            warnings.warn(
                f"thunder_fuser compiles a graph anew for each size ({cause}); please report it", stacklevel=1
            )
        return specialization

    def _translated(self, sizes: Sizes) -> Specialization:
        translation = to_program(self._traced, self._graph, self._claims, sizes)
        zeros = [self._zeros(node, sizes) for node in self._traced.cotangents]
        return Specialization(translation, sizes, zeros, self._options.debug)

    def _zeros(self, cotangent: fx.Node, sizes: Sizes) -> Zeros:
        """Where only our kernels read a cotangent, one element stands for all."""
        example: Any = cotangent.meta.get("val")
        if not is_strided(example):
            return lambda values: None
        shape, strides = sizes.all(example.shape), sizes.strides(example)
        options = {"dtype": example.dtype, "device": example.device}
        if not self._graph.demands.get(cotangent):
            return lambda values: torch.zeros((), **options).expand(evaluated(shape, values))
        return lambda values: torch.empty_strided(*evaluated((shape, strides), values), **options).zero_()
