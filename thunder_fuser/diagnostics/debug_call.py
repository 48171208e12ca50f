"""Runs a fusion under the entries of `DebugOptions`, and attaches a repro to the error of a call that failed."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..debug_options import OptionError, Options, current
from ..program.sources import Provenance
from ..runtime import streams
from ..runtime.atomic_files import atomically
from ..runtime.errors import FusionError, first_line
from ..runtime.executable import Executable
from ..runtime.layouts import Layouts, argument_layouts
from ..runtime.torch_calls import is_capturing, wait_for
from ..runtime.unwrapping import plain_arguments
from ..scheduling.settings import Overrides
from .arguments import Argument, describe_all
from .call_record import CallRecorder
from .nan_check import NanError, checked
from .repro_writer import ReproWriter
from .saved_inputs import save_tensors
from .script_files import file_name
from .validation import validate

# A device's lock is held from printing a repro until its kernels finish. Otherwise the last repro in the log of a
# crash could be another thread's.
_device_locks: dict[torch.device, threading.RLock] = {}


class DebugCaller:
    """The slow ways of calling one fusion. Each leaves the call's script with `recorder`."""

    def __init__(
        self, executable: Executable, writer: ReproWriter, recorder: CallRecorder, provenance: Provenance
    ) -> None:
        self._provenance = provenance
        self._executable, self._writer, self._recorder = executable, writer, recorder
        self._graph, self._device = writer.graph, writer.device
        # A repro is printed before planning, so it states the overrides that the previous such call ended up with.
        self._known_overrides: dict[tuple[Layouts, Options], Overrides] = {}

    def call(self, args: Sequence[Any], debug: Any) -> list[Tensor]:
        """Prints or saves the repro first, since the process may not survive the call."""
        if debug.save_repro_inputs and not debug.save_repros:
            raise OptionError("save_repro_inputs needs a folder to save to: set save_repros too")
        with _device_locks.setdefault(self._device, threading.RLock()):
            return self._call(plain_arguments(args), debug, current())

    def attach_repro(self, error: FusionError, args: Sequence[Any]) -> None:
        """Sets `error.repro`, unless the arguments do not fit the graph."""
        for read in (True, False):  # After a fault on the device, reading the integer tensors fails too.
            with suppress(RuntimeError, ValueError, TypeError):
                options, plain = current(), plain_arguments(args)
                layouts = argument_layouts(self._graph, plain, self._device)
                described = describe_all(self._graph, plain, read=read and not is_capturing(self._device))
                plan = self._executable.last_plan
                overrides = plan.overrides if plan is not None and plan.layouts == layouts else {}
                self._recorder.last = error.repro = self._writer.script(described, options, overrides)
                return

    def _call(self, args: Sequence[Any], debug: Any, options: Options) -> list[Tensor]:
        key = argument_layouts(self._graph, args, self._device), options
        capturing = self._wait_for_earlier_work(debug)
        described = describe_all(self._graph, args, read=not capturing)
        expected_overrides = self._known_overrides.get(key, {})
        script = self._publish(args, described, options, expected_overrides, debug)
        try:
            plan = self._executable.plan_for(args)
            if plan.overrides != expected_overrides:  # Autotuning or a register spill changed a schedule.
                self._known_overrides[key] = plan.overrides
                script = self._publish(args, described, options, plan.overrides, debug)
            if capturing:
                return self._executable(*args)
            run: Callable[..., list[Tensor]] = self._run_and_wait
            if debug.check_nans:
                run = partial(checked, f"{self._writer.subject},", self._graph, self._provenance, self._device, run)
            return validate(self._graph, args, self._device, run).outputs if debug.validate_fusions else run(*args)
        except FusionError as error:
            error.repro = script
            if isinstance(error, NanError):
                inputs, error.inputs = error.inputs, ()  # An error that is kept must not hold on to tensors.
                if debug.save_repros:
                    text = self._writer.script(described, options, plan.overrides, saved_inputs=Path(), check_nans=True)
                    if path := _save(debug.save_repros, text, inputs):
                        error.args = (f"{error.args[0]}\nIts repro with the real inputs is {path}",)
            raise

    def _run_and_wait(self, *args: Any) -> list[Tensor]:
        outputs = self._executable(*args)
        wait_for(self._device, self._writer.name)
        return outputs

    def _wait_for_earlier_work(self, debug: Any) -> bool:
        """Waits for the device, unless a CUDA graph is being captured. Returns whether one is."""
        try:
            capturing = is_capturing(self._device)  # After a fault even this call fails.
            if self._device.type == "cuda" and not capturing:
                torch.cuda.synchronize(self._device)
        except RuntimeError as error:
            message = f"earlier work failed on the device before {self._writer.name} began: {first_line(error)}"
            if debug.print_repros:
                streams.show(f"\nthunder_fuser: {message}. No repro above is the cause.\n")
            raise FusionError(message) from error
        return capturing

    def _publish(
        self,
        args: Sequence[Any],
        described: Sequence[Argument],
        options: Options,
        overrides: Overrides,
        debug: Any,
    ) -> str:
        self._recorder.last = script = self._writer.script(described, options, overrides)
        if debug.print_repros:
            streams.show("\n" + script)  # A progress bar may have left its line open.
        if folder := debug.save_repros:
            if debug.save_repro_inputs and not is_capturing(self._device):
                _save(folder, self._writer.script(described, options, overrides, saved_inputs=Path()), args)
            else:
                _save(folder, script)
        return script


def _save(folder: str | os.PathLike[str], text: str, args: Sequence[Any] | None = None) -> Path | None:
    """Writes the script, and the tensors if `args` is given. They replace those of this fusion's previous call."""
    path = Path(folder).expanduser() / file_name(text, by_rank=args is not None)
    try:
        if args is not None:
            save_tensors(path.with_suffix(".npz"), args)
        with atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        problem = f"save_repros cannot write to {os.fspath(folder)!r}"
        # A wrong folder shows at the first call, but a disk may fill up hours into a job.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, f"{problem}: {error.strerror}") from error
        streams.warn_once(problem, error)
        return None
    return path
