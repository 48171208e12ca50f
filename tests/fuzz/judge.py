"""Judges one program: it is compiled through one way in, and what that run gave is held against eager."""

import linecache
import os
import random
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import thunder
import torch
import torch.nn.functional as F
from thunder.core.prims import OpTags, PrimIDs

from thunder_fuser import fuser_ex, fusions, why_unfused
from thunder_fuser.diagnostics.validation import Verdict, unexplained_by

from .rounding import Perturbed
from .tally import PASSED
from .tensors import random_layout, random_values

EVALUATIONS = 32
# The ops of the random programs, and of their gradients, that the backend may leave to torch.
LEFT_TO_TORCH = re.compile(r"^(b?mm|addmm|mv|convolution(_backward)?) |has gaps between")


def function_of(source):
    """Thunder wants to read a function's source."""
    names, file = {"torch": torch, "F": F, "__name__": __name__}, f"<random program {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names["program"]


@dataclass
class Observed:
    """All that a caller can see of one call."""

    tensors: dict  # Results, inputs after the call, and gradients, by name.
    views: list  # For each result and input, whether they share memory.
    contiguous: set  # The names of the contiguous results.
    tracked: list  # For each result, whether it requires grad.
    unused: list  # The results that do, and that the loss leaves out.


def observe(function, program, seed, device, *, float64=False, mode=None, tracked=None):
    """The loss is made of the results that `tracked` marks, since under Thunder constant ones require grad too."""
    rng, args = random.Random(seed), program.arguments(seed, device)
    if float64:
        widened = {id(arg): arg.double() if arg.is_floating_point() else arg for arg in args}
        args = [widened[id(arg)] for arg in args]
    leaves = [arg.requires_grad_() for arg in args if program.trains and arg.is_floating_point()]
    with mode or nullcontext():
        outputs = function(*args)
    seen = {f"result {at}": output for at, output in enumerate(outputs)}
    contiguous = {name for name, output in seen.items() if output.is_contiguous()}
    seen |= dict(zip(program.inputs, args, strict=True))
    memories = [arg.untyped_storage().data_ptr() for arg in args]
    views = [[x.untyped_storage().data_ptr() == memory for memory in memories] for x in outputs if x.numel()]
    losses, unused, tracked = [], [], tracked or [output.requires_grad for output in outputs]
    for output, is_tracked in zip(outputs, tracked, strict=True):
        layout = random_layout(rng, tuple(output.shape))
        memory = random_values(rng, layout.elements(output.shape), torch.bfloat16).to(device, output.dtype)
        if (rng.random() < 0.9 or not losses) and is_tracked:
            losses.append((output, memory.as_strided(output.shape, layout.strides, layout.offset)))
        elif is_tracked:
            unused.append(output.detach())
    if leaves:
        losses = [loss for loss in losses if loss[0].requires_grad]  # Any other has to have gradients of zero.
        roots, cotangents = zip(*losses, strict=True) if losses else ((), ())
        with mode or nullcontext():
            gradients = (
                torch.autograd.grad(roots, leaves, cotangents, allow_unused=True) if roots else [None] * len(leaves)
            )
        for at, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
            seen[f"gradient {at}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return Observed({name: tensor.detach().cpu() for name, tensor in seen.items()}, views, contiguous, tracked, unused)


class Expected:
    """What eager gives for one call. Values come from the CPU, and layouts from the device, whose own may differ."""

    def __init__(self, program, seed, device):
        self.program, self.seed, self.function = program, seed, function_of(program.source)
        widened = re.sub(r"torch\.b?float(16|32)", "torch.float64", program.source).replace("float()", "double()")
        self.eager = observe(self.function, program, seed, "cpu")
        self.exact = observe(function_of(widened), program, seed, "cpu", float64=True)
        self.on_device = self.eager if device == "cpu" else observe(self.function, program, seed, device)

    def perturbed(self):
        approximates = any(value.dtype in (torch.bfloat16, torch.float16) for value in self.program.values)
        for number in range(EVALUATIONS):
            mode = Perturbed(number, approximates=approximates)
            yield list(observe(self.function, self.program, self.seed, "cpu", mode=mode).tensors.values())

    def check(self, actual):
        assert list(actual.tensors) == list(self.eager.tensors), f"it returns {list(actual.tensors)}"
        verdicts = {}
        for position, (name, eager) in enumerate(self.eager.tensors.items()):
            ours = actual.tensors[name]
            assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), f"{name} is {ours.dtype} {ours.shape}"
            if eager.is_floating_point():
                verdicts[position] = Verdict(name, ours, self.exact.tensors[name], eager)
            else:  # The programs make integers only of exact values.
                wrong = ours != eager
                assert not wrong.any(), f"{name} has {ours[wrong][:4]} where eager has {eager[wrong][:4]}"
        complaints = [verdict.complaint() for verdict in unexplained_by(self.perturbed(), verdicts).values()]
        assert not complaints, "\n".join(complaints)
        assert actual.views == self.on_device.views, "other results are views of inputs"
        strided = sorted(self.on_device.contiguous - actual.contiguous)
        assert not strided, f"eager's {', '.join(strided)} is contiguous, and ours is not"


