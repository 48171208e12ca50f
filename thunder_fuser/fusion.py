"""The callable that a trace holds for a fused region. Its `__call__` is the hot path of every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .codegen.kernel_plan import Segment
from .diagnostics.call_record import CallRecorder, address_of, offset_of
from .diagnostics.debug_call import DebugCaller
from .diagnostics.repro_writer import ReproWriter
from .ir import Graph
from .runtime.errors import FusionError
from .runtime.executable import Executable
from .runtime.unwrapping import plain_arguments


class Fusion:
    """A fused region of a trace.

    `debug_options` is the compiled function's `thunder.DebugOptions`; later changes to it are seen.
    `unfused` says why neighbouring ops stayed outside, for THUNDER_FUSER_DUMP=segments.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        device: torch.device,
        *,
        debug_options: Any = None,
        backward: bool = False,
        source_lines: Sequence[tuple[str, int, str]] = (),
        unfused: Sequence[str] = (),
    ) -> None:
        self.name, self.graph = name, graph
        device = torch.device(device)
        self._debug_options = debug_options
        self._executable = Executable(graph, device, name=name, unfused=unfused)
        self._recorder = CallRecorder(graph, device)
        self._writer = ReproWriter(name, graph, device, backward, tuple(source_lines))
        self._debug_caller = DebugCaller(self._executable, self._writer, self._recorder)

    def __repr__(self) -> str:
        return f"<Fusion {self.name}>"

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The segments of the last call. There are none before the first."""
        plan = self._executable.last_plan
        return () if plan is None else plan.kernel_plan.segments

    def repro(self) -> str:
        """A script that repeats the last call.

        Without `print_repros` the call read no data. So the values of an integer input are stated only if that
        tensor is still alive.
        """
        last = self._recorder.last
        if last is None:
            raise RuntimeError(f"{self.name} has not been called, so the layouts of its inputs are not known yet")
        if isinstance(last, str):
            return last
        plan = last[0]
        return self._writer.script(self._recorder.arguments_of(last), plan.options, plan.overrides)

    def __call__(self, *args: Any) -> list[Tensor]:
        debug = self._debug_options
        if debug is not None and (
            debug.print_repros or debug.save_repros or debug.validate_fusions or debug.save_repro_inputs
        ):
            return self._debug_caller.call(args, debug)
        executable = self._executable
        try:
            outputs = executable(*args)
        except FusionError as error:
            self._debug_caller.attach_repro(error, args)
            raise
        plan, recorder = executable.last_plan, self._recorder
        if plan is None:  # Another thread is planning for other layouts.
            return outputs
        try:
            if recorder.takes_only_float_tensors:  # The most common case of `record` is inlined, to save a call.
                recorder.last = plan, [*map(address_of, args)], [*map(offset_of, args)], (), ()
            else:
                recorder.record(plan, args)
        except RuntimeError:  # A wrapper, such as the result of a collective, has no address of its own.
            recorder.record(plan, plain_arguments(args))
        return outputs
