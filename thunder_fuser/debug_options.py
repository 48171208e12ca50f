"""One table of all options. Parsing, help, registration with Thunder and the docs page come from it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

DUMP = "THUNDER_FUSER_DUMP"
ENABLE = "THUNDER_FUSER_ENABLE"
DISABLE = "THUNDER_FUSER_DISABLE"
DEBUG = "THUNDER_FUSER_DEBUG"
CACHE_DIR = "THUNDER_FUSER_CACHE_DIR"
FUEL = "THUNDER_FUSER_OPTIMIZATION_FUEL"

# The names that each comma-separated variable takes.
COMPILER_OPTIONS: dict[str, dict[str, str]] = {
    DUMP: {
        "program": "The whole forward and backward, after each pass. It is printed when a function is traced.",
        "fusion_ir_math": "The fusion's graph alone.",
        "fusion_ir": "The scheduled fusion, just before lowering.",
        "kernel_ir": "The lowered kernel, just before it is printed as CUDA.",
        "segments": "The segments, each scheduler's reason for refusing, and why ops stayed unfused.",
        "schedule": "The schedule of each segment.",
        "cuda_kernel": "The CUDA source.",
        "cuda_to_file": "Writes the CUDA source to a file in the working directory. Line information names that file.",
        "ptx": "The PTX.",
        "sass": "The machine code.",
        "ptxas_verbose": "The registers, spills and shared memory that ptxas reports.",
        "launch_params": "The grid, block, cluster and shared memory of each launch.",
        "perf": "The time, bytes and bandwidth of each segment, ATen ones included.",
    },
    ENABLE: {
        "kernel_lineinfo": "Compiles with `-lineinfo`. Writes no file.",
        "kernel_debug": "Compiles with `-G`. Writes no file.",
        "kernel_profile": "Times the phases inside each kernel, and prints their cycles at each launch.",
        "warn_register_spill": "Warns about each kernel that spills registers.",
        "wait_debugger": "Prints the process ID and waits for a debugger before the first launch.",
        "emulator": "Claims CPU tensors too, and runs the same CUDA source on the CPU.",
        "matmul": "Lets regions span matmul and linear, which ATen evaluates.",
        "autotune": "Times a few schedules on first use, and keeps the fastest in the disk cache. "
        "It has no effect under `torch.use_deterministic_algorithms`.",
    },
    DISABLE: {
        "fma": "Contracting a multiplication and an addition into one instruction.",
        "approx_math": "The approximate exp, tanh and division for results that are stored in 16 bits.",
        "vectorize": "Loads and stores of several elements at once.",
        "expr_simplify": "Simplifying index expressions.",
        "resize_scheduler": "The resize scheduler. The others take its segments.",
        "clusters": "Thread block clusters. Long rows are scheduled as for a card that has none.",
        "overlapping_launches": "In a CUDA graph, starting a kernel of a decoding step before the last one has ended.",
        "atomics": "Scatters whose result depends on the order of the threads. They sort their indices instead. "
        "`torch.use_deterministic_algorithms` implies this.",
        "chunked_loss": "Running a linear layer and its loss in chunks of rows. It has to be in force when the "
        "function is traced.",
        "padded_matmul": "Padding a large 16-bit matmul whose row length is not a multiple of 8. It has to be in "
        "force when the function is traced.",
        "size_ranges": "Kernels for ranges of sizes. Each set of sizes is then planned and compiled by itself.",
        "whole_launcher": "One launcher for a whole forward or backward. Each fusion is then called by itself.",
        "kernel_reuse": "Reusing a kernel that was compiled before.",
        "disk_cache": "Reading and writing the disk cache.",
        "parallel_compile": "Compiling kernels side by side, and those of a graph's later fusions ahead of need.",
        "nvtx": "The NVTX range that each segment has under a profiler.",
        "flight_recorder": "The record on disk of the recent calls, which `thunder-fuser last` reads after a crash.",
        "progress": "The line on a terminal that shows what a long compilation is doing.",
    },
}

# Variables that hold one value.
VARIABLES = {
    CACHE_DIR: "The folder of the disk cache.",
    FUEL: "The number of fusions to make; later regions stay unfused. Bisect on it to find a faulty fusion.",
}


@dataclass(frozen=True)
class Entry:
    """An entry of `thunder.DebugOptions`."""

    type: Any
    default: Any
    help: str


DEBUG_OPTIONS = {
    "print_repros": Entry(
        bool, False, "Prints a runnable script to standard output before each execution of each fusion."
    ),
    "save_repros": Entry(
        str | os.PathLike | None, None, "A folder that gets each distinct fusion as one script, before it runs."
    ),
    "save_repro_inputs": Entry(
        bool, False, "Saves the real tensors beside each script of `save_repros`, for faults that depend on data."
    ),
    "validate_fusions": Entry(
        bool, False, "Compares each execution with a float64 reference, and raises at the first that differs."
    ),
    "check_nans": Entry(
        bool, False, "Raises at the first fusion whose results hold a NaN, and names the op, line and element."
    ),
}


@dataclass(frozen=True)
class Mode:
    """A `mode` of `torch.compile`."""

    enable: tuple[str, ...] = ()
    asks_for_cuda_graphs: bool = False


BACKEND_MODES = {
    "default": Mode(),
    "reduce-overhead": Mode(asks_for_cuda_graphs=True),
    "max-autotune": Mode(("autotune",), asks_for_cuda_graphs=True),
    "max-autotune-no-cudagraphs": Mode(("autotune",)),
}


class OptionError(ValueError):
    """An option has an unknown name or a value that makes no sense."""


@dataclass(frozen=True, slots=True)
class Options:
    """The compiler options in force."""

    dump: frozenset[str] = frozenset()
    enable: frozenset[str] = frozenset()
    disable: frozenset[str] = frozenset()


def parse(variable: str, value: str | Iterable[str]) -> frozenset[str]:
    """The names in a comma-separated `value` of `variable`. Spaces, letter case and empty items do not matter."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not all(isinstance(item, str) for item in items):
        raise OptionError(f"{variable} takes names of options, not {value!r}")
    names = ",".join(map(str, items)).lower().replace(",", " ").split()
    for name in names:
        if name not in COMPILER_OPTIONS[variable]:
            raise OptionError(f"{variable} has no option {name!r}. {_advice(variable, name)}")
    return frozenset(names)


