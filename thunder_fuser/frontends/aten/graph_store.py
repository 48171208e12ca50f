"""The backend's graphs in the disk cache.

An entry has AOTAutograd's account of the inputs and outputs, and our programs after the passes. It is written at the
first call, since only then is a program made.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ... import debug_options
from ...composites import COMPOSITES
from ...program.passes.chunks import calls as chunks
from ...program.passes.draws import draw_seed
from ...program.products import matrix_product
from ...runtime import activity, disk_cache, fingerprint, serialization
from ...runtime.serialization import OURS, Unstorable, Vocabulary
from .compiled_graph import FreshGraph, NotStored, StoredGraph
from .internals.aot import compile_with_autograd
from .ops.table import TRANSLATIONS
from .options import BackendOptions
from .replay import Capturable
from .sizes import KeyReader
from .to_program import Translation, cloned
from .translator import constant_result
from .values import Claims

if TYPE_CHECKING:
    from .internals.aot_cache import Exchange, Wrappers

MAX_TRANSLATIONS = 4  # The whole entry is written again for each.
# The modules whose classes an entry may hold. A graph with an object from any other is not stored.
_MODULES = """
indexing.sizes program frontends.aten.calls frontends.aten.graph_store frontends.aten.sizes frontends.aten.to_program
frontends.aten.replay frontends.aten.translator
"""
# What a graph may call on numbers, beside ATen's ops.
_ARITHMETIC = {
    operator: "add and_ eq floordiv ge getitem gt le lt mod mul ne neg or_ pow sub truediv",
    math: "ceil floor trunc",
    torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
}


@dataclass(frozen=True)
class _Entry:
    wrappers: Wrappers
    reader: KeyReader
    captured: Capturable | None
    translations: Sequence[Translation]


def key_for(module: fx.GraphModule, example_inputs: Sequence[Any], options: BackendOptions) -> str | None:
    """None if the graph has to bypass the cache."""
    with suppress(Exception):  # Beside Unstorable, this is for a torch whose private parts have changed.
        tables = fingerprint.of_table(COMPOSITES), fingerprint.of_table(TRANSLATIONS)
        compiler = fingerprint.key_of("backend", debug_options.current(), options.asks_for_cuda_graphs, *tables)
        # `aot_cache` is imported only so that a torch which lacks its needs fails here, and bypasses the cache.
        from .internals import aot_cache, graph_keys  # noqa: F401

        return disk_cache.key_of(compiler, graph_keys.described_call(module, example_inputs))
    return None


def load_or_trace(
    key: str | None, module: fx.GraphModule, example_inputs: Sequence[Any], claims: Claims, options: BackendOptions
) -> Callable[..., Any]:
    if key is None:
        return compile_with_autograd(module, example_inputs, partial(FreshGraph, claims, options, None))
    from .internals.aot_cache import Exchange

    # The dump of programs shows each pass, so the passes have to run.
    text = None if "program" in debug_options.current().dump else disk_cache.read(key)
    entry, switches = serialization.loads(text, _Entry, _vocabulary()), _switches()

    def compiled(inputs: Sequence[Any], exchange: Exchange, stored: StoredGraph | None = None) -> Any:
        keep = partial(_save, exchange, switches, list(entry.translations) if entry and not stored else [])
        return compile_with_autograd(module, inputs, partial(FreshGraph, claims, options, keep), exchange, stored)

    if entry is None:
        return compiled(example_inputs, Exchange(key))
    exchange = Exchange(key, entry.wrappers)
    function = compiled(
        example_inputs, exchange, StoredGraph(options, entry.reader, entry.captured, entry.translations)
    )
    if not entry.reader.places:
        return function

    def trace_after_all() -> Callable[..., Any]:
        cause = "its sizes fail the guards of the one on disk"
        with options.scope(), activity.compiling("a graph and its backward", cause), exchange.as_when_compiling():
            return compiled(exchange.fake_inputs, Exchange(key))

    return _with_fallback(function, trace_after_all)


def _with_fallback(stored: Callable[..., Any], trace: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Calls `stored` until some sizes fit none of its translations, and from then on what `trace` returns.

    It wraps AOTAutograd's function from outside, where Dynamo's guards have seen to it that grad mode, autocast and
    the like are as they were in tracing.
    """
    function, lock = stored, threading.Lock()

    def run(*args: Any) -> Any:
        nonlocal function
        try:
            return function(*args)
        except NotStored:
            pass
        with lock:
            if function is stored:
                function = trace()
        return function(*args)

    return run


def _save(
    exchange: Exchange,
    switches: Any,
    known: list[Translation],
    reader: KeyReader,
    captured: Capturable | None,
    translation: Translation,
) -> None:
    from .internals.graph_keys import can_evaluate_masks

    if exchange.wrappers is None or len(known) >= MAX_TRANSLATIONS or switches != _switches():
        return
    if can_evaluate_masks() and not any(each.accepts(_first_sizes(translation)) for each in known):
        with suppress(Unstorable):
            entry = _Entry(exchange.wrappers, reader, captured, [*known, translation])
            disk_cache.write(exchange.key, serialization.dumps(entry, _vocabulary()))
            known.append(translation)


def _first_sizes(translation: Translation) -> dict[str, int]:
    return {symbol.text: symbol.value for symbol in translation.guards.symbols}


def _switches() -> Any:
    """The parts of the key that no guard of Dynamo's holds, so that they may differ by the time of a translation."""
    from .internals.graph_keys import library_switches

    options = debug_options.current()
    return options.enable, options.disable, library_switches()


@cache
def _vocabulary() -> Vocabulary:
    from .internals.aot_cache import WRAPPER_PACKAGES, WRAPPER_TYPES

    arithmetic = [getattr(home, name) for home, names in _ARITHMETIC.items() for name in names.split()]
    packages = (*(f"{OURS}.{module}" for module in _MODULES.split()), *WRAPPER_PACKAGES)
    of_passes: tuple[Any, ...] = draw_seed, matrix_product, *chunks.FUNCTIONS
    return Vocabulary(packages, (cloned, constant_result, *of_passes, *arithmetic, *WRAPPER_TYPES))
