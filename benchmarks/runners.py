"""The compilers that are compared, and how to call and inspect what they make."""

import functools
import importlib.util
import types
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

from .gpu_lock import guard_inductor_autotuning
from .targets import PEERS

RUNNERS = (*PEERS, "ranges", "backend", "fuser")


def installed(runner):
    return runner != "liger" or importlib.util.find_spec("liger_kernel") is not None


def jit(fn):
    import thunder

    from thunder_fuser import fuser_ex

    return thunder.jit(fn, executors=[fuser_ex])


def through_backend(fn, **options):
    import thunder_fuser  # noqa: F401 (a clone that is not installed has no entry point)

    return torch.compile(fn, backend="thunder_fuser", **options)


def with_outer_axes_dynamic(compiled, every_axis):
    """All but the innermost axis of each activation, and the one axis of a vector of labels."""

    @functools.wraps(compiled)
    def call(*args):
        for x in args:
            for axis in range(x.ndim):
                if x.size(axis) > 1 and (every_axis or x.stride(axis) > 1 or not x.is_floating_point()):
                    torch._dynamo.maybe_mark_dynamic(x, axis)
        return compiled(*args)

    call.compiled = compiled
    return call


def has_only_range_plans(runner):
    from thunder_fuser import fusions

    return all(fusion.graph.sizes for fusion in fusions(runner.compiled))


def build(runner, fn, transposes=False):
    if runner == "eager":
        return fn
    if runner == "fuser":
        return jit(fn)
    # Dynamo keeps what it compiles with the code object, and limits how much. Resetting it would undo earlier rows.
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    if runner == "backend":
        return through_backend(copy, dynamic=False, fullgraph=True)
    if runner == "ranges":
        return with_outer_axes_dynamic(through_backend(copy, dynamic=False, fullgraph=True), transposes)
    guard_inductor_autotuning()
    options = {"coordinate_descent_tuning": True} if runner == "inductor_tuned" else None
    return torch.compile(copy, dynamic=False, fullgraph=True, options=options)


def run_pass(fn, args, cotangents):
    """The forward pass under no_grad, or with cotangents forward and backward. Gives outputs, then gradients."""
    if cotangents is None:
        with torch.no_grad():
            return tree_leaves(fn(*args))
    outputs = tree_leaves(fn(*args))
    return [*outputs, *torch.autograd.grad(outputs, [arg for arg in args if arg.requires_grad], cotangents)]


@functools.cache
def warm_up(runner, device):
    """Pays a compiler's imports and start-up on a function of no row, so that they count for no one's first call."""
    if runner == "liger":
        importlib.import_module("liger_kernel.transformers.functional")
    elif runner == "inductor_tuned":
        warm_up("inductor", device)
    else:
        x = torch.randn(24, 40, device=device, requires_grad=True)
        run_pass(build(runner, lambda x: x.sin().sum(1)), [x], [torch.ones(24, device=device)])


def our_segments(compiled):
    """What the last call of a function that we compiled ran, in order."""
    from thunder_fuser import fusions

    return [
        {
            "fusion": fusion.name,
            "scheduler": segment.scheduler,
            "bytes": segment.bytes_moved,
            "schedule": str(segment.schedule),
            "writes": [f"{str(buffer.dtype)[6:]}{list(buffer.shape)}" for buffer in segment.allocations],
            "launches": [[launch.kernel, launch.grid, launch.block] for launch in segment.launches],
        }
        for fusion in fusions(compiled)
        for segment in fusion.segments
        if segment.cuda_source is not None
    ]


def foreign_kernels(names, segments):
    """Those of the kernels that ran which the segments do not account for."""
    ours = Counter(launch[0] for segment in segments for launch in segment["launches"])
    return list((Counter(names) - ours).elements())
