from contextlib import contextmanager

import pytest
import thunder
import torch
from thunder.core.proxies import TensorProxy
from thunder.dynamo import thunderfx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from tests.backend.support import backend
from tests.backend.support import launches as launches
from tests.backend.support import randn as randn
from thunder_fuser import fuser_ex, fusions
from thunder_fuser.fuel import FUEL


def jit(fn, **options):
    return thunder.jit(fn, executors=[fuser_ex], **options)


def fx(fn, **options):
    return thunderfx(fn, executors=[fuser_ex], **options)


WAYS = {"jit": jit, "fx": fx, "backend": backend, "dynamic": lambda fn: backend(fn, dynamic=True)}


def through_each_way(quick, *others, ways=WAYS, left_out=()):
    """The parameters `wrap` and `fn` for each function and way in. Only the pairs in `quick` run by default."""
    slow = pytest.mark.slow
    return [
        pytest.param(WAYS[way], fn, id=f"{fn.__name__}-{way}", marks=() if way in quick.get(fn, ()) else slow)
        for fn in (*quick, *others)
        for way in ways
        if (fn, way) not in left_out
    ]


@contextmanager
def fuel(amount):
    FUEL.set(amount)
    try:
        yield
    finally:
        FUEL.set(None)


def fake(*shape, dtype=torch.bfloat16, grad=True):
    """A CUDA tensor that needs neither a GPU nor memory."""
    with FakeTensorMode():
        return torch.empty(shape, dtype=dtype, device="cuda:0", requires_grad=grad and dtype.is_floating_point)


def traced(fn, *args, **options):
    """Compiles `fn` for `args` without running it."""
    jitted = jit(fn, **options)
    thunder.compile_data(jitted).get_computation_and_inputs(*args)
    return jitted


def work(jitted, backward=False):
    """The names of the symbols that compute something, with "fusion" for ours."""
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(jitted)[-1]
    computing = (b for b in trace.bound_symbols if b.flat_proxy_outs and not b.sym.name.startswith("unpack"))
    return ["fusion" if b.sym.is_fusion else b.sym.name.removeprefix("thunder_fuser_") for b in computing]


def saved(jitted):
    """The shape and dtype of each tensor that the forward keeps for the backward."""
    tensors, _ = thunder.last_traces(jitted)[-1].output[1]
    assert all(isinstance(tensor, TensorProxy) for tensor in tensors)
    return [(tuple(t.shape), thunder.dtypes.to_torch_dtype(t.dtype)) for t in tensors]


def copies(args, dtype=None):
    def copy(x):
        if not isinstance(x, torch.Tensor):
            return x
        wanted = dtype if dtype and x.is_floating_point() else x.dtype
        return x.detach().to(wanted, copy=True).requires_grad_(x.requires_grad)

    return [copy(arg) for arg in args]


def observe(fn, args):
    """The results, the arguments afterwards, and the gradients for fixed cotangents."""
    results = tree_leaves(fn(*args))
    seen = [x.detach().clone() for x in (*results, *args) if isinstance(x, torch.Tensor)]
    if tracked := [result for result in results if result.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in tracked]
        leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        seen += torch.autograd.grad(tracked, leaves, cotangents, materialize_grads=True)
    return seen


def assert_matches_eager(fn, *args, wrap=jit, **tolerances):
    compiled = wrap(fn)
    torch.testing.assert_close(observe(compiled, copies(args)), observe(fn, copies(args)), equal_nan=True, **tolerances)
    assert fusions(compiled), "nothing was fused"
    return compiled


def error(value, reference):
    return ((value.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-300)).item()


def assert_as_accurate(seen, fn, args, floor=2e-6):
    """`seen` is what `observe` gave. An error of up to `floor` passes, however small eager's is."""
    exact, eager = observe(fn, copies(args, torch.float64)), observe(fn, copies(args))
    for position, (ours, theirs, reference) in enumerate(zip(seen, eager, exact, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert error(ours, reference) <= max(1.5 * error(theirs, reference), floor), f"tensor {position}"


def assert_as_accurate_as_eager(fn, *args):
    compiled = jit(fn)
    assert_as_accurate(observe(compiled, copies(args)), fn, args, floor=1e-6)
    assert fusions(compiled), "nothing was fused"
    return compiled


def attention_ops(step):
    """The back ends that run, by the names of their ops."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
