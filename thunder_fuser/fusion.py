"""The callable that a trace holds for a fused region. Its `__call__` is the hot path of every step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler as torch_profiler

from .codegen.kernel_plan import Segment
from .debug_options import debug_entries
from .diagnostics.call_record import CallRecorder, address_of, offset_of
from .diagnostics.debug_call import DebugCaller
from .diagnostics.profile.rows import FusionCall
from .diagnostics.repro_writer import ReproWriter
from .ir import Graph
from .program.sources import Line, Provenance
from .runtime import activity
from .runtime.errors import FusionError
from .runtime.executable import Executable, LookAhead
from .runtime.flight.recorder import Begin
from .runtime.plan import Plan
from .runtime.torch_calls import profiler_range
from .runtime.unwrapping import plain_arguments

_call_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Inlined:
    """What a whole launcher needs in order to launch a fusion's kernels itself, for one set of layouts."""

    plan: Plan
    begin: Begin | None  # It notes a call in the flight record.
    noted: Sequence[int]  # The positions of the arguments that `note` takes: the scalars and the integer tensors.
    note: Callable[..., None]  # It records a call as the fusion's last, for `segments` and `repro`.
    attach_repro: Callable[[FusionError], None]  # It gives an error the repro of that last call.


class Fusion:
    """A fused region of a trace.

    `debug_options` is the compiled function's `thunder.DebugOptions`; later changes to it are seen.
    `source_lines` are for a fusion that has no `provenance`.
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
        source_lines: Sequence[Line] = (),
        provenance: Provenance | None = None,
        unfused: Sequence[str] = (),
        look_ahead: LookAhead | None = None,
    ) -> None:
        self.name, self._graph = name, graph
        device = torch.device(device)
        self._debug_options = debug_options
        self._provenance = provenance or Provenance(source_lines)
        self._writer = ReproWriter(name, graph, device, backward, self._provenance.lines)
        self._executable = Executable(
            graph, device, name=name, unfused=unfused, describe=self._writer.description, look_ahead=look_ahead
        )
        self._recorder = CallRecorder(graph, device)
        self._debug_caller = DebugCaller(self._executable, self._writer, self._recorder, self._provenance)

    def __repr__(self) -> str:
        return f"<Fusion {self.name}>"

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The segments of the last call. There are none before the first."""
        return self._last_segments()()

    def _last_segments(self) -> Callable[[], tuple[Segment, ...]]:
        """A function that gives them. Working them out may take time, which a profiled step must not spend."""
        last = self._recorder.last
        plan = last[0] if isinstance(last, tuple) else self._executable.last_plan
        return lambda: () if plan is None else plan.kernel_plan.segments

    def _executable_at(self, sizes: tuple[int, ...]) -> Executable:
        """For `Lookahead`. Only a resizable fusion has any sizes."""
        return self._executable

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

    def inlined(self, args: Sequence[Any]) -> Inlined | None:
        """None unless a call with these arguments does nothing but allocate and launch."""
        named, recorder = self._executable.named_plan_for(args), self._recorder
        if not named.plan.only_launches:
            return None
        return Inlined(
            named.plan, named.begin, recorder.changing, recorder.repeater(named.plan, args), self._attach_last_repro
        )

    def _attach_last_repro(self, error: FusionError) -> None:
        if not isinstance(last := self._recorder.last, tuple):
            return
        for read in (True, False):  # After a fault on the device, reading fails too.
            with suppress(RuntimeError):
                described = self._recorder.arguments_of(last, read=read)
                self._recorder.last = error.repro = self._writer.script(described, last[0].options, last[0].overrides)
                return

    def __call__(self, *args: Any) -> list[Tensor]:
        if not torch_profiler._is_profiler_enabled:
            return self._run(args)
        label, observed = f"thunder_fuser::{self._writer.subject}", activity.observed
        if observed:
            label += f" {next(_call_numbers)}"
        with profiler_range(label):
            outputs = self._run(args)
        if observed:
            observed.calls[label] = FusionCall(self._last_segments(), self._writer.device, self._provenance)
        return outputs

    def _run(self, args: Sequence[Any]) -> list[Tensor]:
        if (debug := debug_entries(self._debug_options)) is not None:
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
            # This repeats the first case of `CallRecorder.record`, which saves a Python call on the hottest path.
            if recorder.takes_only_float_tensors:
                recorder.last = plan, [*map(address_of, args)], [*map(offset_of, args)], (), ()
            else:
                recorder.record(plan, args)
        except RuntimeError:  # A wrapper, such as the result of a collective, has no address of its own.
            recorder.record(plan, plain_arguments(args))
        return outputs
