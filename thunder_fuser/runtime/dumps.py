"""The reports of THUNDER_FUSER_DUMP. They go to standard output, each in one write."""

from __future__ import annotations

import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator

from ..codegen.kernel_plan import KernelPlan, KernelSegment
from ..debug_options import Options
from . import streams
from .atomic_files import atomically
from .cuda import nvrtc
from .cuda.toolkit import find_tool
from .kernels import Build, source_file

_SEGMENT_TEXTS: dict[str, Callable[[KernelSegment], str]] = {
    "schedule": lambda segment: "\n  why: ".join(
        [", ".join(f"{field}={value!r}" for field, value in segment.schedule.items()), *segment.reasons]
    ),
    "fusion_ir": lambda segment: segment.fusion_ir(),
    "kernel_ir": lambda segment: segment.kernel_ir(),
    "cuda_kernel": lambda segment: segment.cuda_source,
    "cuda_to_file": lambda segment: _write_source(segment.cuda_source),
}


def show(subject: str, kind: str, text: str) -> None:
    streams.show(f"=== {subject}: {kind} ===\n{text.rstrip()}\n")


def before_compiling(name: str, kernel_plan: KernelPlan, options: Options) -> None:
    """The dumps that need no machine code. They matter most if NVRTC fails, so they come before its error."""
    if "segments" in options.dump:
        show(name, "segments", format_segments(kernel_plan))
    for subject, segment in _kernel_segments(name, kernel_plan):
        for kind, text_of in _SEGMENT_TEXTS.items():
            if kind in options.dump:
                show(subject, kind, text_of(segment))


def after_compiling(name: str, kernel_plan: KernelPlan, arch: int, options: Options) -> None:
    """The dumps and warnings that need NVRTC's output. They work in the emulator too."""
    warns = "warn_register_spill" in options.enable
    if not (warns or options.dump & {"ptx", "sass", "ptxas_verbose"}):
        return
    for subject, segment in _kernel_segments(name, kernel_plan):
        compiled = Build.of(segment.cuda_source, arch, options).with_nvrtc(options)
        if warns:
            _warn_about_spills(compiled)
        if "ptx" in options.dump:
            show(subject, "ptx", compiled.ptx)
        if "ptxas_verbose" in options.dump:
            show(subject, "ptxas_verbose", compiled.log)
        if "sass" in options.dump:
            show(subject, "sass", disassemble(compiled.cubin))


def format_segments(kernel_plan: KernelPlan) -> str:
    lines = []
    for position, segment in enumerate(kernel_plan.segments):
        heading = f"segment {position}: {segment.scheduler}, {segment.bytes_moved:,} bytes: "
        if isinstance(segment, KernelSegment):
            lines.append(heading + ", ".join(launch.kernel for launch in segment.launches))
            lines += [f"  refused: {reason}" for reason in segment.refusals]
        else:
            lines.append(heading + segment.description)
    return "\n".join(lines) or "no segments"


def format_launches(kernel_plan: KernelPlan) -> str:
    lines = [
        f"segment {position}: {launch.kernel} grid={launch.grid} block={launch.block} cluster={launch.cluster} "
        f"shared_bytes={launch.shared_bytes}"
        for position, segment in enumerate(kernel_plan.segments)
        for launch in segment.launches
    ]
    return "\n".join(lines) or "no launches"


def disassemble(cubin: bytes) -> str:
    """The machine code, or why it cannot be shown."""
    program = find_tool("nvdisasm")
    if program is None:
        return "nvdisasm was not found. It comes with triton and with the CUDA toolkit; install either."
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        result = subprocess.run([program, "--print-code", file.name], capture_output=True, text=True, errors="replace")
    return f"{program} failed: {result.stderr}" if result.returncode else result.stdout


def _kernel_segments(name: str, kernel_plan: KernelPlan) -> Iterator[tuple[str, KernelSegment]]:
    for position, segment in enumerate(kernel_plan.segments):
        if isinstance(segment, KernelSegment):
            yield f"{name} segment {position} ({segment.scheduler})", segment


def _warn_about_spills(compiled: nvrtc.Compiled) -> None:
    for name, used in compiled.kernels.items():
        if used.spill_bytes:
            warnings.warn(
                f"kernel {name} spills registers: {used.spill_bytes} bytes of stores and loads, "
                f"with {used.registers} registers a thread",
                stacklevel=2,
            )


def _write_source(source: str) -> str:
    path = source_file(source)
    try:
        with atomically(path) as file:  # Other ranks may be writing the same file.
            file.write(source.encode())
    except OSError as error:
        streams.warn_once(f"cuda_to_file cannot write to {path.parent}", error)
        return "not written"
    return str(path)
