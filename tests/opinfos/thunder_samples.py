"""Runs one sample of one of Thunder's OpInfos through the executor, and judges it as Thunder's own suite would."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import thunder
import torch
from thunder.core import devices, dtypes, prims
from thunder.core.pytree import tree_flatten, tree_map
from thunder.tests.framework import assert_closer, custom_comparator
from thunder.tests.opinfos import OpInfo, opinfos

from thunder_fuser import fuser_ex, fusions, why_unfused

from .more_opinfos import MORE_OPINFOS

OPINFOS = [*opinfos, *MORE_OPINFOS]
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# In the order of a full run, so that one that is cut short has done what matters most.
PASSES = [(dtype, gradient) for dtype in FLOATS[:2] for gradient in (False, True)]
PASSES += [(torch.int64, False), (torch.bool, False), (torch.float16, False), (torch.float16, True)]

MOST_EMULATED = 5000  # Elements. The emulator takes seconds for the largest samples.

_BOOKKEEPING = ("unpack", "check", "python", "shallow_copy", "update_aliases", "shape")
_OTHER_FUSIBLE_KINDS = {"convert_element_type", "where", "clone", "full", "iota", "cat", "pad", "flip", "stride_order"}
_OTHER_FUSIBLE_KINDS |= {"take", "gather", "take_along_axis", "embedding", "argmax", "argmin", "lerp", "frexp"}

# The only samples that may fail, and then only exactly as Thunder does without us.
KNOWN_THUNDER_FAULTS = {
    "the gradient of baddbmm with an infinite alpha": lambda job, sample: (
        job.op.name == "baddbmm" and job.gradient and math.isinf(sample.kwargs.get("alpha", 1))
    ),
}


@dataclass(frozen=True)
class Job:
    """All the samples of one op in one dtype, forward or backward."""

    name: str
    op: OpInfo
    dtype: torch.dtype
    gradient: bool

    def samples(self, device):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        for sample in self.op.sample_inputs(device, dtypes.to_dtype(self.dtype), requires_grad=self.gradient):
            yield sample.remove_singularities(self.op, 1e-2).set_comparator(sample.comp) if self.gradient else sample

    def verdicts(self, device, count, seed=0):
        """For every sample, whatever the count: its number, the outcome, whether it should fuse, and a reason."""
        for number, sample in enumerate(self.samples(device)):
            if device == "cuda" or size_of(sample) <= MOST_EMULATED:
                yield number, *judge(self, sample, device)

    @cache  # noqa: B019
    def directives(self, device):
        """Thunder's skips and tolerances for every executor. Those for one executor alone are not ours."""
        test = "test_phantom_grad_vs_torch_consistency" if self.gradient else "test_core_vs_torch_consistency"
        return self.op.test_decorators(test, SimpleNamespace(name="thunder_fuser"), device, dtypes.to_dtype(self.dtype))


def jobs(device) -> Iterator[Job]:
    names = [op.name for op in OPINFOS]
    for dtype, gradient in PASSES:
        for at, op in enumerate(OPINFOS):
            applies = dtypes.to_dtype(dtype) in op.dtypes() and devices.to_device(device).devicetype in op.devicetypes()
            if applies and (op.supports_grad or not gradient):
                name = op.name + "'" * names[:at].count(op.name)
                yield Job(f"{name} thunder {str(dtype)[6:]}{' gradient' * gradient}", op, dtype, gradient)


def tensors_in(tree):
    return [leaf for leaf in tree_flatten([tree])[0] if isinstance(leaf, torch.Tensor)]


def size_of(sample):
    return max((tensor.numel() for tensor in tensors_in((sample.args, sample.kwargs))), default=0)