def _advice(variable: str, name: str) -> str:
    homes = {known: home for home, names in COMPILER_OPTIONS.items() for known in names}
    homes |= dict.fromkeys(DEBUG_OPTIONS, f"thunder.DebugOptions or {DEBUG}")
    if name in homes:
        return f"It belongs in {homes[name]}."
    own = DEBUG_OPTIONS if variable == DEBUG else COMPILER_OPTIONS[variable]
    for nearest in difflib.get_close_matches(name[:100], homes, n=1):
        return f"Did you mean {nearest!r}{'' if nearest in own else ', in ' + homes[nearest]}?"
    return f"Its options are {', '.join(own)}."


_TRUTH = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


def parse_debug(given: Any) -> dict[str, Any]:
    """The entries that `given` turns on: text as in the variable, a list, a dict or a `DebugOptions`."""
    if all(hasattr(given, name) for name in DEBUG_OPTIONS):
        given = {name: getattr(given, name) for name in DEBUG_OPTIONS}
    if not isinstance(given, Mapping):
        items = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(item, str) for item in items):
            raise OptionError(f"{DEBUG} takes names of options, not {given!r}")
        given = dict(_debug_item(part) for item in items for part in item.split(",") if part.strip())
    for name, value in given.items():
        if name not in DEBUG_OPTIONS:
            raise OptionError(f"{DEBUG} has no option {name!r}. {_advice(DEBUG, str(name))}")
        is_switch = DEBUG_OPTIONS[name].type is bool
        if not (isinstance(value, DEBUG_OPTIONS[name].type) or (is_switch and value in (0, 1))):
            expected = "1, 0 or no value" if is_switch else f"a folder, as in {name}=repros"
            raise OptionError(f"in {DEBUG}, {name} takes {expected}, not {value!r}")
    return {name: True if value == 1 else value for name, value in given.items() if value}


def _debug_item(item: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in item.partition("="))
    is_switch = name.lower() in DEBUG_OPTIONS and DEBUG_OPTIONS[name.lower()].type is bool
    return name.lower(), (_TRUTH.get(value.lower(), value) if is_switch else value) if value else True


# The blocks of `options` that are open, in any thread. Not thread-local: autograd runs backward in its own threads.
_blocks: dict[object, Options] = {}
_debug_blocks: dict[object, Mapping[str, Any]] = {}

