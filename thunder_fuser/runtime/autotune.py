"""ENABLE=autotune: times other schedules of each segment, and keeps the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..codegen.kernel_plan import Buffer, Constant, KernelPlan, KernelSegment, Parameter, Segment, tensors_of
from ..debug_options import Options
from ..scheduling.settings import Override, Overrides
from ..scheduling.target import Target
from . import devices, disk_cache, kernels, prelude, torch_calls
from .cuda import nvrtc
from .errors import FusionError
from .layouts import Layouts
from .parameters import BoundKernel
from .timing import Bench

MAX_CANDIDATES = 8  # This many schedules are timed for each segment, besides its default.
_CLEAR_WIN = 0.98  # A candidate must beat this share of the default's time, since a smaller gain may be noise.


def tune(
    compile_with: Callable[[Overrides], KernelPlan],
    fixed: Overrides,
    layouts: Layouts,
    args: Sequence[Any],
    updated: Sequence[int],
    device: torch.device,
    target: Target,
    options: Options,
) -> Overrides:
    """Returns `fixed`, plus an override for each other segment whose default was beaten. No argument is changed."""
    kernel_plan = compile_with(fixed)
    key = _key(kernel_plan, device, target, options)
    if disk_cache.is_used(options) and (entry := disk_cache.read(key)) is not None:
        return {**{int(position): winner for position, winner in json.loads(entry).items()}, **fixed}
    if torch_calls.is_capturing(device):
        return fixed
    winners: dict[int, Override] = {}
    candidates = _candidates(kernel_plan, fixed, compile_with)
    bench = Bench(kernel_plan, layouts, args, updated, device)
    defaults = kernels.load(kernel_plan.segments, device, target, options)
    for position, (segment, launches) in enumerate(zip(kernel_plan.segments, defaults, strict=True)):
        if position in candidates:
            best = bench.time(segment, launches) * _CLEAR_WIN
            for override, rival, rival_launches in _loaded(candidates[position], device, target, options):
                if (seconds := bench.time(rival, rival_launches)) < best:
                    best, winners[position] = seconds, dict(override)
        bench.advance(segment, launches)
    if disk_cache.is_used(options):
        disk_cache.write(key, json.dumps(winners).encode())
    return {**winners, **fixed}


def _candidates(
    kernel_plan: KernelPlan, fixed: Overrides, compile_with: Callable[[Overrides], KernelPlan]
) -> dict[int, list[tuple[Override, KernelSegment]]]:
    """For each segment's position, its alternative schedules and the segments that they compile to.

    To save time, the n-th alternatives of all segments are compiled together.
    """
    others = {
        position: [other for other in segment.alternatives() if other != segment.schedule][:MAX_CANDIDATES]
        for position, segment in enumerate(kernel_plan.segments)
        if isinstance(segment, KernelSegment) and position not in fixed
    }
    found: dict[int, list[tuple[Override, KernelSegment]]] = {}
    for turn in range(max(map(len, others.values()), default=0)):
        tried = {position: overrides[turn] for position, overrides in others.items() if turn < len(overrides)}
        rivals = compile_with({**fixed, **tried}).segments
        for position, override in tried.items():
            if rival := _on_buffers_of(kernel_plan.segments[position], rivals[position]):
                found.setdefault(position, []).append((override, rival))
    return found


def _on_buffers_of(segment: Segment, rival: Segment) -> KernelSegment | None:
    """Rebinds `rival`, which is from another compilation, to the buffers of `segment`. None if they do not suffice."""
    assert isinstance(segment, KernelSegment) and isinstance(rival, KernelSegment)
    ours = {_identity(buffer): buffer for buffer in _operands(segment)}
    if any(_identity(buffer) not in ours for buffer in _operands(rival)):
        return None
    same = {buffer: ours[_identity(buffer)] for buffer in _operands(rival)}

    def moved(given: Parameter) -> Parameter:
        if isinstance(given, Constant) or given.buffer not in same:
            return given
        return dataclasses.replace(given, buffer=same[given.buffer])

    launches = (dataclasses.replace(old, parameters=tuple(map(moved, old.parameters))) for old in rival.launches)
    return dataclasses.replace(rival, launches=tuple(launches))


def _loaded(
    candidates: Sequence[tuple[Override, KernelSegment]], device: torch.device, target: Target, options: Options
) -> Iterator[tuple[Override, KernelSegment, list[BoundKernel]]]:
    """Loads each candidate's kernels, and skips a candidate that the card or the compiler refuses."""
    if "kernel_reuse" not in options.disable:
        with contextlib.suppress(FusionError):
            kernels.load([rival for _, rival in candidates], device, target, options)  # This compiles them in parallel.
    for override, rival in candidates:
        try:
            (launches,) = kernels.load([rival], device, target, options)
        except FusionError:
            continue
        yield override, rival, launches


def _operands(segment: KernelSegment) -> set[Buffer]:
    used = {p.buffer for launch in segment.launches for p in launch.parameters if not isinstance(p, Constant)}
    return used - set(segment.allocations)


def _identity(buffer: Buffer) -> tuple[Any, ...]:
    return buffer.name, buffer.shape, buffer.strides, str(buffer.dtype)


def _key(kernel_plan: KernelPlan, device: torch.device, target: Target, options: Options) -> str:
    """The disk cache's key. The default kernels reflect the graph, the layouts and our version, so it uses those."""

    def described(segment: Segment) -> Any:
        schedule = dict(segment.schedule) if isinstance(segment, KernelSegment) else None
        return segment.cuda_source, schedule, [_identity(buffer) for buffer in tensors_of(segment)]

    cards = [dataclasses.astuple(card) for card in (target, devices.machine(device, target))]
    compiler = nvrtc.version() if device.type == "cuda" else "emulator"
    flags = kernels.Build.of("", target.arch, options).flags
    return disk_cache.key_of(
        "autotune", cards, compiler, flags, prelude.headers(), list(map(described, kernel_plan.segments))
    )
