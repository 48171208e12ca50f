"""Plans the workloads at their real sizes for an H100, and compiles them with NVRTC. It needs no GPU.

The graphs come from a trace of fake CUDA tensors. Their arguments' layouts come from a pass over CPU tensors in which
fusions allocate but launch nothing; those tensors are never touched, so they take no memory.
"""

import argparse
from dataclasses import dataclass, field
from fnmatch import fnmatch
from unittest import mock

import thunder
import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import thunder_fuser
from thunder_fuser.codegen.kernel_plan import View
from thunder_fuser.compiler import compile_graph
from thunder_fuser.runtime import spills
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.runtime.layouts import argument_layouts
from thunder_fuser.scheduling.settings import Settings
from thunder_fuser.scheduling.target import H100

from . import runners
from .rows import TABLES, least_bytes
from .session import choice_of

_SEED = torch.ops.aten.randint.default, torch.ops.aten._local_scalar_dense.default  # A GPU's generator needs no op.


def _usage(segment, launch):
    return nvrtc.compile_source(segment.cuda_source, H100.arch, cached=True).kernels[launch.kernel]


def plan_for_h100(graph, layouts):
    """As on the card, where a kernel that ptxas reports as spilling is compiled again with more registers."""

    def compile_with(overrides):
        return compile_graph(graph, layouts, H100, Settings(overrides=overrides))

    def report(segments):
        return [_usage(segment, segment.launches[0]) for segment in segments]

    default = compile_with({})
    remedies = spills.remedies_by_report(default, compile_with, {}, H100, report)
    return compile_with(remedies) if remedies else default


@dataclass
class Planned:
    segments: list = field(default_factory=list)  # Those with kernels.
    foreign: list = field(default_factory=list)  # The work that ATen would do.
    least_bytes: int = 0

    @property
    def launches(self):
        return [launch for segment in self.segments for launch in segment.launches]

    def resources(self):
        """Each launch, with what ptxas reports for its kernel."""
        return [(launch, _usage(segment, launch)) for segment in self.segments for launch in segment.launches]

    def add(self, graph, args):
        """Stands in for a call of the fusion."""
        with _disable_current_modes(), torch.no_grad():
            kernel_plan = plan_for_h100(graph, argument_layouts(graph, args, torch.device("cpu")))
            for segment in kernel_plan.segments:
                if segment.cuda_source is not None:
                    self.segments.append(segment)
                elif segment.steps:
                    self.foreign.append(segment.description)
            tensors = dict(zip(kernel_plan.arguments, args, strict=True))

            def tensor(output):
                if isinstance(output, View):
                    base = tensor(output.base)
                    return base.as_strided(output.shape, output.strides, base.storage_offset() + output.offset)
                if output not in tensors:
                    tensors[output] = torch.empty_strided(output.shape, output.strides, dtype=output.dtype)
                return tensors[output]

            return [tensor(output) for output in kernel_plan.outputs]


def _without_computing(op, args, kwargs):
    """The operands hold no values, and at their real sizes the CPU would need much time and memory."""
    if op.is_view or op in _SEED or not any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves(args)):
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return args[0]

    def like(device):
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    args, kwargs = tree_map_only(torch.Tensor, like("meta"), (args, kwargs))
    return tree_map_only(torch.Tensor, like("cpu"), op(*args, **kwargs))


class _NoteAten(TorchDispatchMode):
    def __init__(self, noted):
        super().__init__()
        self._noted = noted

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if active_fake_mode():  # Thunder is finding the shape of an op's result.
            return op(*args, **kwargs or {})
        result = _without_computing(op, args, kwargs or {})
        has_no_data = all(isinstance(x, torch.Tensor) and (x.is_meta or not x.numel()) for x in tree_leaves(result))
        if not (op.is_view or has_no_data or op in _SEED or op is torch.ops.aten.promote_types.default):
            self._noted.append(str(op))
        return result


def plan(workload, mode):
    def arguments(device):
        return [arg.empty(device).requires_grad_(arg.requires_grad and mode == "train") for arg in workload.args]

    with FakeTensorMode():
        fakes = arguments("cuda:0")
    on_cuda = runners.jit(workload.fn)
    with torch.set_grad_enabled(mode == "train"):
        thunder.compile_data(on_cuda).get_computation_and_inputs(*fakes)
    graphs = (fusion.graph for fusion in thunder_fuser.fusions(on_cuda))

    args, planned = arguments("cpu"), Planned()
    outputs = runners.run_pass(workload.fn, arguments("meta"), None)
    planned.least_bytes = least_bytes(workload, mode, args, outputs)
    cotangents = [torch.empty_like(output, device="cpu") for output in outputs] if mode == "train" else None
    with (
        thunder_fuser.options(enable="emulator"),
        mock.patch.object(Executable, "__call__", lambda _, *args: planned.add(next(graphs), args)),
        _NoteAten(planned.foreign),
    ):
        runners.run_pass(runners.jit(workload.fn), args, cotangents)
    return planned


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    parser.add_argument("--parts", type=choice_of(TABLES), default="yardstick", help=",".join(TABLES))
    parser.add_argument("--only", default="*", help="workloads, as comma-separated patterns such as '*norm*'")
    options = parser.parse_args(argv)
    for part in options.parts:
        for name, workload in TABLES[part].items():
            for mode in workload.modes if any(fnmatch(name, p) for p in options.only.split(",")) else ():
                try:
                    planned = plan(workload, mode)
                    resources = planned.resources()
                except Exception as error:
                    print(f"{name} {mode} FAILED: {error!r:.600}", flush=True)
                    continue
                moved = sum(segment.bytes_moved for segment in planned.segments) / planned.least_bytes
                print(f"{name} {mode}: {moved:.2f} times the least bytes", *planned.foreign, sep="\n  ATen: ")
                for launch, used in resources:
                    spills = f", SPILLS {used.spill_bytes} bytes" if used.spill_bytes else ""
                    print(f"  {launch.kernel} {launch.grid} x {launch.block}, {used.registers} registers{spills}")


if __name__ == "__main__":
    main()
