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

Such a launcher serves one fusion. It is written from the plan alone, checks every argument in every call, and gives
each buffer a tensor. `host/writer.py` instead repeats a recorded call of many fusions, behind a single check.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import (
    AtenSegment,
    Buffer,
    ByAddress,
    ByValue,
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
from ..scheduling.size_ranges import SizeRange
from . import torch_calls
from .cuda import driver
from .flight import recorder
from .flight.layout import NUMBERS
from .formulas import Formulas
from .launcher_guards import GUARD_NAMES, GuardWriter
from .launcher_source import Namespace, listed, stream_line, tensor_name, value_name
from .layouts import Layouts
from .parameters import BoundKernel, varying_parameters
from .phase_report import report_phases

# A launcher returns None, and does nothing, if its guards find that the plan was made for other arguments.
Launcher = Callable[[Sequence[Any]], list[Tensor] | None]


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

    That function also takes `begin`, which notes each call in the flight record. `recorded` lists the scalar arguments
    that `begin` is given.

    `kernels` has one kernel for each launch of each segment. `updated` lists the arguments that are written in place.
    """
    writer = _Writer(device, size_range)
    symbols = list(size_range.values) if size_range else []
    writer.add(*writer.guards.lines(kernel_plan.arguments, argument_layouts, updated))
    writer.enter_device()
    numbers = [*symbols, *(value_name(kernel_plan.arguments[position]) for position in recorded)]
    writer.add(f"if begin: mark = begin({listed(numbers[:NUMBERS])})")
    if updated:
        written = listed(tensor_name(kernel_plan.arguments[position]) for position in updated)
        writer.add(f"increment_version(({written}))")
    needed_as_tensors = kernel_plan.needed_as_tensors()
    for buffer, layout in zip(kernel_plan.arguments, argument_layouts, strict=True):
        if layout is None and buffer in needed_as_tensors:
            dtype = writer.names.dtype(buffer.dtype)
            writer.add(f"{tensor_name(buffer)} = scalar_tensor({value_name(buffer)}, {dtype}, device)")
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
                writer.add(f"del {tensor_name(buffer)}")
    outputs = f"[{', '.join(map(writer.operand, kernel_plan.outputs))}]"
    writer.add("if begin: finish(mark)")
    writer.add(f"return {outputs}, ({listed(symbols)})" if size_range else f"return {outputs}")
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
            writer.add(f"{tensor_name(buffer)} = args[0][{writer.names.constant(buffer)}]")
    for buffer in {p.buffer for launch in segment.launches for p in launch.parameters if isinstance(p, ByValue)}:
        writer.add(f"{value_name(buffer)} = args[1][{writer.names.constant(buffer)}]")
    writer.enter_device()
    writer.segment(segment, kernels)
    results = listed(f"{writer.names.constant(buffer)}: {tensor_name(buffer)}" for buffer in made)
    writer.add(f"return {{{results}}}")
    return writer.compile()("", None)


class _Writer:
    """Collects the lines of `launch(args)`, and the globals that they use."""

    def __init__(self, device: torch.device, size_range: SizeRange | None = None) -> None:
        self.lines: list[str] = []
        self.names = Namespace(
            device,
            **GUARD_NAMES,
            TensorMatcher=torch_calls.TensorMatcher,
            call_library=torch_calls.call_library,
            current_device=torch_calls.device_getter(),
            device_guard=torch.cuda.device,
            nvtx=torch.cuda.nvtx,
            report_phases=report_phases,
            scalar_tensor=torch_calls.scalar_tensor,
            start_driver=driver.start,
            view=torch_calls.view,
        )
        self._device, self._range = device, size_range
        self._formulas = Formulas()
        self.guards = GuardWriter(self.names, self._formulas, size_range)

    def add(self, *lines: str) -> None:
        self.lines += lines

    def compile(self) -> Callable[..., Any]:
        """Returns `launcher_for(name, begin)`.

        Each launcher has its own TensorMatcher, since equal layers may differ in `requires_grad`, for example.
        """
        # Writing the other lines may have added guards on the sizes, so those are written last.
        size_guards = self._formulas.guards(self._range.guards, "return None") if self._range else []
        lines = (*self.guards.opening, *size_guards, *self._formulas.definitions(), *self.lines)
        source = [
            "def launcher_for(name, begin):",
            f"    known = TensorMatcher({self.names.constant(self.guards.any_size)})",
            "    def launch(args):",
            *(f"        {line}" for line in lines),
            "    return launch",
        ]
        return self.names.function("launcher_for", source, "<thunder_fuser launcher>")

    def enter_device(self) -> None:
        if self._device.type == "cuda":
            index = self._device.index
            # In a forked child torch raises here, and `start_driver` has the more helpful message.
            self.add("try: active = current_device()", "except RuntimeError: start_driver(); raise")
            self.add(f"if active != {index}:", f"    with device_guard({index}): return launch(args)")
        self.add(stream_line(self._device))

    def segment(self, segment: Segment, kernels: Sequence[BoundKernel]) -> None:
        for buffer in segment.allocations:
            self.add(f"{tensor_name(buffer)} = allocate({self._metadata(buffer)})")
        if isinstance(segment, AtenSegment):
            for step in segment.steps:
                if isinstance(step, CopyBack):
                    self.add(f"{tensor_name(step.target)}.detach().copy_({tensor_name(step.source)}.detach())")
                else:
                    operands = listed([repr(step.op), self._metadata(step.result), *map(self.operand, step.operands)])
                    self.add(f"{tensor_name(step.result)} = call_library({operands})")
            return
        for launch, kernel in zip(segment.launches, kernels, strict=True):
            values = [] if is_static(launch.grid) else [self._formulas.text(launch.grid)]
            values += map(self._parameter, varying_parameters(launch))
            if self._range and self._device.type == "cpu":
                values.append(f"symbols=dict({listed(f'{name}={name}' for name in self._range.values)})")
            self.add(f"{self.names.constant(kernel)}(stream, {listed(values)})")

    def operand(self, operand: Buffer | View) -> str:
        if isinstance(operand, Buffer):
            return tensor_name(operand)
        layout = listed(map(self._formulas.text, (operand.shape, operand.strides, operand.offset)))
        return f"view({tensor_name(operand.base)}, {layout})"

    def _metadata(self, buffer: Buffer) -> str:
        text = self._formulas.text
        return f"{text(buffer.shape)}, {text(buffer.strides)}, {self.names.dtype(buffer.dtype)}"

    def report_phases(self, segment: Segment, label: str) -> None:
        for launch in segment.launches:
            if counts := listed([tensor_name(phases.buffer) for phases in launch.phases]):
                constant = self.names.constant
                self.add(f"report_phases(name + {constant(label)}, {constant(launch)}, {counts})")

    def mark_range(self, first_line: int, label: str) -> None:
        """Wraps the lines from `first_line` on in an NVTX range, named by the fusion's name and `label`."""
        if body := [f"    {line}" for line in self.lines[first_line:]]:
            push = f"nvtx.range_push(name + {self.names.constant(label)})"
            self.lines[first_line:] = [push, "try:", *body, "finally:", "    nvtx.range_pop()"]

    def _parameter(self, parameter: Parameter) -> str:
        if isinstance(parameter, ByAddress):
            return self.guards.addresses.get(parameter.buffer) or f"{tensor_name(parameter.buffer)}.data_ptr()"
        if isinstance(parameter, ByValue):
            return value_name(parameter.buffer)
        value = parameter.value
        return self.names.constant(value) if type(value) is float else self._formulas.text(value)
