"""One op or module of PyTorch's, in one dtype and variant, through one way in."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import thunder
import torch

from thunder_fuser import fuser_ex, fusions
from thunder_fuser.fusion import Fusion
from thunder_fuser.ir import interpreter

from . import torch_samples
from .excuses import excuse_for
from .judge import Expectation, observe

WAYS = {
    "jit": partial(thunder.jit, executors=[fuser_ex]),
    "backend": partial(torch.compile, backend="thunder_fuser"),
}
_UNINITIALIZED = ("empty", "new_empty", "resize_")


@dataclass(frozen=True)
class Job:
    way: str
    dtype: torch.dtype
    variant: str
    subject: str

    @property
    def name(self):
        return f"{self.subject} torch {self.way} {str(self.dtype)[6:]} {self.variant}"

    def verdicts(self, device, count, seed=0):
        """For up to `count` samples that eager accepts: the number, the outcome, whether it should fuse, a reason."""
        with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            warnings.simplefilter("ignore")
            found = torch_samples.programs(self.subject, self.variant, self.dtype, device, seed)
            for number, program in enumerate(found):
                try:
                    expected = Expectation(
                        program, self.dtype, is_uninitialized=self.subject.startswith(_UNINITIALIZED)
                    )
                except Exception:
                    continue
                outcome, reason = self.judge(program, expected, device)
                yield number, outcome, False, reason
                if not (count := count - 1):
                    return

    def judge(self, program, expected, device):
        torch.compiler.reset()
        try:
            seen, compiled = observe(program, WAYS[self.way])
            faults = list(expected.differences(seen))
        except Exception as error:
            faults = [("raises", f"{type(error).__name__}: {' '.join(str(error).split())}")]
        excuses = [
            excuse_for(self, device, kind, text, partial(_torch_alone, program, expected)) for kind, text in faults
        ]
        for (kind, text), excuse in zip(faults, excuses, strict=True):
            if excuse is None:
                return "failed", f"{kind}: {text[:200]} | {program}"
        if faults:
            return "raises" if faults[0][0] == "raises" else "excused", excuses[0].reason
        return "fused" if fusions(compiled) else "declined", ""


def _torch_alone(program, expected):
    """The kinds of fault that torch.compile has without us."""
    torch.compiler.reset()
    try:
        return {
            kind for kind, _ in expected.differences(observe(program, partial(torch.compile, backend="aot_eager"))[0])
        }
    except Exception:
        return {"raises"}


def jobs(device) -> Iterator[Job]:
    """In the order of a full run, so that one that is cut short has done what matters most."""
    for dtype in torch_samples.DTYPES:
        for variant in (*torch_samples.OP_VARIANTS, *torch_samples.MODULE_VARIANTS):
            for subject in torch_samples.subjects(variant, dtype, device):
                yield from (Job(way, dtype, variant, subject) for way in WAYS)


@contextmanager
def interpreted():
    """Each fusion's graph is evaluated with ATen. That checks all but the compiler, and builds no kernel."""

    def run(fusion, args):
        graph = fusion.graph
        outputs, new_values = interpreter.evaluate(graph, args, fusion._executable.device)
        for (target, _), new in zip(graph.updates, [x.clone() for x in new_values], strict=True):
            args[graph.inputs.index(target)].detach().copy_(new)
        return outputs

    with mock.patch.object(Fusion, "_run", run), mock.patch.object(Fusion, "inlined", lambda *_: None):
        yield
