"""A compiled program, ready to run on arguments of one set of layouts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import KernelPlan, View
from ..debug_options import Options
from ..ir.graph import Graph
from ..scheduling.settings import Override
from ..scheduling.target import Target
from . import debugger, devices, dumps, kernels, timing, torch_calls
from .cuda import driver
from .errors import FusionError
from .launcher import Launcher, build_launcher
from .layouts import Layouts, argument_layouts, updated_positions
from .unwrapping import needs_copy, plain_arguments


class Plan:
    def __init__(
        self,
        name: str,
        graph: Graph,
        layouts: Layouts,
        program: KernelPlan,
        device: torch.device,
        target: Target,
        options: Options,
        overrides: Mapping[int, Override],
    ) -> None:
        self.name = name
        self.graph = graph
        self.layouts = layouts
        self.program = program
        self.device = device
        self.target = target
        self.options = options
        self.overrides = overrides
        self._updated = updated_positions(graph)
        dumps.before_compiling(name, program, options)
        self.kernels = kernels.load(program.segments, device, target, options)
        dumps.machine_code(name, program, devices.machine(device, target).arch, options)
        nvtx_name = name if _records_nvtx(options) else None
        self._bare_launch = build_launcher(program, layouts, self._updated, self.kernels, device, nvtx_name)
        is_watched = options.dump & {"launch_params", "perf"} or "wait_debugger" in options.enable
        self.launch: Launcher = self._watched_launch if is_watched else self._bare_launch

    def run(self, args: Sequence[Any]) -> list[Tensor]:
        """Arguments that this plan was not made for are an error."""
        if (outputs := self.launch(args)) is not None:
            return outputs
        plain = self._checked(args)
        if (outputs := self.launch(plain)) is None:
            raise FusionError(f"the arguments of {self.name} changed while it was being launched")
        copied = {b: arg for b, arg in zip(self.program.arguments, args, strict=True) if needs_copy(arg)}
        # The kernels worked on copies of these, but updates and views belong to the originals.
        for position in self._updated:
            if self.program.arguments[position] in copied:
                args[position].detach().copy_(plain[position])
        for position, output in enumerate(self.program.outputs):
            if isinstance(output, View) and output.base in copied:
                outputs[position] = torch_calls.view(copied[output.base], output.shape, output.strides, output.offset)
            elif not isinstance(output, View) and output in copied:
                outputs[position] = copied[output]
        return outputs

    def time_segments(self, args: Sequence[Any]) -> list[timing.SegmentTime]:
        """Times each segment by itself. No argument is changed."""
        bench = timing.Bench(self.program, self.layouts, self._checked(args), self._updated, self.device)
        times = []
        for segment, launches in zip(self.program.segments, self.kernels, strict=True):
            times.append(timing.SegmentTime(segment.scheduler, bench.time(segment, launches), segment.bytes_moved))
            bench.advance(segment, launches)
        return times

    def _checked(self, args: Sequence[Any]) -> list[Any]:
        if self.device.type == "cuda":
            driver.start()
        plain = plain_arguments(args)
        found = argument_layouts(self.graph, plain, self.device)
        for position, (layout, planned) in enumerate(zip(found, self.layouts, strict=True)):
            if layout != planned:
                raise FusionError(f"argument {position} is laid out as {layout}, but this plan is for {planned}")
        return plain

    def _watched_launch(self, args: Sequence[Any]) -> list[Tensor] | None:
        if not all(arg is given for arg, given in zip(plain_arguments(args), args, strict=True)):
            return None
        if argument_layouts(self.graph, args, self.device) != self.layouts:
            return None
        if "wait_debugger" in self.options.enable:
            debugger.wait_once()
        if "launch_params" in self.options.dump:
            dumps.show(self.name, "launch_params", dumps.format_launches(self.program))
        if "perf" in self.options.dump:
            is_capturing = torch_calls.is_capturing(self.device)
            report = "not timed under graph capture" if is_capturing else timing.format_times(self.time_segments(args))
            dumps.show(self.name, "perf" if self.device.type == "cuda" else "perf, in the emulator", report)
        return self._bare_launch(args)


def _records_nvtx(options: Options) -> bool:
    """A profiler attaches to NVTX through this variable; with none attached, ranges would only cost time."""
    is_profiled = bool(os.environ.get("NVTX_INJECTION64_PATH")) and torch.version.cuda is not None
    return is_profiled and "nvtx" not in options.disable
