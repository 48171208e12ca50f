"""Turns the events of torch's profiler into the rows of a profile."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import DeviceType

from ...codegen.kernel_plan import KernelSegment, Segment
from ...program.sources import Line, Provenance
from ..repro_writer import format_line

_OP = re.compile(r"\w+::\w+")  # The ranges of fusions and of autograd's nodes have spaces in their names.
_BEFORE_ARGUMENTS = re.compile(r"(?:void )?(?:\(anonymous namespace\)|[^<(])*")
_OUTSIDE_OPS = "launched outside any op, as by Triton or the replay of a CUDA graph"


@dataclass(frozen=True)
class Row:
    kind: str  # One of kernel, library, unfused, idle and compilation.
    name: str
    calls: int = 0
    seconds: float = 0.0
    share: float = 0.0  # Of the profiled time.
    copy_share: float | None = None  # A kernel's speed as a share of a plain copy's. It needs a GPU.
    details: tuple[str, ...] = ()  # A kernel's source lines, a library call's kernels, or a compilation's cause.


@dataclass(frozen=True)
class FusionCall:
    segments: Callable[[], Sequence[Segment]]
    device: torch.device
    provenance: Provenance


@dataclass
class _Total:
    name: str
    calls: int = 0
    seconds: float = 0.0
    details: dict[Any, None] = field(default_factory=dict)


Work = tuple[str, float]  # The name and the seconds of a kernel, a copy or a memset.
_KernelKey = tuple[Hashable, str]  # What tells its segment from others, and its name.


class Timeline:
    """`calls` has the call of a fusion behind each range. Without a GPU, ops and emulated kernels are the work."""

    def __init__(self, events: Sequence[Any], calls: Mapping[str, FusionCall]) -> None:
        self._calls = calls
        self._on_host = [event for event in events if event.device_type == DeviceType.CPU]
        on_device = [event for event in events if event.device_type == DeviceType.CUDA]
        self._annotations = {event.name for event in on_device if event.is_user_annotation}
        self._on_device = [event for event in on_device if not event.is_user_annotation]
        self.has_gpu = bool(self._on_device)
        self._kernels: dict[_KernelKey, _Total] = {}
        self._library: dict[str, _Total] = {}
        self._segment_of: dict[_KernelKey, KernelSegment] = {}
        self._attribute()

    @property
    def busy_seconds(self) -> float:
        """Work on several streams at once counts once."""
        if not self.has_gpu:
            return sum(total.seconds for total in (*self._kernels.values(), *self._library.values()))
        busy, reached = 0.0, -float("inf")
        for start, end in sorted((event.time_range.start, event.time_range.end) for event in self._on_device):
            busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
        return busy / 1e6

    def kernel_rows(self, whole: float, copy_speed: Callable[[], float | None]) -> list[Row]:
        """A segment's bytes are held against the time of all its launches, and the share stands with the first."""
        of_segment: dict[Hashable, float] = defaultdict(float)
        for (segment_key, _), total in self._kernels.items():
            of_segment[segment_key] += total.seconds
        speed, rows = copy_speed() if self.has_gpu and self._kernels else None, []
        for key, total in self._kernels.items():
            segment, seconds = self._segment_of[key], of_segment[key[0]]
            runs = total.calls / sum(launch.kernel == total.name for launch in segment.launches)
            is_first = total.name == segment.launches[0].kernel
            copy_share = runs * segment.bytes_moved / seconds / speed if speed and seconds and is_first else None
            lines = tuple(map(format_line, sorted(total.details)))
            rows.append(Row("kernel", total.name, total.calls, total.seconds, total.seconds / whole, copy_share, lines))
        return _longest_first(rows)

    def library_rows(self, whole: float) -> list[Row]:
        return _longest_first(
            Row("library", total.name, total.calls, total.seconds, total.seconds / whole, None, tuple(total.details))
            for total in self._library.values()
        )

    def _attribute(self) -> None:
        """Each piece of work goes to exactly one row."""
        counts, seconds = Counter(event.name for event in self._on_device), defaultdict[str, float](float)
        for event in self._on_device:
            seconds[event.name] += event.time_range.elapsed_us() / 1e6
        for event in self._on_host:
            if event.name in self._calls:
                taken = self._add_fusion(self._calls[event.name], list(self._launched_by(event)))
            elif _OP.fullmatch(event.name) and not any(_OP.fullmatch(outer.name) for outer in _around(event)):
                taken = self._add_op(event)
            else:
                continue
            for name, time in taken:
                counts[name] -= 1
                seconds[name] -= time
        for name, count in (+counts).items():
            total = self._library.setdefault(short := _short(name), _Total(short))
            total.calls, total.seconds = total.calls + count, total.seconds + max(seconds[name], 0)
            total.details[_OUTSIDE_OPS] = None

    @property
    def unseen_calls(self) -> int:
        return len(self._calls.keys() - {event.name for event in self._on_host})

    def _launched_by(self, event: Any) -> Iterator[Work]:
        if self.has_gpu:
            return ((k.name, k.duration / 1e6) for k in event.kernels if k.name not in self._annotations)
        return ((inner.name, inner.cpu_time_total / 1e6) for inner in event.cpu_children)

    def _add_fusion(self, call: FusionCall, work: Sequence[Work]) -> list[Work]:
        """Several segments may have kernels of one name, so the order tells them apart."""
        segments: dict[str, list[KernelSegment]] = defaultdict(list)
        for segment in call.segments():
            if isinstance(segment, KernelSegment):
                for launch in segment.launches:
                    segments[launch.kernel].append(segment)
        ours = [(name, seconds) for name, seconds in work if name in segments]
        seen = Counter[str]()
        for name, seconds in ours:
            segment = segments[name][seen[name] % len(segments[name])]
            seen[name] += 1
            key = (segment.cuda_source, segment.bytes_moved, segment.launches[0].grid), name
            total = self._kernels.setdefault(key, _Total(name))
            total.calls, total.seconds = total.calls + 1, total.seconds + seconds
            total.details.update(dict.fromkeys(_lines_of(segment, call.provenance)))
            self._segment_of[key] = segment
        return ours

    def _add_op(self, event: Any) -> list[Work]:
        """What a fusion inside the op launches itself is not the op's."""
        work = [each for inner in _within(event) if inner.name not in self._calls for each in self._launched_by(inner)]
        if not self.has_gpu:
            work = [(event.name, event.cpu_time_total / 1e6)]
        if work:
            total = self._library.setdefault(event.name, _Total(event.name))
            total.calls, total.seconds = total.calls + 1, total.seconds + sum(seconds for _, seconds in work)
            total.details.update((_short(name), None) for name, _ in work if self.has_gpu)
        return work


def _lines_of(segment: KernelSegment, provenance: Provenance) -> Iterable[Line]:
    return {line for at, line in provenance.line_of.items() if at in segment.computes} or provenance.lines


def _around(event: Any) -> Iterator[Any]:
    while (event := event.cpu_parent) is not None:
        yield event


def _within(event: Any) -> Iterator[Any]:
    yield event
    for inner in event.cpu_children:
        yield from _within(inner)


def _short(kernel: str) -> str:
    """Without the template's arguments and the parameters, which can fill a screen."""
    found = _BEFORE_ARGUMENTS.match(kernel)
    return (found and found[0].removeprefix("void ").strip()) or kernel


def _longest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.seconds)


def copy_speed(device: torch.device) -> float | None:
    """The bytes that a plain copy reads and writes in a second, or None if there is no memory to measure that."""
    nbytes, repeats = 256 * 2**20, 8  # It is several times an H100's L2 cache.
    try:
        source, target = torch.empty(2, nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return None
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):  # The first round keeps the card busy while the second is queued.
            for _ in range(repeats):
                target.copy_(source)
            event.record()
        end.synchronize()
    return 2 * nbytes * repeats / (start.elapsed_time(end) / 1e3)