# `os.environ.get` takes a microsecond for an unset name; the dict behind it, twenty nanoseconds.
_environment: Mapping[Any, Any] = getattr(os.environ, "_data", os.environ)
_DUMP_KEY, _ENABLE_KEY, _DISABLE_KEY, _DEBUG_KEY = (
    name if _environment is os.environ else os.environ.encodekey(name) for name in (DUMP, ENABLE, DISABLE, DEBUG)
)
# The last values of the three variables and of torch's deterministic mode, and the options that they gave.
# Entering or leaving a block replaces the list, so that a thread which was still resolving the old options stores them
# where nobody looks.
_resolved: list[tuple[Any, Any, Any, bool, Options] | None] = [None]


def _is_deterministic() -> bool:
    """Its first call puts torch's own function in its place. Commands that only read logs start without torch."""
    import torch

    globals()["_is_deterministic"] = torch._C._get_deterministic_algorithms
    return torch.are_deterministic_algorithms_enabled()


def current() -> Options:
    """The options of the environment and of all open `options` blocks. Equal options are the same object.

    Torch's deterministic mode counts too, so that switching it leads to other plans, and a repro runs the same kernels.
    """
    slot, environment, deterministic = _resolved, _environment, _is_deterministic()
    dump, enable, disable = environment.get(_DUMP_KEY), environment.get(_ENABLE_KEY), environment.get(_DISABLE_KEY)
    known = slot[0]
    if (
        known is None
        or known[0] is not dump
        or known[1] is not enable
        or known[2] is not disable
        or known[3] is not deterministic
    ):
        slot[0] = known = (dump, enable, disable, deterministic, _resolve(deterministic=deterministic))
    return known[4]


def _resolve(*, deterministic: bool) -> Options:
    """Where results have to repeat there is no autotuning, since another schedule may win in the next run."""
    from_environment = Options(*(parse(name, os.environ.get(name, "")) for name in (DUMP, ENABLE, DISABLE)))
    layers = [from_environment, *_blocks.copy().values()]
    return _interned(
        frozenset().union(*(layer.dump for layer in layers)),
        frozenset().union(*(layer.enable for layer in layers)) - ({"autotune"} if deterministic else set()),
        frozenset().union(*(layer.disable for layer in layers), {"atomics"} if deterministic else ()),
    )


_interned = cache(Options)


def debug_entries(own: Any) -> SimpleNamespace | None:
    """The entries in force for a function whose `DebugOptions` are `own`, or None if all are off.

    They are no part of `Options`, since they change no plan.
    """
    if own is not None and not (
        own.print_repros or own.save_repros or own.save_repro_inputs or own.validate_fusions or own.check_nans
    ):  # Spelled out, since this runs at every call.
        own = None
    if own is None and not _debug_blocks and _DEBUG_KEY not in _environment:
        return None
    entries = dict(_debug_variable(os.environ.get(DEBUG, "")))
    for layer in _debug_blocks.copy().values():
        entries.update(layer)
    entries.update((name, value) for name in DEBUG_OPTIONS if (value := getattr(own, name, None)))
    defaults = {name: entry.default for name, entry in DEBUG_OPTIONS.items()}
    return SimpleNamespace(**defaults | entries) if entries else None


_debug_variable = cache(parse_debug)


@contextmanager
def options(
    *,
    dump: str | Iterable[str] = (),
    enable: str | Iterable[str] = (),
    disable: str | Iterable[str] = (),
    debug: Any = (),
) -> Iterator[None]:
    """Adds to THUNDER_FUSER_DUMP, _ENABLE, _DISABLE and _DEBUG for the length of a `with` block.

    Each argument is a comma-separated string or a list of names. `debug` may also be a dict or a `DebugOptions`.
    Like the variables, it holds for all threads.
    """
    global _resolved
    token, entries = object(), parse_debug(debug) if debug else {}
    _blocks[token] = Options(parse(DUMP, dump), parse(ENABLE, enable), parse(DISABLE, disable))
    if entries:
        _debug_blocks[token] = entries
    _resolved = [None]
    try:
        yield
    finally:
        del _blocks[token]
        _debug_blocks.pop(token, None)
        _resolved = [None]


def initial_fuel() -> int | None:
    """The number of fusions that the environment allows, or None for any number."""
    text = os.environ.get(FUEL, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise OptionError(f"{FUEL} must be a number of fusions, 0 or more, not {text!r}")
    return int(text)


def register_with_thunder() -> None:
    """Adds our entries to `thunder.DebugOptions`. A second call does nothing."""
    from thunder.core.options import DebugOptions

    for name, entry in DEBUG_OPTIONS.items():
        if not hasattr(DebugOptions, name):
            DebugOptions.register_option(name, entry.type, entry.default, doc=f"thunder_fuser: {entry.help}")