def changes_sizes(program):
    """One program in three is called at several sizes. The backend traces it with symbolic ones."""
    return random.Random(program.seed).random() < float(os.environ.get("FUZZ_RESIZED_SHARE", 1 / 3))


def judge(program, device, way="thunder"):
    """Returns PASSED, or the reason why the program proves nothing. Raises if it fails."""
    seeds = [f"{program.seed} call {number}" for number in range(2)]
    size = program.resizable() if changes_sizes(program) else None
    try:
        calls = [Expected(program, seed, device) for seed in seeds]
    except RuntimeError as error:
        if device == "cuda":
            torch.cuda.synchronize()  # After a fault on the device this raises, and eager is not to blame.
        return f"eager rejects it: {re.sub(r'[0-9]+', 'N', str(error))[:60]}"
    for other in (size + 1, size + 8, 1 + size // 2) if size else ():
        with suppress(RuntimeError, IndexError, ValueError):  # The CPU is tried first, so no GPU sees a bad index.
            calls.append(Expected(program.resized(size, other), seeds[0], device))
    if not all(result.isfinite().all() for call in calls for result in call.eager.unused):
        return "a result that the loss leaves out is not finite"  # Its cotangent of zero then gives NaN.
    return WAYS[way](program, calls, device)


def _through_thunder(program, calls, device):
    compiled = thunder.jit(function_of(program.source), executors=[fuser_ex])
    for call in (*calls, calls[0]):  # A trace's third call takes a whole launcher.
        call.check(observe(compiled, call.program, call.seed, device, tracked=call.eager.tracked))
    assert fusions(compiled), "nothing was fused"
    fused, declined = count_work(compiled)
    return PASSED if fused >= declined else "mostly declined"


def _through_backend(program, calls, device):
    def compiled_by(backend):
        torch._dynamo.reset()
        is_symbolic = changes_sizes(program)
        return torch.compile(function_of(program.source), backend=backend, dynamic=is_symbolic or None, fullgraph=True)

    compiled = compiled_by("thunder_fuser")
    for call in (*calls, *calls[:2] * 2):  # Repeated calls take a whole launcher.
        try:
            actual = observe(compiled, call.program, call.seed, device)
        except Exception as error:
            if _torch_fails_alike(error, compiled_by("aot_eager"), calls, device):
                return f"torch fails too: {re.sub(r'[0-9]+', 'N', _cause(error))[:60]}"
            raise
        assert actual.tracked == call.eager.tracked, "other results require grad"
        call.check(actual)
    assert fusions(compiled), "nothing was fused"
    declined = [reason for reason in why_unfused(compiled) if not LEFT_TO_TORCH.search(reason)]
    assert not declined, declined
    return PASSED


def _torch_fails_alike(ours, reference, calls, device):
    try:
        for call in calls:
            observe(reference, call.program, call.seed, device)
    except Exception as torchs:
        return _cause(torchs) == _cause(ours)
    return False


def _cause(error):
    return _description(getattr(error, "inner_exception", error)).partition("\n")[0]


WAYS = {"thunder": _through_thunder, "backend": _through_backend}


def _description(error):
    """Without the names of a trace's variables, which depend on the executors."""
    return re.sub(r"\bt\d+\b", "t", f"{type(error).__name__}: {error}")


def count_work(compiled):
    """How many primitives that compute something are inside fusions, and how many outside, forward and backward."""

    def count(bsym):
        if bsym.subsymbols:
            return sum(map(count, bsym.subsymbols))
        is_free = OpTags.SHAPE_OP in (bsym.sym.tags or ()) or bsym.sym.id is PrimIDs.CONVERT_ELEMENT_TYPE
        is_bookkeeping = bsym.sym.name.startswith(("unpack", "shallow_copy", "update_aliases"))
        arguments = {arg.name for arg in bsym.flat_proxy_args}
        is_new = any(isinstance(out, thunder.TensorProxy) and out.name not in arguments for out in bsym.flat_outs)
        return int(is_new and not is_free and not is_bookkeeping)

    traces = thunder.last_traces(compiled)[-1:] + (thunder.last_backward_traces(compiled) or [])[-1:]
    bsyms = [bsym for trace in traces for bsym in trace.bound_symbols]
    fused = sum(count(bsym) for bsym in bsyms if bsym.sym.executor is fuser_ex)
    return fused, sum(map(count, bsyms)) - fused
