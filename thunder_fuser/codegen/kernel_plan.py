"""What the compiler hands to the runtime: buffers to allocate, kernels to launch and tensors to return.

In a plan for a range of sizes, any shape, stride, offset, grid or constant may be a symbolic size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar

import torch

from ..indexing.sizes import evaluated
from ..ir.graph import Number, Shape
from ..scheduling.settings import Override

MAX_GRID = 2**31 - 1  # The most blocks in one launch.
MAX_PARAMETER_BYTES = 32764  # This is the limit since CUDA 12.1.


@dataclass(frozen=True, eq=False)
class Buffer:
    """An argument, or a dense allocation. Its name is unique in the plan, and a valid Python identifier."""

    name: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class View:
    """A view of `base`; `offset` counts elements from the first one of `base`."""

    base: Buffer
    shape: Shape
    strides: Shape
    offset: int


def base_of(tensor: Buffer | View) -> Buffer:
    return tensor.base if isinstance(tensor, View) else tensor


@dataclass(frozen=True)
class ByAddress:
    """A kernel parameter: the address of the buffer's first element."""

    buffer: Buffer
    written: bool


@dataclass(frozen=True)
class ByValue:
    """A kernel parameter: the value of a scalar argument.

    It is passed as a double if the buffer's dtype is a floating one, else as a 64-bit integer with wrap-around.
    """

    buffer: Buffer


@dataclass(frozen=True)
class Constant:
    """A kernel parameter that follows from the shapes. It stays out of the source, so that other sizes share it."""

    value: Number
    dtype: torch.dtype  # int32, int64, float32 or float64.


Parameter = ByAddress | ByValue | Constant


@dataclass(frozen=True)
class Phases:
    """Under ENABLE=kernel_profile, `buffer` gets a row for each block, with the cycles of each named phase."""

    buffer: Buffer
    names: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """One launch of an `extern "C"` kernel. Grids and blocks have one dimension."""

    kernel: str
    grid: int
    block: int
    shared_bytes: int  # All of it is dynamic shared memory.
    cluster: int  # Blocks in a cluster; the source states it too, through `__cluster_dims__`.
    parameters: tuple[Parameter, ...]
    is_table: bool = False  # The kernel gets them as one array of 8-byte words. The constants then come first.
    phases: tuple[Phases, ...] = ()  # A table has one for each of its parts.
    starts_early: bool = False  # Its kernel first waits for the one before, so it may start while that still runs.


class _MovesBytes:
    # For each tensor that is read and each that is written: the bytes that are reached, and the bytes that it has.
    traffic: Sequence[tuple[int, int]]

    @property
    def bytes_moved(self) -> int:
        """If each operand is read once and each result is written once."""
        return sum(map(min, self.traffic))


@dataclass(frozen=True, eq=False)
class KernelSegment(_MovesBytes):
    """Allocate `allocations`, then make the launches in order."""

    scheduler: str
    cuda_source: str  # Includes "prelude.cuh".
    launches: tuple[Launch, ...]
    allocations: tuple[Buffer, ...]
    traffic: Sequence[tuple[int, int]]
    schedule: Override  # The fields of the schedule; as an override it gives this same kernel.
    alternatives: Callable[[], list[Override]]  # Other valid schedules that are worth timing.
    refusals: tuple[str, ...]  # Why other schedulers, and merges with neighbours, were turned down.
    fusion_ir: Callable[[], str]  # The segment's ops with their loop axes and schedule, just before lowering.
    kernel_ir: Callable[[], str]  # An outline of the kernels, just before they are printed.
    reasons: tuple[str, ...] = ()  # Why the scheduler chose this schedule.
    computes: frozenset[int] = frozenset()  # The positions of its ops among the nodes of the graph.


@dataclass(frozen=True)
class LibraryCall:
    """`result = OPS[op].aten(*operands)`, which is copied if ATen gives it other strides than those of `result`."""

    op: str
    operands: tuple[Buffer | View, ...]
    result: Buffer


@dataclass(frozen=True)
class CopyBack:
    """`target.copy_(source)`, for an update that no kernel could make in place."""

    target: Buffer
    source: Buffer


@dataclass(frozen=True, eq=False)
class AtenSegment(_MovesBytes):
    """Work that ATen does. With no steps it stands for outputs that are only views, or empty."""

    steps: tuple[LibraryCall | CopyBack, ...]
    allocations: tuple[Buffer, ...]  # These are allocated first. A library call allocates its own result.
    traffic: Sequence[tuple[int, int]]
    description: str

    scheduler: ClassVar[str] = "aten"
    cuda_source: ClassVar[None] = None
    launches: ClassVar[tuple[Launch, ...]] = ()


Segment = KernelSegment | AtenSegment


def made_by(segment: Segment) -> list[Buffer]:
    steps = segment.steps if isinstance(segment, AtenSegment) else ()
    return [*segment.allocations, *(step.result for step in steps if not isinstance(step, CopyBack))]


def tensors_of(segment: Segment) -> list[Buffer]:
    """The buffers whose memory a segment makes or uses, each once."""
    used = made_by(segment)
    if isinstance(segment, AtenSegment):
        for step in segment.steps:
            used += (step.target, step.source) if isinstance(step, CopyBack) else map(base_of, step.operands)
    else:
        used += [p.buffer for launch in segment.launches for p in launch.parameters if isinstance(p, ByAddress)]
    return list(dict.fromkeys(used))


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """How to compute one graph for one set of argument layouts. A buffer may be freed after its last use."""

    arguments: tuple[Buffer, ...]
    segments: tuple[Segment, ...]
    outputs: tuple[Buffer | View, ...]

    def last_uses(self) -> dict[Buffer, Segment]:
        """For each buffer whose memory a segment makes or uses, the last such segment."""
        return {buffer: segment for segment in self.segments for buffer in tensors_of(segment)}

    def needed_as_tensors(self) -> set[Buffer]:
        """The buffers that have to lie in memory. A scalar argument that is not among them can stay a number."""
        return {*self.last_uses(), *map(base_of, self.outputs)}

    def at(self, values: Mapping[str, int]) -> KernelPlan:
        """A plan for a range of sizes, with these values for its symbols. The kernels stay the same."""
        buffers: dict[Buffer, Buffer] = {}

        def concrete(part: Any) -> Any:
            if type(part) in (tuple, list):
                return tuple(map(concrete, part))
            if not is_dataclass(part) or isinstance(part, type):
                return evaluated(part, values)
            if isinstance(part, Buffer) and part in buffers:
                return buffers[part]
            made: Any = replace(part, **{field.name: concrete(getattr(part, field.name)) for field in fields(part)})
            return buffers.setdefault(part, made) if isinstance(part, Buffer) else made

        return concrete(self)