def judge(job, sample, device):
    """(outcome, whether its prims are all of the kinds that should fuse, reason).

    The outcomes are: fused, with no work left to torch; partly fused; declined; failed; excused, for a known fault of
    Thunder's; and invalid, where eager rejects the sample or Thunder's own suite skips it.
    """
    for directive in job.directives(device):
        if getattr(directive, "name", None) == "skip":
            return "invalid", False, f"Thunder skips it: {directive.kwargs.get('reason')}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reference = job.op.torch_reference or _jit(job, [])
        try:
            expected = _results(job, reference, sample.args, sample.kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            return "invalid", False, _reason(error)
        except Exception as error:  # Not how eager rejects its input, so the fault may be this file's.
            return "failed", False, _reason(error)
        try:
            actual = _results(job, compiled := _jit(job, [fuser_ex]), sample.args, sample.kwargs)
        except Exception as error:
            return "failed", False, _reason(error)
        try:
            _check(job, sample, device, reference, expected, actual)
        except Exception as error:
            fault = _known_thunder_fault(job, sample, actual)
            return ("excused", False, fault) if fault else ("failed", False, _reason(error))
    left = why_unfused(compiled)
    outcome = "declined" if not fusions(compiled) else "partly fused" if left else "fused"
    # A few samples ignore the device that they are asked for.
    is_on_device = any(x.device.type == device for x in tensors_in((sample.args, sample.kwargs, expected)))
    reason = left[0] if left else "" if fusions(compiled) else "nothing to compute"
    return outcome, is_on_device and _should_fuse(compiled), reason


def _jit(job, executors):
    return thunder.jit(job.op.op, executors=executors, cache="no caching", disable_torch_autograd=not job.gradient)


def _results(job, function, args, kwargs):
    outputs = function(*args, **kwargs)
    if not job.gradient:
        return outputs
    leaves = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    # A constant cotangent would hide a gradient that lands on the wrong element.
    cotangents = [(torch.arange(x.numel()) % 5 / 4 + 0.5).reshape(x.shape).to(x.device, x.dtype) for x in roots]
    return torch.autograd.grad(roots, leaves, cotangents, allow_unused=True, materialize_grads=True)


def _check(job, sample, device, reference, expected, actual):
    comparators = [d.comparator for d in job.directives(device) if isinstance(d, custom_comparator)]
    compare = partial(sample.comp or [torch.testing.assert_close, *comparators][-1], equal_nan=True)
    if _identical(actual, expected):
        return
    try:
        compare(actual, expected)
    except AssertionError:
        exact = _results(job, reference, *tree_map(_in_float64, (sample.args, sample.kwargs)))
        assert_closer(reference=(exact,), candidate=(actual,), competitor=(expected,), comparator=compare)


def _known_thunder_fault(job, sample, actual):
    for name, applies in KNOWN_THUNDER_FAULTS.items():
        if applies(job, sample):
            with suppress(AssertionError):
                thunders = _results(job, _jit(job, []), sample.args, sample.kwargs)
                torch.testing.assert_close(actual, thunders, rtol=0, atol=0, equal_nan=True)
                return name
    return None


def _identical(a, b):
    """Most results are, and this waits for the GPU only once."""
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def _in_float64(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.detach().double().requires_grad_(x.requires_grad)
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


def _should_fuse(compiled):
    """Judged by Thunder's own description of each prim, so that an op that we lack counts against us."""

    def leaves(bsyms):
        for bsym in bsyms:
            yield from leaves(bsym.subsymbols) if bsym.subsymbols else [bsym]

    def is_fusible(symbol):
        is_tagged = not {prims.OpTags.SHAPE_OP, prims.OpTags.REDUCTION_OP}.isdisjoint(symbol.tags or ())
        is_elementwise = "elementwise" in getattr(symbol.meta, "__qualname__", "")
        return is_tagged or is_elementwise or symbol.name in _OTHER_FUSIBLE_KINDS

    work = [
        bsym.sym
        for bsym in leaves(thunder.last_traces(compiled)[0].bound_symbols)
        if any(isinstance(out, thunder.TensorProxy) for out in bsym.flat_outs)
        and not bsym.sym.name.startswith(_BOOKKEEPING)
        and (
            bsym.sym.is_prim or not {out.name for out in bsym.flat_proxy_outs} <= {a.name for a in bsym.flat_proxy_args}
        )
    ]
    return bool(work) and all(map(is_fusible, work))


def _reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]
