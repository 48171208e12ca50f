"""One graph of AOTAutograd's, ready to run. It is specialized to each set of sizes at the first call that has them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...runtime import activity
from . import history
from .graphs import Demand, Expander
from .internals.aot import TracedGraph
from .options import BackendOptions
from .saved import Saved
from .sizes import Key, SizeReader, Sizes
from .specialization import Specialization
from .to_program import to_program
from .values import Claims

_MAX_SPECIALIZATIONS = 256


class CompiledGraph:
    def __init__(self, claims: Claims, options: BackendOptions, traced: TracedGraph) -> None:
        self._claims, self._options, self._traced = claims, options, traced
        self._graph = Expander(claims).analysed(traced.module, Demand.OWN_MEMORY)
        self._reader: SizeReader | None = None  # Torch may still merge symbols, until it has finished compiling.
        self._specializations: dict[Key, Specialization] = {}  # The oldest comes first.
        self._lock = threading.Lock()

    def forward(self, args: list[Any]) -> tuple[list[Any], Any]:
        with self._options.scope():
            self._reader = self._reader or SizeReader(self._traced.module.graph, self._traced.arguments)
            key = self._reader.key(args)
            specialization = self._specializations.get(key) or self._specialize(key, self._reader.sizes(key))
            history.note(specialization)
            activity.note_unfused(specialization.unfused)
            results, saved = specialization.forward(args)
            return results, (specialization, saved)

    def backward(self, state: tuple[Specialization, Saved], cotangents: list[Any]) -> list[Any]:
        specialization, saved = state
        with self._options.scope():
            return specialization.backward(saved, cotangents)

    def _specialize(self, key: Key, sizes: Sizes) -> Specialization:
        with self._lock:
            if key not in self._specializations:
                with activity.compiling(
                    "regions of a graph", f"the new sizes {list(key)}" if self._specializations else "its first call"
                ):
                    translation = to_program(self._traced, self._graph, self._claims, sizes)
                    zeros = [self._zeros(node, sizes) for node in self._traced.cotangents]
                    self._specializations[key] = Specialization(translation, zeros, self._options.debug)
                if len(self._specializations) > _MAX_SPECIALIZATIONS:
                    del self._specializations[next(iter(self._specializations))]
            return self._specializations[key]

    def _zeros(self, cotangent: fx.Node, sizes: Sizes) -> Callable[[], Tensor | None]:
        """Where only our kernels read a cotangent, one element stands for all."""
        return partial(_zeros_like, cotangent.meta.get("val"), sizes, bool(self._graph.demands.get(cotangent)))


def _zeros_like(example: Any, sizes: Sizes, is_dense: bool) -> Tensor | None:
    if not isinstance(example, Tensor):
        return None
    shape, dtype, device = sizes.all(example.shape), example.dtype, example.device
    if not is_dense:
        return torch.zeros((), dtype=dtype, device=device).expand(shape)
    return torch.empty_strided(shape, sizes.all(example.stride()), dtype=dtype, device=device).zero_()
