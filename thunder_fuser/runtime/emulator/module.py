"""Compiles a segment's source for the host, with the emulator's own hardware.cuh, and launches its kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...codegen.kernel_plan import ByAddress, Launch
from ...indexing.sizes import evaluated, is_static
from ...scheduling.target import H100, Target
from .. import prelude
from ..errors import FusionError
from ..parameters import BoundKernel, ParameterBlock, signature, span_bytes
from ..torch_calls import profiler_range
from . import host_compiler

_FOLDER = Path(__file__).parent
_KERNEL_FLAGS = (
    *("-O0", "-fno-exceptions", "-fno-rtti", "-fno-builtin", "-fvisibility=hidden", "-fno-stack-protector"),
    "-fsanitize=alignment,bounds,signed-integer-overflow",
    "-nostdlib",  # The machine's library and libm are loaded already; linking them would only cost time.
)
_KERNEL_HEAD = re.compile(r"__global__\s+void\s+((?:__\w+__\([^)]*\)\s*)*)(\w+)\s*\(")
_machine_lock = threading.Lock()


@dataclass
class Configuration:
    target: Target = H100  # The card to schedule for, unless an executable names another.
    reverse: bool = False  # Runs the last block, warp and lane first.


configuration = Configuration()


@contextlib.contextmanager
def configured(*, target: Target | None = None, reverse: bool | None = None) -> Iterator[None]:
    """Changes the emulated card for fusions that are planned inside, and the order of threads for all that run."""
    before = configuration.target, configuration.reverse
    configuration.target = target or configuration.target
    configuration.reverse = configuration.reverse if reverse is None else reverse
    try:
        yield
    finally:
        configuration.target, configuration.reverse = before


class _Extent(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("begin", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("writable", ctypes.c_int64),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "parameters", "extents")),
        *((name, ctypes.c_int64) for name in ("extent_count", "grid", "block", "cluster", "shared_bytes", "reverse")),
    )


class Module:
    """The kernels of one source, loaded for as long as this object or one of its kernels lives."""

    def __init__(self, source: str, arch: int, *, file_name: str, debug: bool = False, cached: bool = True) -> None:
        self._attributes = {name: attributes for attributes, name in _KERNEL_HEAD.findall(source)}
        entries = "".join(f"EMULATOR_ENTRY({name})\n" for name in self._attributes)
        unit = f'#line 1 {json.dumps(file_name, ensure_ascii=False)}\n{source}\n#include "entry.h"\n{entries}'
        files = {**prelude.headers(), **_files("hardware.cuh", "cuda_math.h", "machine.h", "entry.h"), "unit.cpp": unit}
        flags = [*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={arch}0", *(["-g"] if debug else [])]
        library = host_compiler.build(files, flags, cached=cached)
        with _machine_lock:
            self._machine = _machine(cached)
        self._library = host_compiler.load(library)
        # A process may map only so many files, which a long run of random programs would exceed.
        weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def bind(self, launch: Launch) -> BoundKernel:
        self._check(launch)
        entry = ctypes.cast(self._library[f"{launch.kernel}_entry"], ctypes.c_void_p)
        parameters = ParameterBlock(launch)
        pointers = {slot: given for slot, given in enumerate(parameters.varying) if isinstance(given, ByAddress)}
        extents = (_Extent * len(pointers))(
            *(_Extent(p.buffer.name.encode(), None, 0, p.written) for p in pointers.values())
        )
        spans = [span_bytes(pointer.buffer) for pointer in pointers.values()]

        def run(stream: int, *values: Any, symbols: Mapping[str, int] | None = None) -> None:
            """In a plan for a range of sizes, the bounds of the buffers follow from `symbols`."""
            grid, *given = (launch.grid, *values) if is_static(launch.grid) else values
            sizes = len(extents), grid, launch.block, launch.cluster, launch.shared_bytes
            with _machine_lock, profiler_range(launch.kernel):  # To a profiler it shows as a GPU's kernel would.
                for extent, slot, span in zip(extents, pointers, evaluated(spans, symbols or {}), strict=True):
                    extent.begin, extent.bytes = given[slot], span
                request = _Launch(
                    entry, parameters.filled(*given), ctypes.addressof(extents), *sizes, configuration.reverse
                )
                fault = self._machine.emulator_launch(ctypes.byref(request))
            if fault:
                raise FusionError(f"kernel {launch.kernel} failed in the emulator: {fault.decode(errors='replace')}")

        return run

    def _check(self, launch: Launch) -> None:
        """Raises for a launch that the driver would refuse, or whose parameters the kernel would misread."""
        if launch.kernel not in self._attributes:
            raise FusionError(f"the source has no kernel named {launch.kernel}")
        stated = dict(re.findall(r"__(\w+)__\(\s*(\d+)", self._attributes[launch.kernel]))
        if launch.block > int(stated.get("launch_bounds", launch.block)):
            raise FusionError(f"kernel {launch.kernel} is launched with more threads than its launch bounds allow")
        if launch.cluster != int(stated.get("cluster_dims", 1)):
            raise FusionError(f"kernel {launch.kernel} does not state the cluster size {launch.cluster} of its launch")
        declared = (ctypes.c_char_p.in_dll(self._library, f"{launch.kernel}_signature").value or b"").decode()
        if declared != signature(launch):
            raise FusionError(
                f"kernel {launch.kernel} takes the parameters {declared!r} but is given {signature(launch)!r} "
                "(Q pointer, i int32, q int64, f float, d double, T table)"
            )


@functools.cache
def _files(*names: str) -> dict[str, str]:
    return {name: (_FOLDER / name).read_text(encoding="utf-8") for name in names}


_loaded_machine: ctypes.CDLL | None = None


def _machine(cached: bool) -> ctypes.CDLL:
    """The library of machine.cpp. It is loaded once, since every kernel links to the first copy in the process."""
    global _loaded_machine
    if _loaded_machine is None:
        files = _files("machine.cpp", "machine.h", "cuda_math.cpp")
        library = host_compiler.build(files, ["-O1", "-fno-exceptions", "-lm"], cached=cached)
        _loaded_machine = host_compiler.load(library, ctypes.RTLD_GLOBAL)
        _loaded_machine.emulator_launch.restype = ctypes.c_char_p
    return _loaded_machine
