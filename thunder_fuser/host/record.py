"""Runs a listing step by step, and notes where each tensor lay and which kernels ran. It keeps no tensor alive.

listing:  w1 = permute(w);  h = fusion0(x);  h1 = reshape(h);  y = mm(h1, w1)
record:   launch fusion0's kernels on the memory of x, into new memory m
          call mm on a place in m and a place in the memory of w
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import Buffer, View
from ..fusion import Fusion, Inlined
from ..indexing.strides import may_overlap_itself, span
from ..ir.graph import Shape
from ..runtime.layouts import misalignment_of
from ..runtime.unwrapping import PLAIN_TYPES
from .listing import Listing, Name, Step, StepKind


class Origin(Enum):
    INPUT = auto()
    KERNEL = auto()  # The launcher allocates it.
    PREDICTABLE_CALL = auto()  # Only the strides of its result may differ between calls.
    OPAQUE_CALL = auto()


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor that the launcher does not know as a view of another."""

    origin: Origin
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # In bytes.

    @property
    def nbytes(self) -> int:
        return span(self.shape, self.strides) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Place:
    """A view that need not exist as a tensor. `offset` counts elements from the first one of `memory`."""

    memory: Memory
    shape: Shape
    strides: Shape
    offset: int


@dataclass(frozen=True, eq=False)
class Variable:
    """Any other value that may differ between calls, such as a number, a tensor subclass or a call's view."""


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


Operand = Memory | Place | Variable | Constant


@dataclass(frozen=True)
class Called:
    function: Callable[..., Any]
    operands: Sequence[Operand]
    results: Sequence[Memory | Variable]
    is_pure: bool


@dataclass(frozen=True)
class Launched:
    fusion: Inlined
    buffers: dict[Buffer, Operand]  # The plan's arguments and allocations.


@dataclass
class Record:
    inputs: list[Memory | Variable]
    actions: list[Called | Launched] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    device: torch.device | None = None  # That of all the launches.
    viewed: set[Memory | None] = field(default_factory=set)  # The layouts of these decided what a view was.
    is_repeatable: bool = True  # Whether the same actions serve any call with such inputs.

    @property
    def launches(self) -> list[Launched]:
        return [action for action in self.actions if isinstance(action, Launched)]


