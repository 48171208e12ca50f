"""Turns the segments of a plan into kernels that can be launched, compiling each distinct source once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from ..codegen.kernel_plan import MAX_GRID, MAX_PARAMETER_BYTES, KernelSegment, Launch, Segment
from ..debug_options import Options
from ..scheduling.target import Target
from . import devices, disk_cache, emulator
from .cuda import driver, nvrtc
from .errors import FusionError
from .parameters import BoundKernel, parameter_bytes

_MAX_BLOCK = 1024
_MAX_REMEMBERED = 1024  # Above this many modules, the emulator's oldest are dropped unless a plan uses them.
_MAX_WORKERS = 16  # One thread plans for all of them, and cannot keep more busy.


@dataclass(frozen=True)
class Build:
    """Everything that decides the machine code of a segment."""

    source: str
    arch: int
    flags: tuple[str, ...]
    file_name: str

    @staticmethod
    def of(source: str, arch: int, options: Options) -> Build:
        wanted = {
            "--fmad=false": "fma" in options.disable,
            "--device-debug": "kernel_debug" in options.enable,
            "--generate-line-info": "kernel_lineinfo" in options.enable and "kernel_debug" not in options.enable,
        }
        file_name = str(source_file(source)) if line_info_folder(options) else nvrtc.DEFAULT_FILE_NAME
        return Build(source, arch, tuple(flag for flag in wanted if wanted[flag]), file_name)

    def with_nvrtc(self, options: Options) -> nvrtc.Compiled:
        cached = disk_cache.is_used(options)
        return nvrtc.compile_source(self.source, self.arch, self.flags, file_name=self.file_name, cached=cached)

    def for_emulator(self, options: Options) -> emulator.Module:
        debug = bool({"--device-debug", "--generate-line-info"} & set(self.flags))
        cached = disk_cache.is_used(options)
        return emulator.Module(self.source, self.arch, file_name=self.file_name, debug=debug, cached=cached)

    def compiled(self, device: torch.device, options: Options) -> emulator.Module | nvrtc.Compiled:
        """It makes no call of the driver, so any thread may run it."""
        return self.with_nvrtc(options) if device.type == "cuda" else self.for_emulator(options)


class _GpuModule(driver.Module):
    """A loaded cubin, with the registers and spills that ptxas reported for its kernels."""

    def __init__(self, compiled: nvrtc.Compiled, device_index: int) -> None:
        super().__init__(compiled.cubin, device_index)
        self.register_usage = compiled.kernels


_lock = threading.Lock()
_modules: OrderedDict[tuple[Build, torch.device], emulator.Module | driver.Module] = OrderedDict()
# The compilations that were started ahead of need. Those of wrong guesses stay until newer ones push them out.
_started: OrderedDict[tuple[Build, torch.device], Future[emulator.Module | nvrtc.Compiled]] = OrderedDict()


def source_file(source: str) -> Path:
    """Where DUMP=cuda_to_file puts this source."""
    return Path.cwd() / f"thunder_fuser_{hashlib.sha256(source.encode()).hexdigest()[:12]}.cu"


def line_info_folder(options: Options) -> Path | None:
    """The folder of the source file that a kernel's line information names, if the options ask for such a file."""
    names_a_file = "cuda_to_file" in options.dump and {"kernel_debug", "kernel_lineinfo"} & options.enable
    return Path.cwd() if names_a_file else None


def load(
    segments: Sequence[Segment], device: torch.device, target: Target, options: Options
) -> list[list[BoundKernel]]:
    """A kernel for each launch of each segment."""
    card = devices.machine(device, target)
    builds = {s: Build.of(s.cuda_source, card.arch, options) for s in segments if isinstance(s, KernelSegment)}
    for segment in builds:
        for launch in segment.launches:
            _check(launch, card)
    modules = _modules_for(list(dict.fromkeys(builds.values())), device, options)
    return [
        [modules[builds[segment]].bind(launch) for launch in segment.launches]
        if isinstance(segment, KernelSegment)
        else []
        for segment in segments
    ]


def worker_count(options: Options) -> int:
    return 1 if "parallel_compile" in options.disable else min(_usable_cores(), _MAX_WORKERS)


