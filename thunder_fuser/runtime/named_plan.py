"""One fusion's use of a shared plan: its own launcher, and its own name in errors, dumps and profiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..codegen.kernel_plan import View
from ..debug_options import Options
from . import debugger, dumps, timing, torch_calls
from .errors import FusionError
from .flight.recorder import Begin
from .launcher import Launcher
from .layouts import argument_layouts
from .plan import Plan
from .unwrapping import needs_copy, plain_arguments


def is_watched(options: Options) -> bool:
    """Whether something has to happen before each launch."""
    return bool(options.dump & {"launch_params", "perf"}) or "wait_debugger" in options.enable


class NamedPlan:
    """A plan under a fusion's name. `launch` is the fast way to call it, and `run` accepts every valid argument."""

    def __init__(self, name: str, plan: Plan, begin: Begin | None = None) -> None:
        self.name, self.plan, self.begin = name, plan, begin
        self._bare_launch = plan.launcher_for(name, begin)
        self.launch: Launcher = self._watched_launch if is_watched(plan.options) else self._bare_launch

    def run(self, args: Sequence[Any]) -> list[Tensor]:
        """Unwraps or copies the arguments if the launcher refuses them. Other layouts than the plan's are an error."""
        if (outputs := self.launch(args)) is not None:
            return outputs
        plain, kernel_plan = self.plan.checked_arguments(args), self.plan.kernel_plan
        if (outputs := self.launch(plain)) is None:
            raise FusionError(f"the arguments of {self.name} changed while it was being launched")
        copied = {b: arg for b, arg in zip(kernel_plan.arguments, args, strict=True) if needs_copy(arg)}
        # The kernels worked on copies of these, but updates and views belong to the originals.
        for position in self.plan.updated:
            if kernel_plan.arguments[position] in copied:
                args[position].detach().copy_(plain[position])
        for position, output in enumerate(kernel_plan.outputs):
            if isinstance(output, View) and output.base in copied:
                outputs[position] = torch_calls.view(copied[output.base], output.shape, output.strides, output.offset)
            elif not isinstance(output, View) and output in copied:
                outputs[position] = copied[output]
        return outputs

    def _watched_launch(self, args: Sequence[Any]) -> list[Tensor] | None:
        """The launcher, after the dumps and the wait that come before each call."""
        plan, options = self.plan, self.plan.options
        # These two checks stand in for the launcher's guards, so that a call which it would refuse prints nothing.
        if not all(arg is given for arg, given in zip(plain_arguments(args), args, strict=True)):
            return None
        if argument_layouts(plan.graph, args, plan.device) != plan.layouts:
            return None
        if "wait_debugger" in options.enable:
            debugger.wait_once()
        if "launch_params" in options.dump:
            dumps.show(self.name, "launch_params", dumps.format_launches(plan.kernel_plan))
        if "perf" in options.dump:
            is_capturing = torch_calls.is_capturing(plan.device)
            report = "not timed under graph capture" if is_capturing else timing.format_times(plan.time_segments(args))
            dumps.show(self.name, "perf" if plan.device.type == "cuda" else "perf, in the emulator", report)
        return self._bare_launch(args)