def memory_of(operand: Operand) -> Memory | None:
    return operand.memory if isinstance(operand, Place) else operand if isinstance(operand, Memory) else None


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose elements a kernel can read from its address."""
    if type(value) not in PLAIN_TYPES or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    if value.is_neg() or value.is_conj() or not torch._C._has_storage(value):
        return False
    try:
        address = value.data_ptr()
    except RuntimeError:  # A wrapper of functorch's has no address.
        return False
    return not value.numel() or (address % value.itemsize == 0 and address != value.storage_offset() * value.itemsize)


def run_and_record(listing: Listing, args: list[Any]) -> tuple[list[Any], Record]:
    """Returns the outputs too. It empties `args`, and frees each value after its last use."""
    recorder = _Recorder(listing, args)
    args.clear()
    last_use = {name: step for step in listing.steps for name in (*step.operands, *step.results)}
    kept = {*listing.outputs, *listing.constants}
    recorder.forget([name for name in listing.inputs if name not in last_use and name not in kept])
    for step in listing.steps:
        recorder.run(step)
        recorder.forget(
            [name for name in (*step.operands, *step.results) if last_use[name] is step and name not in kept]
        )
    recorder.record.outputs = [recorder.operands[name] for name in listing.outputs]
    return [recorder.values[name] for name in listing.outputs], recorder.record


class _Recorder:
    def __init__(self, listing: Listing, args: Sequence[Any]) -> None:
        self.record = Record([_described(arg, Origin.INPUT) for arg in args])
        self.values: dict[Name, Any] = {**listing.constants, **dict(zip(listing.inputs, args, strict=True))}
        self.operands: dict[Name, Operand] = {name: Constant(value) for name, value in listing.constants.items()}
        self.operands.update(zip(listing.inputs, self.record.inputs, strict=True))
        self._first_stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def forget(self, names: Sequence[Name]) -> None:
        for name in names:
            self.values.pop(name, None)

    def run(self, step: Step) -> None:
        args, operands = [self.values[name] for name in step.operands], [self.operands[name] for name in step.operands]
        before = _whereabouts(args)
        results = list(step.function(*args))
        if step.kind is StepKind.CHECK:
            return
        if _whereabouts(args) != before:  # It has resized or replaced the memory of an operand.
            self.record.is_repeatable = False
        made = self._as_launches(step.function, args, operands) if isinstance(step.function, Fusion) else None
        if made is None and step.kind is StepKind.VIEW:
            made = _as_views(args, operands, results)
            self.record.viewed.update(map(memory_of, operands[:1] if made else ()))
        if made is None:
            made = self._as_call(step, args, operands, results)
        self.values.update(zip(step.results, results, strict=True))
        self.operands.update(zip(step.results, made, strict=True))

    def _as_call(self, step: Step, args: list[Any], operands: list[Operand], results: list[Any]) -> Sequence[Operand]:
        storages = [arg.untyped_storage() for arg in args if is_plain(arg)]
        shared = [is_plain(x) and any(x.untyped_storage() is storage for storage in storages) for x in results]
        # A number that changes may decide the shape of a result, or where a view starts.
        is_pure = step.kind in (StepKind.PURE, StepKind.VIEW) and not any(map(_may_change_shapes, operands))
        origin = Origin.PREDICTABLE_CALL if is_pure or step.kind is StepKind.FIXED else Origin.OPAQUE_CALL
        made = [
            Variable() if is_shared or not _can_be_copied(result) else _described(result, origin)
            for result, is_shared in zip(results, shared, strict=True)
        ]
        self.record.actions.append(Called(step.function, operands, made, is_pure and not any(shared)))
        return made

    def _as_launches(self, fusion: Fusion, args: list[Any], operands: list[Operand]) -> Sequence[Operand] | None:
        """None if the fusion has to be called, so that its own guards and its slower paths apply."""
        tensors = [
            (arg, memory_of(operand)) for arg, operand in zip(args, operands, strict=True) if isinstance(arg, Tensor)
        ]
        if not all(memory and is_plain(arg) for arg, memory in tensors):
            return None
        inlined = fusion.inlined(args)
        if inlined is None or self.record.device not in (None, inlined.plan.device):
            return None
        plan, kernel_plan = inlined.plan, inlined.plan.kernel_plan
        if plan.device.type == "cuda":  # A launcher puts all its kernels on the stream that is current at its start.
            self.record.is_repeatable &= torch.cuda.current_stream(plan.device) == self._first_stream
        self.record.device = plan.device

        buffers = dict(zip(kernel_plan.arguments, operands, strict=False))  # Sizes may follow the arguments.
        for buffer in (buffer for segment in kernel_plan.segments for buffer in segment.allocations):
            buffers[buffer] = Memory(Origin.KERNEL, buffer.shape, buffer.strides, buffer.dtype, plan.device)
        self.record.actions.append(Launched(inlined, buffers))
        return [
            _view(buffers[out.base], out.shape, out.strides, out.offset) if isinstance(out, View) else buffers[out]
            for out in kernel_plan.outputs
        ]


def _can_be_copied(result: Any) -> bool:
    """Whether any values fit its layout, so that a later result with other strides can be copied into that."""
    return is_plain(result) and not may_overlap_itself(result.shape, result.stride())


def _described(value: Any, origin: Origin) -> Memory | Variable:
    if not is_plain(value):
        return Variable()
    return Memory(origin, tuple(value.shape), value.stride(), value.dtype, value.device, misalignment_of(value))


def _whereabouts(args: Sequence[Any]) -> list[Any]:
    return [(x.data_ptr(), x.shape, x.stride()) if is_plain(x) else None for x in args]


def _may_change_shapes(operand: Operand) -> bool:
    memory = memory_of(operand)
    return isinstance(operand, Variable) or (memory is not None and memory.origin is Origin.OPAQUE_CALL)


def _as_views(args: list[Any], operands: list[Operand], results: list[Any]) -> list[Operand] | None:
    """None unless the results are views that the first operand's layout alone decides."""
    (base, *_), (operand, *others) = args, operands
    if memory_of(operand) is None or _may_change_shapes(operand) or not all(isinstance(x, Constant) for x in others):
        return None
    storage = base.untyped_storage()
    if not all(is_plain(x) and x.dtype == base.dtype and x.untyped_storage() is storage for x in results):
        return None
    return [
        operand if x is base else _view(operand, tuple(x.shape), x.stride(), x.storage_offset() - base.storage_offset())
        for x in results
    ]


def _view(base: Operand, shape: Shape, strides: Shape, offset: int) -> Place:
    if isinstance(base, Place):
        return Place(base.memory, shape, strides, base.offset + offset)
    assert isinstance(base, Memory)
    return Place(base, shape, strides, offset)
