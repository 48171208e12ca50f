"""Says what is installed, what is missing and how to get it."""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import debug_options
from ..diagnostics.versions import installed, versions
from ..ir import GraphBuilder
from ..runtime.cuda.toolkit import find_tool
from ..runtime.executable import Executable
from . import display

_TOOLKIT = "It comes with the CUDA toolkit; put its bin folder on PATH."


@dataclass(frozen=True)
class Finding:
    name: str
    found: str | None
    remedy: str = ""
    needed: bool = False  # Whether the lack of it keeps fusions from running on this machine.


def _findings() -> Iterator[Finding]:
    known, has_gpu = versions(), torch.cuda.is_available()
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("thunder_fuser", known["thunder_fuser"])
    yield Finding("Thunder", known["Thunder"], "pip install lightning-thunder==0.2.6", True)
    yield Finding("torch", known["torch"])
    yield Finding("cuda-bindings", installed("cuda-bindings"), "pip install cuda-bindings", has_gpu)
    yield Finding("NVRTC", known["NVRTC"], "It comes with a CUDA build of torch; install one.", has_gpu)
    yield Finding("driver", known["driver"], "Install NVIDIA's driver; in a container, pass the GPU in.", has_gpu)
    for index in range(torch.cuda.device_count() if has_gpu else 0):
        major, minor = torch.cuda.get_device_capability(index)
        yield Finding(f"GPU {index}", f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}")
    if not has_gpu:
        cause = "torch sees none" if torch.version.cuda else "this torch was built without CUDA"
        yield Finding("GPU", None, f"{cause}. Repros still run, in the emulator.")
    yield Finding("compute-sanitizer", find_tool("compute-sanitizer"), f"Only for `run --sanitize`. {_TOOLKIT}")
    yield Finding("ncu", find_tool("ncu"), f"Only for profiling. {_TOOLKIT}")
    yield (options := _options())
    if known["Thunder"] and options.found:
        yield from _changes_to_thunder()
    if options.found:
        if has_gpu:
            yield _try_a_kernel("a kernel on the GPU", torch.device("cuda", torch.cuda.current_device()), True)
        with debug_options.options(enable="emulator"):
            yield _try_a_kernel("a kernel in the emulator", torch.device("cpu"), not has_gpu)


def _changes_to_thunder() -> Iterator[Finding]:
    """The patches of Thunder, with one row for all those in the same state."""
    try:
        import thunder.dynamo
        import thunder.transforms.cudagraph  # noqa: F401 (some patches wait for these modules)

        from ..executor import REGISTRY
    except Exception as error:
        yield Finding("patches", None, f"Thunder or the executor cannot be imported: {error!r}", True)
        return
    names: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for change in REGISTRY.changes():
        names[change.state, change.essential and change.has_failed].append(change.name)
    for (state, is_fatal), group in names.items():
        text = f"{state}: {', '.join(group)}"
        yield Finding("patches", None, text, True) if is_fatal else Finding("patches", text)


def _options() -> Finding:
    try:
        options, fuel = debug_options.current(), debug_options.initial_fuel()
    except debug_options.OptionError as error:
        return Finding("options", None, str(error), True)
    groups = {"dump": options.dump, "enable": options.enable, "disable": options.disable}
    settings = [f"{group}={','.join(sorted(names))}" for group, names in groups.items() if names]
    if fuel is not None:
        settings.append(f"fuel={fuel}")
    return Finding("options", " ".join(settings) or "none set")


def _try_a_kernel(name: str, device: torch.device, needed: bool) -> Finding:
    g = GraphBuilder()
    graph = g.build(g.add(g.input((8,), torch.float32), 1.0))
    try:
        x = torch.arange(8.0, device=device)
        if not torch.equal(Executable(graph, device)(x)[0], x + 1):
            return Finding(name, None, "x + 1 came out wrong. Please report it, with this output.", needed)
    except RuntimeError as error:  # A FusionError's message says what to do.
        return Finding(name, None, " ".join(str(error).split())[:600], needed)
    return Finding(name, "compiles and runs")


def doctor() -> bool:
    """Prints the findings, and returns whether fusions can run here."""
    findings = list(_findings())
    display.table([(f.name, f.found or f"{'MISSING' if f.needed else 'missing'}: {f.remedy}") for f in findings])
    broken = dict.fromkeys(finding.name for finding in findings if finding.needed and not finding.found)
    display.say()
    display.say(f"To fix: {', '.join(broken)}." if broken else "Ready.", "bold red" if broken else "bold green")
    return not broken
