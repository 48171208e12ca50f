"""The callable that a trace holds for a region: it runs the graph, and can write out any call of it as a repro."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import debug_options as compiler_options
from . import repro_output
from .codegen.kernel_plan import Segment
from .debug_options import DISABLE, DUMP, ENABLE, OptionError, Options
from .ir import Graph
from .repro import Repro, render, with_options
from .repro_inputs import Argument, Input, describe, locate, read_values
from .runtime import autotune, devices, dumps, streams
from .runtime.errors import FusionError, first_line
from .runtime.executable import Executable
from .runtime.layouts import argument_layouts, plain_arguments
from .runtime.plan import Plan
from .runtime.torch_calls import is_capturing, wait_for
from .scheduling.settings import Override
from .scheduling.target import H100
from .validation import validate
from .versions import versions

_LONGEST_COMMENT = 200
_MOST_SOURCE_LINES = 30
_address, _offset = Tensor.data_ptr, Tensor.storage_offset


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
        self._device, self._debug, self._backward = torch.device(device), debug_options, backward
        self._source_lines, self._unfused = tuple(source_lines), tuple(unfused)
        self._executable = Executable(graph, self._device, name=name)

        kinds = list(enumerate(graph.inputs))
        self._tensors = [position for position, node in kinds if node.op == "input"]
        self._scalars = [position for position, node in kinds if node.op == "scalar"]
        self._integers = [p for p in self._tensors if not graph.inputs[p].dtype.is_floating_point]
        self._only_floats = not (self._scalars or self._integers)

        # The last call: the text if one was made, or else what `_recall` needs. It holds no tensor.
        self._last: str | tuple[Any, ...] | None = None
        self._plan: Plan | None = None
        self._explained = False
        self._tuned: dict[object, Mapping[int, Override]] = {}

    def __repr__(self) -> str:
        return f"<Fusion {self.name}>"

    @property
    def segments(self) -> tuple[Segment, ...]:
        """Those of the last call, or none before the first."""
        plan = self._executable.last_plan
        return () if plan is None else plan.program.segments

    def repro(self) -> str:
        """A script that repeats the last call.

        Without `print_repros` the call read no data. So the values of an integer input are stated only if that
        tensor is still alive.
        """
        if self._last is None:
            raise RuntimeError(f"{self.name} has not been called, so the layouts of its inputs are not known yet")
        if isinstance(self._last, str):
            return self._last
        plan, *traces = self._last
        return self._render(self._record(self._recall(plan, *traces), plan.options, plan.overrides), plan.options)

    def __call__(self, *args: Any) -> list[Tensor]:
        debug = self._debug
        if debug is not None and (
            debug.print_repros or debug.save_repros or debug.validate_fusions or debug.save_repro_inputs
        ):
            with repro_output.exclusive(self._device):
                return self._call_with_debugging(args)
        executable = self._executable
        try:
            outputs = executable(*args)
        except FusionError as error:
            self._attach_repro(error, args)
            raise
        plan = executable.last_plan
        if plan is None:  # Another thread is compiling for other layouts.
            return outputs
        if plan is not self._plan:
            self._switch_to(plan)
        try:
            if self._only_floats:
                self._last = plan, [*map(_address, args)], [*map(_offset, args)]
            else:
                self._last = plan, *self._traces(args)
        except RuntimeError:  # A wrapper, such as the result of a collective, has no address of its own.
            self._last = plan, *self._traces(plain_arguments(args))
        return outputs

    def _traces(self, args: Sequence[Any]) -> tuple[Any, ...]:
        tensors = [args[position] for position in self._tensors]
        inputs = self.graph.inputs
        return (
            [*map(_address, tensors)],
            [*map(_offset, tensors)],
            [describe(inputs[position], args[position], read=False) for position in self._scalars],
            [weakref.ref(args[position]) for position in self._integers],
        )

    def _recall(
        self,
        plan: Plan,
        addresses: Sequence[int],
        offsets: Sequence[int],
        scalars: Sequence[Argument] = (),
        integers: Sequence[weakref.ref[Tensor]] = (),
    ) -> list[Argument]:
        """The arguments of the call that left these traces."""
        alive = {position: reference() for position, reference in zip(self._integers, integers, strict=True)}
        tensors: list[Argument] = []
        for position, offset in zip(self._tensors, offsets, strict=True):
            node, layout, tensor = self.graph.inputs[position], plan.layouts[position], alive.get(position)
            assert layout is not None
            values = None if tensor is None or is_capturing(self._device) else read_values(tensor)
            tensors.append(Input(node.shape, layout.strides, node.dtype, offset=offset, values=values))
        args = dict(zip(self._tensors, locate(tensors, addresses), strict=True))
        args.update(zip(self._scalars, scalars, strict=True))
        return [args[position] for position in range(len(args))]

    def _switch_to(self, plan: Plan) -> None:
        self._plan = plan
        if "segments" in plan.options.dump and self._unfused and not self._explained:
            self._explained = True
            dumps.show(self.name, "left unfused", "\n".join(self._unfused))

    def _call_with_debugging(self, args: Sequence[Any]) -> list[Tensor]:
        debug, options = self._debug, compiler_options.current()
        if debug.save_repro_inputs and not debug.save_repros:
            raise OptionError("save_repro_inputs needs a folder to save to: set save_repros too")
        args = plain_arguments(args)
        key = argument_layouts(self.graph, args, self._device), options, autotune.is_on(options)
        capturing = self._settle_earlier_work()

        described = self._describe(args, read=not capturing)
        text = self._publish(self._record(described, options, self._tuned.get(key)), options, args)
        try:
            plan = self._executable.plan_for(args)
            self._switch_to(plan)
            if plan.overrides != self._tuned.get(key, {}):
                self._tuned[key] = plan.overrides
                text = self._publish(self._record(described, options, plan.overrides), options, args)
            if capturing:
                return self._executable(*args)
            if debug.validate_fusions:
                return validate(self.graph, args, self._device, self._run_to_the_end).outputs
            return self._run_to_the_end(*args)
        except FusionError as error:
            error.repro = text
            raise

    def _run_to_the_end(self, *args: Any) -> list[Tensor]:
        outputs = self._executable(*args)
        wait_for(self._device, self.name)
        return outputs

    def _settle_earlier_work(self) -> bool:
        """Waits for the device, unless a graph is being captured. Returns whether one is."""
        try:
            capturing = is_capturing(self._device)  # After a fault even this call fails.
            if self._device.type == "cuda" and not capturing:
                torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            message = f"earlier work failed on the device before {self.name} began: {first_line(error)}"
            if self._debug.print_repros:
                streams.show(f"\nthunder_fuser: {message}. No repro above is the cause.\n")
            raise FusionError(message) from error
        return capturing

    def _publish(self, repro: Repro, options: Options, args: Sequence[Any]) -> str:
        self._last = text = self._render(repro, options)
        if self._debug.print_repros:
            streams.show("\n" + text)  # A progress bar may have left its line open.
        if folder := self._debug.save_repros:
            if self._debug.save_repro_inputs and not is_capturing(self._device):
                repro_output.save(folder, self._render(replace(repro, saved_inputs=Path()), options), args)
            else:
                repro_output.save(folder, text)
        return text

    def _attach_repro(self, error: FusionError, args: Sequence[Any]) -> None:
        # After a fault on the device nothing can be read. Arguments that do not fit the graph have no repro.
        for read in (True, False):
            with suppress(RuntimeError, ValueError, TypeError):
                options, plain = compiler_options.current(), plain_arguments(args)
                layouts = argument_layouts(self.graph, plain, self._device)
                described = self._describe(plain, read=read and not is_capturing(self._device))
                plan = self._executable.last_plan
                overrides = plan.overrides if plan is not None and plan.layouts == layouts else None
                self._last = error.repro = self._render(self._record(described, options, overrides), options)
                return

    def _describe(self, args: Sequence[Any], *, read: bool) -> list[Argument]:
        described = [describe(node, arg, read=read) for node, arg in zip(self.graph.inputs, args, strict=True)]
        return locate(described, [arg.data_ptr() if isinstance(arg, Tensor) else 0 for arg in args])

    def _record(self, args: list[Argument], options: Options, overrides: Mapping[int, Override] | None) -> Repro:
        try:
            target = devices.describe(self._device)
        except FusionError:  # The call fails with this same error, and is to carry a repro all the same.
            target = replace(H100, name="a card that could not be used")
        repro = Repro(self.graph, args=args, target=target, device=self._device.type, overrides=overrides or {})
        return with_options(repro, options)

    def _render(self, repro: Repro, options: Options) -> str:
        title = f"{self.name}, {'backward' if self._backward else 'forward'}"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            title += f", rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
        comments = [", ".join(f"{name} {version or 'none'}" for name, version in versions().items())]
        variables = zip((DUMP, ENABLE, DISABLE), (options.dump, options.enable, options.disable), strict=True)
        if settings := [f"{variable}={','.join(sorted(names))}" for variable, names in variables if names]:
            comments.append(f"Options: {' '.join(settings)}")
        sources = [f"  {_short_path(file)}:{line}: {text.strip()}" for file, line, text in self._source_lines]
        if len(sources) > _MOST_SOURCE_LINES:
            sources[_MOST_SOURCE_LINES:] = [f"  and {len(sources) - _MOST_SOURCE_LINES} more lines"]
        comments += ["Source:", *(source[:_LONGEST_COMMENT].rstrip() for source in sources)] if sources else []
        return render(repro, title, comments)


def _short_path(file: str) -> str:
    """The end of the path: enough to find the file, without the name of the user's home folder."""
    return os.path.join(*Path(file).parts[-2:]) if file else "?"
