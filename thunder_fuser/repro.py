"""A graph and its arguments as a script, and what such a script calls when it runs.

Scripts of every format must run on all later releases. So the names in `__all__`, their parameters, and the ops of
GraphBuilder may gain options with defaults, but may never lose or change one. tests/tools/samples holds them to it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from . import debug_options
from .codegen.kernel_plan import KernelPlan
from .compiler import ScheduleError, compile_graph
from .ir import OPS, Graph, GraphBuilder, Kind, Node
from .ir.graph import Number, ancestors
from .ir.printer import format_graph, literal
from .reference import Reference
from .repro_inputs import Argument, CpuScalar, Draw, Input, layouts_of, load_tensors, make_arguments
from .repro_text import enclose, inert
from .runtime import devices, nvrtc
from .runtime.errors import FusionError, SetupError
from .runtime.executable import Executable, settings_of
from .scheduling.settings import Override
from .scheduling.target import Target
from .validation import MismatchError, validate

__all__ = ["CpuScalar", "GraphBuilder", "Input", "Repro", "Target"]

FORMAT = 1

# Normal values first, then ones within the domains of log, sqrt and atanh, and then within that of acosh.
_INTERVALS = (None, (0.05, 0.95), (1.1, 3.0))


@dataclass(frozen=True)
class Repro:
    """One call of a fusion. `device` is "cuda", or "cpu" for a call that ran in the emulator."""

    graph: Graph
    _: KW_ONLY
    format: int = FORMAT
    args: Sequence[Argument]
    target: Target
    device: str = "cuda"
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    overrides: Mapping[int, Override] = field(default_factory=dict)
    saved_inputs: Path | None = None

    def __new__(cls, *args: object, format: int = FORMAT, **settings: object) -> Repro:
        # Ahead of __init__, which would stumble over the keywords that a later format adds.
        if format > FORMAT:
            raise ValueError(f"this repro has format {format}, and this thunder_fuser reads up to {FORMAT}; upgrade it")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if len(self.args) != len(self.graph.inputs):
            raise ValueError(f"the graph has {len(self.graph.inputs)} inputs, but `args` has {len(self.args)}")

    def check(self) -> None:
        """Builds and runs the kernels. Raises MismatchError if the results are wrong, or FusionError."""
        with in_force(self):
            executable, device = build(self)
            for args in _trial_arguments(self, device):
                validated = validate(self.graph, args, device, executable)
                if validated.excused:
                    print(f"Excused {validated.excused} elements that lie at the edge of a domain or at a pole.")
                # NaN matches NaN whatever the kernel computed, so go on to data that gives none.
                if not validated.nans:
                    break

    def main(self) -> None:
        """`check`, with its verdict as a line of output and the exit status."""
        try:
            self.check()
        except MismatchError as error:
            sys.exit(f"MISMATCH: {error}")
        print("PASS: the results match the float64 reference")


def in_force(repro: Repro) -> AbstractContextManager[None]:
    """The recorded options, on top of those of this process."""
    emulator = ["emulator"] if _emulation_reason(repro) else []
    return debug_options.options(enable=[*repro.enable, *emulator], disable=repro.disable)


def build(repro: Repro, *, quiet: bool = False) -> tuple[Executable, torch.device]:
    """The fusion, on the device that comes closest to the recorded one. It says so if that is another."""
    target, overrides, notice = repro.target, repro.overrides, None
    if reason := _emulation_reason(repro):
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
    if overrides and (misfit := _misfit(repro)):
        notices.append(f"Using the default schedule, since the recorded one does not fit this release: {misfit}")
        overrides = {}
    for notice in [] if quiet else notices:
        print(inert(notice), flush=True)
    return Executable(repro.graph, device, target=target, overrides=overrides), device


def _usable_card(device: torch.device) -> Target:
    if nvrtc.version() is None:
        raise SetupError("NVRTC was not found. Install a CUDA build of torch, or set THUNDER_FUSER_ENABLE=emulator.")
    try:
        return devices.describe(device)
    except FusionError as error:  # The driver or the card will not do.
        raise SetupError(str(error)) from error


def program_of(repro: Repro) -> KernelPlan:
    """What the compiler makes of the repro for the recorded card. It needs no GPU, and allocates no tensor."""
    with debug_options.options(disable=repro.disable):
        settings = settings_of(debug_options.current(), repro.overrides)
    return compile_graph(repro.graph, layouts_of(repro.graph, repro.args, repro.device), repro.target, settings)


def _misfit(repro: Repro) -> ScheduleError | None:
    """Schedules, unlike the format, may change from one release to the next."""
    try:
        program_of(repro)
    except ScheduleError as error:
        return error
    return None


def _emulation_reason(repro: Repro) -> str | None:
    if repro.device == "cpu":
        return "it was recorded there"
    if not torch.cuda.is_available():
        return "there is no GPU"
    return "the emulator is enabled" if "emulator" in debug_options.current().enable else None


def arguments(repro: Repro, device: torch.device) -> list[Tensor | Number]:
    """The arguments that `check` tries first."""
    return next(_trial_arguments(repro, device))


def _trial_arguments(repro: Repro, device: torch.device) -> Iterator[list[Tensor | Number]]:
    described = list(repro.args)
    if device.type != repro.device:
        # The emulator would take a CPU scalar for one on its device, and build another kernel.
        described = [arg.value if isinstance(arg, CpuScalar) else arg for arg in described]
    if repro.saved_inputs:
        yield make_arguments(described, device, data=load_tensors(Path(repro.saved_inputs), described))
        return
    lookups = _lookups_in_doubt(repro)
    tried = False
    for interval in _INTERVALS:
        for narrow in (list, _not_negative, _smallest):
            args = make_arguments(described, device, Draw(interval, narrow))
            if _in_range(repro.graph, lookups, args, device):
                tried = True
                yield args
                break
    if not tried:
        print("No random data keeps the indices in range; save_repro_inputs would record the real data.", flush=True)
        yield make_arguments(described, device)


def _not_negative(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(max(first, 0), last) for first, last in runs if last >= 0] or runs


def _smallest(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(0, 0)] if (first := _not_negative(runs)[0][0]) <= 1 else [(first, first)]


def _lookups_in_doubt(repro: Repro) -> list[Node]:
    """The take and gather nodes whose index random data may put out of range although the real data did not.

    An index that follows from the recorded values of one input is not among them: if that is out of range, so
    was the real one, and the repro should show it.
    """
    tensors = {node: arg for node, arg in zip(repro.graph.inputs, repro.args, strict=True) if isinstance(arg, Input)}
    in_doubt = []
    for node in repro.graph.nodes:
        if OPS[node.op].kind is Kind.INDIRECT:
            history = ancestors([node.args[1]])
            sources = [tensors[source] for source in history if source in tensors]
            mixes = any(OPS[step.op].kind is Kind.REDUCTION or step.op == "iota" for step in history)
            if len(sources) + mixes > 1 or any(source.values is None for source in sources):
                in_doubt.append(node)
    return in_doubt


def _in_range(graph: Graph, lookups: list[Node], args: list[Tensor | Number], device: torch.device) -> bool:
    indices = tuple(node.args[1] for node in lookups)
    part = Graph(tuple(ancestors([*graph.inputs, *indices])), graph.inputs, indices)
    return all(
        ((index >= 0) & (index.long() < node.args[0].shape[node.attrs["axis"]])).all()
        for node, index in zip(lookups, Reference(part, args, device).native(), strict=True)
    )


def render(repro: Repro, title: str, comments: Sequence[str]) -> str:
    """The script. Saved inputs are looked for beside it, under its own name with the suffix .npz."""
    names = sorted({"GraphBuilder", "Repro", "Target"} | {type(arg).__name__ for arg in repro.args} & set(__all__))
    settings = [
        f"{name}={value!r}"
        for name, value in (
            ("device", repro.device),
            ("enable", sorted(repro.enable)),
            ("disable", sorted(repro.disable)),
            ("overrides", {position: dict(override) for position, override in sorted(repro.overrides.items())}),
        )
        if value
    ]
    if repro.saved_inputs:
        settings.append('saved_inputs=Path(__file__).with_suffix(".npz")')
    body = [
        *(f"# {comment}" for comment in comments),
        *(["from pathlib import Path"] if repro.saved_inputs else []),
        "import torch",
        f"from thunder_fuser.repro import {', '.join(names)}",
        "",
        *format_graph(repro.graph).splitlines(),
        "",
        "repro = Repro(",
        "    graph,",
        f"    format={FORMAT},",
        "    args=[",
        *(f"        {literal(arg)}," for arg in repro.args),
        "    ],",
        *_target_lines(repro.target),
        *(f"    {setting}," for setting in settings),
        ")",
        "",
        "def test_repro():",
        "    repro.check()",
        "",
        'if __name__ == "__main__":',
        "    repro.main()",
    ]
    return enclose(title, map(inert, body))


def _target_lines(target: Target) -> list[str]:
    name, *numbers = (
        f"{entry.name}={value!r}" for entry in fields(target) if (value := getattr(target, entry.name)) != entry.default
    )
    first, rest = ", ".join([name, *numbers[:2]]), ", ".join(numbers[2:])
    return [f"    target=Target({first},", f"                  {rest}),"]


def with_options(repro: Repro, options: debug_options.Options) -> Repro:
    """`repro` with those of `options` that a later run needs in order to build the same kernels."""
    # `device` stands for the emulator and `overrides` for autotuning, and nobody may be there to attach a debugger.
    enable = options.enable - {"emulator", "autotune", "wait_debugger"}
    return replace(repro, enable=sorted(enable), disable=sorted(options.disable))
