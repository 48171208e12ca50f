import copy

import torch
from torch.utils._pytree import tree_leaves

from thunder_fuser import fusions, why_unfused


def backend(fn, **options):
    return torch.compile(fn, backend="thunder_fuser", **options)


def randn(device, *shape, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def copies(args):
    def copied(x):
        if not isinstance(x, torch.Tensor):
            return x
        fresh = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return fresh.copy_(x.detach()).requires_grad_(x.requires_grad)

    return [copied(arg) for arg in args]


def observe(fn, args):
    """The results with their strides, the arguments afterwards, and the gradients for fixed cotangents."""
    results = [x for x in tree_leaves(fn(*args)) if isinstance(x, torch.Tensor)]
    seen = {f"result {at}": x.detach().clone() for at, x in enumerate(results)}
    for at, x in enumerate(results):
        seen[f"strides {at}"] = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    if tracked := [result for result in results if result.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        torch.autograd.backward(tracked, [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in tracked])
    for at, x in enumerate(args):
        if isinstance(x, torch.Tensor):
            seen[f"argument {at}"], seen[f"gradient {at}"] = x.detach().clone(), x.grad
    return seen


def assert_same(compiled, fn, args, **tolerances):
    torch.testing.assert_close(observe(compiled, copies(args)), observe(fn, copies(args)), equal_nan=True, **tolerances)


def assert_matches_eager(fn, *args, unfused=(), options=None, **tolerances):
    """`unfused` names the ops that stay with torch."""
    compiled = backend(fn, **{"fullgraph": True} | (options or {}))
    assert_same(compiled, fn, args, **tolerances)
    assert launches(compiled), "nothing was fused"
    assert unfused is None or left_to_torch(compiled) == set(unfused), why_unfused(compiled)
    return compiled


def left_to_torch(compiled):
    return {reason.split()[0].removesuffix(":") for reason in why_unfused(compiled)}


def launches(compiled):
    return sum(len(segment.launches) for f in fusions(compiled) for segment in f.segments if segment.cuda_source)


def saved_by(call):
    """What `call` returns, and the tensors that it saves for the backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return call(), saved


def bytes_beside(tensors, others):
    """The memory behind `tensors` that is not also behind `others`."""
    memory = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return sum(size for address, size in memory.items() if address not in {x.data_ptr() for x in others})


def state_after_step(model, loss_of, wrap):
    model = copy.deepcopy(model)
    compiled = wrap(model)
    loss = loss_of(compiled)
    loss.backward()
    state = {f"{name}.grad": p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())
    return compiled, state | {"loss": loss.detach()}


def assert_same_step(model, loss_of, wrap=backend, relative=1e-3):
    """Each parameter's gradient is held against its own size, down to a floor for those that cancel to nothing."""
    _, expected = state_after_step(model, loss_of, lambda model: model)
    compiled, actual = state_after_step(model, loss_of, wrap)
    floor = 1e-3 * max(x.norm().item() for name, x in expected.items() if name.endswith(".grad") and x is not None)
    for name, theirs in expected.items():
        ours = torch.zeros_like(theirs) if actual[name] is None and theirs is not None else actual[name]
        if theirs is None:
            assert ours is None or not ours.any(), name
        else:
            assert ours.dtype == theirs.dtype, name
            assert (ours.double() - theirs.double()).norm() <= relative * max(theirs.double().norm(), floor), name
    assert launches(compiled), "nothing was fused"
    return compiled