@contextmanager
def workers(options: Options) -> Iterator[ThreadPoolExecutor]:
    """Their threads outlive the block, until they have finished what they were given."""
    pool = ThreadPoolExecutor(worker_count(options), "thunder_fuser compile")
    try:
        yield pool
    finally:
        pool.shutdown(wait=False)


def start(
    pool: ThreadPoolExecutor, segments: Sequence[Segment], device: torch.device, target: Target, options: Options
) -> list[Future[Any]]:
    """Starts to compile those that are new. `load` waits for the results, and is the one to report a failure."""
    arch, futures = devices.machine(device, target).arch, []
    for build in [Build.of(s.cuda_source, arch, options) for s in segments if isinstance(s, KernelSegment)]:
        with _lock:
            is_new = (build, device) not in _modules and (build, device) not in _started
            if is_new and (future := _submitted(pool, build, device, options)):
                _started[build, device] = future
                futures.append(future)
            if len(_started) > _MAX_REMEMBERED:
                _started.popitem(last=False)
    return futures


def _submitted(pool: ThreadPoolExecutor, build: Build, device: torch.device, options: Options) -> Future[Any] | None:
    try:
        return pool.submit(build.compiled, device, options)
    except RuntimeError:  # No pool takes work once the main thread has ended, though other threads may go on.
        return None


def register_usage(
    segments: Sequence[KernelSegment], device: torch.device, target: Target, options: Options
) -> list[nvrtc.RegisterUsage]:
    """What ptxas reports for each segment's main kernel on a GPU. `load` then finds them compiled, if it may."""
    arch = devices.machine(device, target).arch
    builds = [Build.of(segment.cuda_source, arch, options) for segment in segments]
    modules = _modules_for(list(dict.fromkeys(builds)), device, options)
    return [
        cast(_GpuModule, modules[build]).register_usage[segment.launches[0].kernel]
        for segment, build in zip(segments, builds, strict=True)
    ]


def _modules_for(
    builds: Sequence[Build], device: torch.device, options: Options
) -> dict[Build, emulator.Module | driver.Module]:
    reuses = "kernel_reuse" not in options.disable
    with _lock:
        modules = {build: _modules[build, device] for build in builds if reuses and (build, device) in _modules}
        futures = {build: _started.pop((build, device)) for build in builds if reuses and (build, device) in _started}
    missing = [build for build in builds if build not in modules]
    if len(missing) > 1 and worker_count(options) > 1:
        with workers(options) as pool:
            futures |= {b: f for b in missing if b not in futures and (f := _submitted(pool, b, device, options))}
    for build in missing:
        # One that failed is tried again here, since it may have been started before the cause was mended.
        has_result = build in futures and futures[build].exception() is None
        result = futures[build].result() if has_result else build.compiled(device, options)
        modules[build] = _GpuModule(result, device.index) if isinstance(result, nvrtc.Compiled) else result
    if reuses:
        with _lock:
            for build, module in modules.items():
                _modules[build, device] = module
                _modules.move_to_end((build, device))
            # A GPU's modules are never unloaded, so forgetting one would only cause it to be loaded twice.
            emulated = [key for key in _modules if key[1].type == "cpu"] if len(_modules) > _MAX_REMEMBERED else []
            for key in emulated[: -_MAX_REMEMBERED // 2]:
                del _modules[key]
    return modules


def _forget_other_threads() -> None:
    """A forked child has none of them, so it would wait for ever."""
    global _lock
    _lock = threading.Lock()
    _started.clear()


os.register_at_fork(after_in_child=_forget_other_threads)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check(launch: Launch, card: Target) -> None:
    limits = {
        "blocks": (1, launch.grid, MAX_GRID),
        "threads in a block": (1, launch.block, _MAX_BLOCK),
        "bytes of shared memory": (0, launch.shared_bytes, card.shared_per_block),
        "blocks in a cluster": (1, launch.cluster, card.max_cluster),
        "bytes of parameters": (0, parameter_bytes(launch), MAX_PARAMETER_BYTES),
    }
    for what, (least, asked, most) in limits.items():
        if not least <= asked <= most:
            raise FusionError(
                f"kernel {launch.kernel} asks for {asked} {what}; the {card.name} allows {least} to {most}"
            )
    if launch.grid % launch.cluster:
        raise FusionError(f"the {launch.grid} blocks of kernel {launch.kernel} are no multiple of its cluster size")
