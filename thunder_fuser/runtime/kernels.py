"""Turns the segments of a plan into kernels that can be launched, compiling each distinct source once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import cast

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


class _GpuModule(driver.Module):
    """A loaded cubin, with the registers and spills that ptxas reported for its kernels."""

    def __init__(self, compiled: nvrtc.Compiled, device_index: int) -> None:
        super().__init__(compiled.cubin, device_index)
        self.register_usage = compiled.kernels


_lock = threading.Lock()
_modules: OrderedDict[tuple[Build, torch.device], emulator.Module | driver.Module] = OrderedDict()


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
    missing = [build for build in builds if build not in modules]

    def compiled(build: Build) -> emulator.Module | nvrtc.Compiled:
        return build.with_nvrtc(options) if device.type == "cuda" else build.for_emulator(options)

    workers = 1 if "parallel_compile" in options.disable else min(len(missing), _usable_cores())
    if workers > 1:
        with ThreadPoolExecutor(workers, "thunder_fuser compile") as pool:
            results = list(pool.map(compiled, missing))
    else:
        results = list(map(compiled, missing))
    for build, result in zip(missing, results, strict=True):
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
