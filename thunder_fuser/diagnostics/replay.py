"""Builds and runs the call that a repro describes, on the recorded card or as near to it as this machine allows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from .. import debug_options
from ..codegen.kernel_plan import KernelPlan
from ..compiler import ScheduleError, compile_graph
from ..program.sources import Provenance
from ..runtime import devices
from ..runtime.cuda import nvrtc
from ..runtime.errors import FusionError, SetupError
from ..runtime.executable import Executable
from ..runtime.planner import settings_of
from ..scheduling.size_ranges import SizeRange
from ..scheduling.target import Target
from .arguments import layouts_of
from .call_spec import CallSpec
from .nan_check import checked
from .script_text import inert
from .trial_inputs import trial_arguments
from .validation import validate


def check(call: CallSpec) -> None:
    """Runs the call, and raises MismatchError unless its results match the reference."""
    with in_force(call):
        executable, device = build(call)
        run: Callable[..., list[Tensor]] = executable
        if call.check_nans:
            run = partial(checked, "the fusion", call.graph, Provenance(), device, executable)
        for args in trial_arguments(call, device):
            validated = validate(call.graph, args, device, run)
            if validated.excused:
                print(f"Excused {validated.excused} elements that lie at the edge of a domain or at a pole.")
            if validated.unchecked:
                print(f"Left out {validated.unchecked} elements that depend on which value an unordered scatter kept.")
            # NaN matches NaN whatever the kernel computed, so go on to data that gives none.
            if not validated.nans:
                break


def in_force(call: CallSpec) -> AbstractContextManager[None]:
    """A context that adds the recorded options to those of this process."""
    emulator = ["emulator"] if _emulation_reason(call) else []
    return debug_options.options(enable=[*call.enable, *emulator], disable=call.disable)


def build(call: CallSpec, *, quiet: bool = False) -> tuple[Executable, torch.device]:
    """An executable on the nearest device to the recorded one. Unless `quiet`, it prints what it had to change."""
    target, overrides, notice = call.target, call.overrides, None
    if reason := _emulation_reason(call):
        device = torch.device("cpu")
        notice = f"Running in the emulator, scheduled for {target.name}, since {reason}."
    else:
        device = torch.device("cuda", torch.cuda.current_device())
        here = _usable_card(device)
        if here.max_cluster < target.max_cluster or here.shared_per_block < target.shared_per_block:
            notice = f"Scheduling for this {here.name}, since it cannot run kernels made for {target.name}. "
            notice += "THUNDER_FUSER_ENABLE=emulator runs those."
            target, overrides = here, {}
    notices = [notice] if notice else []
    if overrides and (error := _override_error(call)):
        notices.append(f"Using the default schedule, since the recorded one does not fit this release: {error}")
        overrides = {}
    if not quiet:
        for notice in notices:
            print(inert(notice), flush=True)
    return Executable(call.graph, device, target=target, overrides=overrides), device


def _usable_card(device: torch.device) -> Target:
    if nvrtc.version() is None:
        raise SetupError("NVRTC was not found. Install a CUDA build of torch, or set THUNDER_FUSER_ENABLE=emulator.")
    try:
        return devices.describe(device)
    except FusionError as error:  # The driver or the card is unusable, which is not the repro's fault.
        raise SetupError(str(error)) from error


def kernel_plan_of(call: CallSpec) -> KernelPlan:
    """What the compiler makes of the repro for the recorded card. It needs no GPU, and allocates no tensor."""
    with debug_options.options(disable=call.disable):
        settings = settings_of(debug_options.current(), call.overrides)
    layouts = layouts_of(call.graph, call.args, call.device)
    if call.graph.template is None:
        return compile_graph(call.graph, layouts, call.target, settings)
    sizes = SizeRange(call.graph, layouts)
    return compile_graph(sizes.symbolic_graph(), sizes.layouts, call.target, settings).at(sizes.values)


def _override_error(call: CallSpec) -> ScheduleError | None:
    """Why the recorded overrides are invalid, if they are. Unlike the format, schedules may change between releases."""
    try:
        kernel_plan_of(call)
    except ScheduleError as error:
        return error
    return None


def _emulation_reason(call: CallSpec) -> str | None:
    if call.device == "cpu":
        return "it was recorded there"
    if not torch.cuda.is_available():
        return "there is no GPU"
    return "the emulator is enabled" if "emulator" in debug_options.current().enable else None
