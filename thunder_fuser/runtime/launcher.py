"""Generates the host side of a plan as one straight-line Python function. In outline:

def launch(args):
    (tensor_in0,) = args
    if tensor_in0.stride() != (8, 1) or ...: return None
    mark = begin()
    tensor_out0 = allocate((8, 8), (8, 1), torch_float32)
    kernel(stream, tensor_in0.data_ptr(), tensor_out0.data_ptr())
    finish(mark)
    return [tensor_out0]

The launcher of a plan for a range of sizes takes the graph's sizes after its arguments, and computes shapes, grids and
parameters from them. It returns the outputs and the values of the range's symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import (
    AtenSegment,
    Buffer,
    ByValue,
    Constant,
    CopyBack,
    KernelPlan,
    Parameter,
    Segment,
    View,
    base_of,
    made_by,
    tensors_of,
)
from ..indexing.sizes import is_static
from ..indexing.strides import may_overlap_itself, overlapping, overlapping_runs
from ..scheduling.arguments import VECTOR_BYTES
from ..scheduling.size_ranges import SizeRange
from . import torch_calls
from .cuda import driver
from .flight import recorder
from .flight.layout import NUMBERS
from .formulas import Formulas
from .layouts import Layouts, scalar_value
from .parameters import BoundKernel, span_bytes, varying_parameters
from .phase_report import report_phases
from .unwrapping import PLAIN_TYPES

# A launcher returns None, and does nothing, if its guards find that the plan was made for other arguments.
Launcher = Callable[[Sequence[Any]], list[Tensor] | None]
_MAX_INLINE_PAIRS = 32  # With more pairs of arguments to tell apart, sorting their addresses is quicker.


def compile_launcher(
    kernel_plan: KernelPlan,
    argument_layouts: Layouts,
    updated: Sequence[int],
    kernels: Sequence[Sequence[BoundKernel]],
    device: torch.device,
    *,
    nvtx: bool,
    recorded: Sequence[int],
    size_range: SizeRange | None = None,
) -> Callable[[str, recorder.Begin | None], Any]:
    """Returns a function that makes a launcher for the fusion of a given name. All those launchers share their code.

    That function also takes what notes each call in the flight record, which gets the `recorded` arguments.

    `kernels` has one kernel for each launch of each segment. `updated` lists the arguments that are written in place.
    """
    writer = _Writer(device, size_range)
    symbols = list(size_range.values) if size_range else []
    writer.guard(kernel_plan.arguments, argument_layouts, updated)
    writer.enter_device()
    numbers = [*symbols, *(_value(kernel_plan.arguments[position]) for position in recorded)]
    writer.add(f"if begin: mark = begin({listed(numbers[:NUMBERS])})")
    if updated:
        writer.add(f"increment_version(({listed(_tensor(kernel_plan.arguments[position]) for position in updated)}))")
    needed_as_tensors = kernel_plan.needed_as_tensors()
    for buffer, layout in zip(kernel_plan.arguments, argument_layouts, strict=True):
        if layout is None and buffer in needed_as_tensors:
            writer.add(f"{_tensor(buffer)} = scalar_tensor({_value(buffer)}, {writer.dtype(buffer)}, device)")
    last_use = kernel_plan.last_uses()
    kept = {*kernel_plan.arguments, *map(base_of, kernel_plan.outputs)}
    for position, (segment, launches) in enumerate(zip(kernel_plan.segments, kernels, strict=True)):
        first_line = len(writer.lines)
        writer.segment(segment, launches)
        if nvtx:
            writer.mark_range(first_line, f" segment {position} {segment.scheduler}")
        writer.report_phases(segment, f" segment {position}")
        for buffer in tensors_of(segment):
            if last_use[buffer] is segment and buffer not in kept:
                writer.add(f"del {_tensor(buffer)}")
    outputs = f"[{', '.join(map(writer.operand, kernel_plan.outputs))}]"
    writer.add(
        "if begin: finish(mark)", f"return {outputs}, ({listed(symbols)})" if size_range else f"return {outputs}"
    )
    return writer.compile()


def build_segment_launcher(
    segment: Segment, kernels: Sequence[BoundKernel], device: torch.device
) -> Callable[[tuple[Mapping[Buffer, Tensor], Mapping[Buffer, Any]]], dict[Buffer, Tensor]]:
    """A launcher of one segment, for timing. It has no guards.

    It takes the tensors and the scalars, each by buffer, and returns the tensors that the segment makes.
    """
    writer = _Writer(device)
    made = made_by(segment)
    for buffer in tensors_of(segment):
        if buffer not in made:
            writer.add(f"{_tensor(buffer)} = args[0][{writer.constant(buffer)}]")
    for buffer in {p.buffer for launch in segment.launches for p in launch.parameters if isinstance(p, ByValue)}:
        writer.add(f"{_value(buffer)} = args[1][{writer.constant(buffer)}]")
    writer.enter_device()
    writer.segment(segment, kernels)
    writer.add(f"return {{{listed(f'{writer.constant(buffer)}: {_tensor(buffer)}' for buffer in made)}}}")
    return writer.compile()("", None)


class _Writer:
    """Collects the lines of `launch(args)`, and the globals that they use."""

    def __init__(self, device: torch.device, size_range: SizeRange | None = None) -> None:
        self.lines: list[str] = []
        self._device, self._range = device, size_range
        self._formulas = Formulas()
        self._opening: list[str] = []  # What gives the symbols their values.
        self._any_size: set[int] = set()
        self._has_address: set[Buffer] = set()
        self._names: dict[str, Any] = {
            "PLAIN_TYPES": PLAIN_TYPES,
            "TensorMatcher": torch_calls.TensorMatcher,
            "allocate": torch_calls.allocator(device),
            "call_library": torch_calls.call_library,
            "current_device": torch_calls.device_getter(),
            "current_stream": torch_calls.stream_getter(),
            "device": device,
            "device_guard": torch.cuda.device,
            "finish": recorder.finish,
            "increment_version": torch_calls.version_bumper(),
            "nvtx": torch.cuda.nvtx,
            "overlapping": overlapping,
            "overlapping_runs": overlapping_runs,
            "report_phases": report_phases,
            "scalar_tensor": torch_calls.scalar_tensor,
            "scalar_value": scalar_value,
            "start_driver": driver.start,
            "stride_of": Tensor.stride,
            "view": torch_calls.view,
        }

    def add(self, *lines: str) -> None:
        self.lines += lines

    def constant(self, value: object) -> str:
        name = f"constant{len(self._names)}"
        self._names[name] = value
        return name

    def dtype(self, buffer: Buffer) -> str:
        name = str(buffer.dtype).replace(".", "_")
        self._names[name] = buffer.dtype
        return name

    def compile(self) -> Callable[..., Any]:
        """Returns `launcher_for(name, begin)`.

        Each launcher has its own TensorMatcher, since equal layers may differ in `requires_grad`, for example.
        """
        # Writing the other lines may have added guards, so these come last.
        guards = self._formulas.guards(self._range.guards, "return None") if self._range else []
        body = [f"        {line}" for line in (*self._opening, *guards, *self._formulas.definitions(), *self.lines)]
        matcher = f"    known = TensorMatcher({self.constant(self._any_size)})"
        head = ["def launcher_for(name, begin):", matcher, "    def launch(args):"]
        exec(compile("\n".join([*head, *body, "    return launch"]), "<thunder_fuser launcher>", "exec"), self._names)
        return self._names["launcher_for"]

    def guard(self, arguments: Sequence[Buffer], argument_layouts: Layouts, updated: Sequence[int]) -> None:
        checks = self._unpack(arguments)
        in_memory = {buffer: layout for buffer, layout in zip(arguments, argument_layouts, strict=True) if layout}
        if in_memory:
            tensors = listed(map(_tensor, in_memory))
            checks.append(f"if not known.match({tensors}):")
            checks += [f"    {self._metadata_guard(buffer, layout.strides)}" for buffer, layout in in_memory.items()]
            checks.append(f"    known.learn({tensors})")
        for position, (buffer, layout) in enumerate(in_memory.items()):
            if not is_static(*buffer.shape, *layout.strides):
                self._any_size.add(position)
                checks.append(f"if {self._layout_mismatch(buffer, layout.strides)}: return None")
        for buffer in arguments:
            if buffer not in in_memory:
                checks += self._scalar_guard(buffer)
            elif span_bytes(buffer):
                checks += self._address_guard(buffer, in_memory[buffer].misalignment)
        self.add(*_or_refuse(checks))
        self._guard_aliasing(arguments, argument_layouts, updated)

    def _unpack(self, arguments: Sequence[Buffer]) -> list[str]:
        """Returns the line that names the arguments, unless symbols need that to come before all else."""
        if self._range is None:
            return [f"({listed(map(_tensor, arguments))}) = args"]
        free = self._range.free_strides
        sizes = [name for name in self._range.values if name not in free]
        strides = (f"{name} = stride_of({_tensor(arguments[at])}, {axis})" for name, (at, axis) in free.items())
        self._opening = _or_refuse([f"({listed([*map(_tensor, arguments), *sizes])}) = args", *strides])
        return []

    def enter_device(self) -> None:
        if self._device.type == "cpu":
            self.add("stream = 0")
            return
        index = self._device.index
        # In a forked child torch raises here, and `start_driver` has the more helpful message.
        self.add("try: active = current_device()", "except RuntimeError: start_driver(); raise")
        self.add(f"if active != {index}:", f"    with device_guard({index}): return launch(args)")
        self.add(f"stream = current_stream({index})")

    def segment(self, segment: Segment, kernels: Sequence[BoundKernel]) -> None:
        for buffer in segment.allocations:
            self.add(f"{_tensor(buffer)} = allocate({self._metadata(buffer)})")
        if isinstance(segment, AtenSegment):
            for step in segment.steps:
                if isinstance(step, CopyBack):
                    self.add(f"{_tensor(step.target)}.detach().copy_({_tensor(step.source)}.detach())")
                else:
                    operands = listed([repr(step.op), self._metadata(step.result), *map(self.operand, step.operands)])
                    self.add(f"{_tensor(step.result)} = call_library({operands})")
            return
        for launch, kernel in zip(segment.launches, kernels, strict=True):
            values = [] if is_static(launch.grid) else [self._formulas.text(launch.grid)]
            values += map(self._parameter, varying_parameters(launch))
            if self._range and self._device.type == "cpu":
                values.append(f"symbols=dict({listed(f'{name}={name}' for name in self._range.values)})")
            self.add(f"{self.constant(kernel)}(stream, {listed(values)})")

    def operand(self, operand: Buffer | View) -> str:
        if isinstance(operand, Buffer):
            return _tensor(operand)
        layout = listed(map(self._formulas.text, (operand.shape, operand.strides, operand.offset)))
        return f"view({_tensor(operand.base)}, {layout})"

    def _metadata(self, buffer: Buffer) -> str:
        return f"{self._formulas.text(buffer.shape)}, {self._formulas.text(buffer.strides)}, {self.dtype(buffer)}"

    def report_phases(self, segment: Segment, label: str) -> None:
        for launch in segment.launches:
            if counts := listed([_tensor(phases.buffer) for phases in launch.phases]):
                self.add(f"report_phases(name + {self.constant(label)}, {self.constant(launch)}, {counts})")

    def mark_range(self, first_line: int, label: str) -> None:
        """Wraps the lines from `first_line` on in an NVTX range, named by the fusion's name and `label`."""
        if body := [f"    {line}" for line in self.lines[first_line:]]:
            push = f"nvtx.range_push(name + {self.constant(label)})"
            self.lines[first_line:] = [push, "try:", *body, "finally:", "    nvtx.range_pop()"]

    def _scalar_guard(self, buffer: Buffer) -> Iterator[str]:
        given, value = _tensor(buffer), _value(buffer)
        converted = f"scalar_value({given}, {self.dtype(buffer)}, device)"
        if buffer.dtype.is_floating_point:
            converted = f"{given} if type({given}) is float else {converted}"
        yield f"{value} = {converted}"
        yield f"if {value} is None: return None"

    def _metadata_guard(self, buffer: Buffer, strides: Sequence[int]) -> str:
        given = _tensor(buffer)
        mismatches = (
            f"type({given}) not in PLAIN_TYPES",
            f"{given}.dtype is not {self.dtype(buffer)}",
            self._layout_mismatch(buffer, strides),
            f"{given}.device != device",
            f"{given}.is_neg()",
        )
        return f"if {' or '.join(mismatches)}: return None"

    def _layout_mismatch(self, buffer: Buffer, strides: Sequence[int]) -> str:
        given, text = _tensor(buffer), self._formulas.text
        return f"{given}.shape != {text(buffer.shape)} or {given}.stride() != {text(strides)}"

    def _address_guard(self, buffer: Buffer, misalignment: int) -> Iterator[str]:
        given, address = _tensor(buffer), self._address(buffer)
        # Once storage is freed, as FSDP does, the address equals the offset. Comparing with 2**40 first is quicker.
        is_freed = f"{address} < {2**40} and {address} == {given}.storage_offset() * {buffer.dtype.itemsize}"
        yield f"{address} = {given}.data_ptr()"
        yield f"if {address} % {VECTOR_BYTES} != {misalignment} or {is_freed}: return None"

    def _guard_aliasing(self, arguments: Sequence[Buffer], argument_layouts: Layouts, updated: Sequence[int]) -> None:
        """Checks that each updated argument overlaps another exactly if it did when the plan was made."""
        present = {position: buffer for position, buffer in enumerate(arguments) if buffer in self._has_address}
        expected = {
            position: layout.aliased
            for position in updated
            if position in present and (layout := argument_layouts[position])
            if not may_overlap_itself(present[position].shape, layout.strides)  # That one always counts as aliased.
        }
        spans = {position: self._formulas.text(span_bytes(buffer)) for position, buffer in present.items() if expected}
        if len(expected) * len(present) > _MAX_INLINE_PAIRS or any(expected.values()):
            extents = listed(f"({self._address(b)}, {spans[at]}, {at})" for at, b in present.items())
            aliased = {position for position in expected if expected[position]}
            differs = f"overlapping(extents) & {self.constant(set(expected))} != {self.constant(aliased)}"
            if not aliased:  # Nearly always each argument is a run of its own, and counting runs is the quicker test.
                differs = f"len(overlapping_runs(extents)) < {len(present)} and {differs}"
            self.add(f"extents = ({extents})", f"if {differs}: return None")
            return
        for a, b in sorted({(min(a, b), max(a, b)) for a in expected for b in present if a != b}):
            distance = f"{self._address(present[b])} - {self._address(present[a])}"
            self.add(f"if -{spans[b]} < {distance} < {spans[a]}: return None")

    def _address(self, buffer: Buffer) -> str:
        self._has_address.add(buffer)
        return f"address_{buffer.name}"

    def _parameter(self, parameter: Parameter) -> str:
        if isinstance(parameter, Constant):
            return (
                self._formulas.text(parameter.value)
                if type(parameter.value) is not float
                else self.constant(parameter.value)
            )
        buffer = parameter.buffer
        if isinstance(parameter, ByValue):
            return _value(buffer)
        return self._address(buffer) if buffer in self._has_address else f"{_tensor(buffer)}.data_ptr()"


def _tensor(buffer: Buffer) -> str:
    return f"tensor_{buffer.name}"


def _value(buffer: Buffer) -> str:
    return f"value_{buffer.name}"


def _or_refuse(checks: Sequence[str]) -> list[str]:
    """A wrong number of arguments raises, as does a tensor without strides or storage. The slow path says why."""
    errors = "RuntimeError, ValueError, TypeError, IndexError"
    return ["try:", *(f"    {check}" for check in checks), f"except ({errors}):", "    return None"] if checks else []


def listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
