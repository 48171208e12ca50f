"""Runs a graph through the compiler, and holds the result against the interpreter."""

import torch

from thunder_fuser.compiler import compile_graph
from thunder_fuser.diagnostics.validation import validate
from thunder_fuser.ir import GraphBuilder
from thunder_fuser.runtime import emulator
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.arguments import ArgumentLayout
from thunder_fuser.scheduling.settings import Settings
from thunder_fuser.scheduling.target import H100

bf16, f16, f32, f64, i64 = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64


class Builder(GraphBuilder):
    """With shorthands for what a frontend would spell out."""

    def wide(self, x):
        return self.cast(x, dtype=f32) if x.dtype in (bf16, f16) else x

    def broadcast_along(self, reduced, like, axes):
        kept = [axis for axis in range(len(like.shape)) if axis not in axes]
        return self.broadcast(reduced, shape=like.shape, axes=kept)

    def trailing(self, x, like):
        rank = len(like.shape)
        return self.broadcast(x, shape=like.shape, axes=list(range(rank - len(x.shape), rank)))

    def narrow(self, x, axis, start, stop, step=1):
        def along(value, others):
            return [value if at == axis % len(x.shape) else other for at, other in enumerate(others)]

        rank = len(x.shape)
        return self.slice(x, start=along(start, [0] * rank), stop=along(stop, x.shape), step=along(step, [1] * rank))


def graph_of(build, args):
    g = Builder()
    inputs = [
        g.input(tuple(arg.shape), arg.dtype)
        if isinstance(arg, torch.Tensor)
        else g.scalar(i64 if type(arg) is int else f32)
        for arg in args
    ]
    outputs = build(g, *inputs)
    return g.build(*(outputs if isinstance(outputs, tuple | list) else (outputs,)))


def run(build, args, device, *, target=H100, overrides=None, both_orders=False):
    """Returns the kernel plan and its outputs, which have been validated."""
    graph = graph_of(build, args)
    executable = Executable(graph, device, target=target, overrides=overrides)
    for reverse in (False, True) if both_orders and device == "cpu" else (False,):
        with emulator.configured(reverse=reverse):
            outputs = validate(graph, args, torch.device(device), executable).outputs
    return executable.last_plan.kernel_plan, outputs


def plan(build, *shapes, dtype=bf16, target=H100, **settings):
    """Plans at any size, since nothing is allocated."""
    args = [torch.empty(s, dtype=dtype, device="meta") if isinstance(s, tuple) else s for s in shapes]
    layouts = [ArgumentLayout(arg.stride()) for arg in args]
    return compile_graph(graph_of(build, args), layouts, target, Settings(**settings))


def launches(kernel_plan):
    return sum(len(segment.launches) for segment in kernel_plan.segments if segment.cuda_source)


def schedulers(kernel_plan):
    return [segment.scheduler for segment in kernel_plan.segments]


def compile_for(kernel_plan, arch):
    """Real NVRTC; returns the resources of every kernel."""
    sources = [segment.cuda_source for segment in kernel_plan.segments if segment.cuda_source]
    return [kernel for source in sources for kernel in nvrtc.compile_source(source, arch).kernels.values()]
