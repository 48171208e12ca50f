"""Small fusions, and plans with kernels written out here for the faults that the compiler never makes."""

from types import SimpleNamespace

import torch

from thunder_fuser import debug_options
from thunder_fuser.codegen.kernel_plan import Buffer, ByAddress, KernelPlan, KernelSegment, Launch
from thunder_fuser.ir.builder import GraphBuilder
from thunder_fuser.runtime import devices, dumps
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.runtime.layouts import argument_layouts
from thunder_fuser.runtime.named_plan import NamedPlan
from thunder_fuser.runtime.plan import Plan, PlanRequest
from thunder_fuser.scheduling.target import Target

B200 = Target("NVIDIA B200", 100, 148, 232448, 233472, 126 * 2**20)
HELPERS = """#include "hardware.cuh"
DEVICE float get(const float* p) { return float_from_bits(read_global<4>(p).words[0]); }
DEVICE void put(float* p, float x) { write_global<4>(p, Chunk<4>{{bits_of(x)}}); }
"""


def kernel(name, body, parameters="const float* __restrict__ in0, float* __restrict__ out0", attributes=""):
    return f'extern "C" __global__ void __launch_bounds__(1024) {attributes} {name}({parameters}) {{\n{body}\n}}\n'


def segment(source, launches, allocations=(), **fields):
    fields = {"traffic": (), "schedule": {}, "alternatives": list, "refusals": (), **fields}
    return KernelSegment(
        "pointwise", source, tuple(launches), tuple(allocations), fusion_ir=str, kernel_ir=str, **fields
    )


def buffer_like(name, tensor):
    return Buffer(name, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def plan_of(kernel_plan, args):
    g = GraphBuilder()
    for arg, buffer in zip(args, kernel_plan.arguments, strict=True):
        g.input(buffer.shape, buffer.dtype) if isinstance(arg, torch.Tensor) else g.scalar(buffer.dtype)
    graph, device = g.build(), args[0].device
    layouts = argument_layouts(graph, args, device)
    options = debug_options.current()
    request = PlanRequest(graph, layouts, device, devices.describe(device), options, {})
    dumps.before_compiling("test", kernel_plan, options)
    plan = Plan(request, kernel_plan, {})
    dumps.after_compiling("test", kernel_plan, request.target.arch, options)
    return NamedPlan("test", plan)


def launch(source, name, x, *, grid=1, block=64, shared=0, cluster=1, shape=None, constants=()):
    """Runs the kernel `name(x, out, *constants)` and returns `out`."""
    in0, out0 = buffer_like("in0", x), buffer_like("out0", torch.empty(shape or x.shape, dtype=x.dtype, device="meta"))
    parameters = (ByAddress(in0, False), ByAddress(out0, True), *constants)
    work = segment(source, [Launch(name, grid, block, shared, cluster, parameters)], [out0])
    return plan_of(KernelPlan((in0,), (work,), (out0,)), [x]).run([x])[0]


def adding(device, **keywords):
    g = GraphBuilder()
    return Executable(g.build(g.add(*(g.input((8, 8), torch.float32) for _ in "xy"))), device, **keywords)


def accumulating(device, bystanders=0):
    """`x += y`, beside arguments that it does not use."""
    g = GraphBuilder()
    x, y, *_ = (g.input((8, 8), torch.float32) for _ in range(2 + bystanders))
    g.update(x, g.add(x, y))
    return Executable(g.build(), device)


def scaling(device, dtype):
    g = GraphBuilder()
    return Executable(g.build(g.mul(g.input((8, 8), dtype), g.scalar(dtype))), device)


def pretend_card(monkeypatch, card):
    """Makes torch describe this card, and returns the properties that it gives."""
    properties = SimpleNamespace(
        name=card.name,
        major=card.arch // 10,
        minor=card.arch % 10,
        multi_processor_count=card.sms,
        shared_memory_per_block_optin=card.shared_per_block,
        shared_memory_per_multiprocessor=card.shared_per_sm,
        L2_cache_size=card.l2_bytes,
        max_threads_per_multi_processor=card.threads_per_sm,
        regs_per_multiprocessor=card.registers_per_sm,
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    return properties
