"""Random functions through Thunder, forward and backward, and again with other layouts, against eager."""

import linecache
import random
import re
from contextlib import nullcontext, suppress

import pytest
import thunder
import torch
import torch.nn.functional as F
from hypothesis import given, note, reject
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_fuser import fuser_ex, fusions

from .budget import salted, shard_examples, shards, step_seeds
from .programs import RandomProgram
from .tensors import random_layout, random_values

LAST_PLACES = {torch.float64: 256, torch.float32: 64, torch.float16: 4, torch.bfloat16: 4}


def function_of(source):
    """Thunder wants to read a function's source."""
    names, file = {"torch": torch, "F": F, "__name__": __name__}, f"<random program {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names["program"]


def observe(function, program, seed, device, *, float64=False, mode=None):
    """All that a caller can see of one call, by name, and which results are views of which inputs."""
    rng, args = random.Random(seed), program.arguments(seed, device)
    if float64:
        widened = {id(arg): arg.double() if arg.is_floating_point() else arg for arg in args}
        args = [widened[id(arg)] for arg in args]
    leaves = [arg.requires_grad_() for arg in args if program.trains and arg.is_floating_point()]
    with mode or nullcontext():
        outputs = function(*args)
    seen = {f"result {at}": output for at, output in enumerate(outputs)} | dict(zip(program.inputs, args, strict=True))
    memories = [arg.untyped_storage().data_ptr() for arg in args]
    views = [[x.untyped_storage().data_ptr() == memory for memory in memories] for x in outputs if x.numel()]
    losses = []
    for output in outputs:
        layout = random_layout(rng, tuple(output.shape))
        memory = random_values(rng, layout.elements(output.shape), torch.bfloat16).to(device, output.dtype)
        if (rng.random() < 0.9 or not losses) and output.requires_grad:
            losses.append((output, memory.as_strided(output.shape, layout.strides, layout.offset)))
    if leaves:
        roots, cotangents = zip(*losses, strict=True) if losses else ((), ())
        with mode or nullcontext():
            gradients = (
                torch.autograd.grad(roots, leaves, cotangents, allow_unused=True) if roots else [None] * len(leaves)
            )
        for at, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
            seen[f"gradient {at}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return {name: tensor.detach().cpu() for name, tensor in seen.items()}, views


class Jitter(TorchDispatchMode):
    """Moves each operand of each op by about one rounding, which shows how much a result can depend on those."""

    def __init__(self, dtype):
        super().__init__()
        self.size = max(torch.finfo(dtype).eps, 4 * torch.finfo(torch.float64).eps)  # Less would be rounded away.
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def moved(x):
            if not isinstance(x, torch.Tensor) or x.dtype != torch.float64:
                return x
            # A sum's roundings can all go one way, since they follow its partial sums and not its terms.
            shape = () if torch.Tag.reduction in op.tags else x.shape
            return x + x.abs().nan_to_num(0, 0) * self.size * (torch.rand(shape, generator=self.generator) - 0.5)

        computes = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags or re.search("norm|mm", str(op))
        return op(*map(moved, args) if computes and not op._schema.is_mutable else args, **kwargs or {})


def compare(actual, eager, exact, coarsest, jittered=()):
    """An element may be off by a few roundings of the largest, and by a few times what eager or jitter is off."""
    for name, expected in eager.items():
        ours, wide = actual[name], exact[name]
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), f"{name} is {ours.dtype} {ours.shape}"
        right = (ours == expected) | (ours.isnan() & expected.isnan())
        if expected.is_floating_point() and not right.all():
            rounding = LAST_PLACES[coarsest] * torch.finfo(coarsest).eps * max(largest(wide), 1)
            tolerance = rounding + 4 * largest(expected.double() - wide)
            tolerance += 4 * max((largest(other[name] - wide) for other in jittered), default=0)
            right |= ((ours.double() - wide).abs() <= tolerance) | (ours == wide) | (ours.isnan() & wide.isnan())
        assert right.all(), f"{name} has {ours[~right][:4].tolist()} where eager has {expected[~right][:4].tolist()}"


def largest(x):
    return x.abs().nan_to_num(0, 0).max().item() if x.numel() else 0


def check_program(seeds, device, note):
    """False if the program proves nothing: eager rejects it, rounding decides it, or Thunder alone fails it too."""
    program = RandomProgram(seeds)
    note(program.source + "\n".join(f"{name}: {spec}" for name, spec in program.inputs.items()))
    function = function_of(program.source)
    in_float64 = function_of(
        re.sub(r"torch\.b?float\d+", "torch.float64", program.source).replace("float()", "double()")
    )
    floats = [value.dtype for value in program.values if value.is_floating_point()]
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
    calls = [f"{seeds[0]} call {number}" for number in range(2)]
    try:
        expected = [observe(function, program, seed, "cpu") for seed in calls]
        exact = [observe(in_float64, program, seed, "cpu", float64=True)[0] for seed in calls]
    except RuntimeError:
        return False

    def jittered(seed):
        jitter = Jitter(coarsest)
        return [observe(in_float64, program, seed, "cpu", float64=True, mode=jitter)[0] for _ in range(4)]

    def run(executors, jittered=lambda seed: ()):
        compiled = thunder.jit(function, executors=executors)
        for seed, (eager, views), wide in zip(calls, expected, exact, strict=True):
            actual, actual_views = observe(compiled, program, seed, device)
            compare(actual, eager, wide, coarsest, jittered(seed))
            assert actual_views == views, "other results are views of inputs"
        return compiled

    try:
        compiled = run([fuser_ex])
    except Exception as ours:
        with suppress(Exception):
            run([fuser_ex], jittered)
            return False
        try:
            run([])
        except Exception as thunders:
            if (type(thunders), str(thunders)[:12]) == (type(ours), str(ours)[:12]):
                note(f"Thunder alone: {thunders!r}")
                return False
        raise ours from None
    assert fusions(compiled)
    return True


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_PROGRAMS", 40))
def test_random_programs_match_eager(shard, count, device):
    passed = []

    @shard_examples(shard, count)
    @given(step_seeds)
    def check(seeds):
        if not check_program(salted(shard, seeds), device, note):
            reject()
        passed.append(seeds)

    check()
    assert len(passed) == count
