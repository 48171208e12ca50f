"""One planted fault for each thing that the verifier checks."""

from dataclasses import replace

import pytest
import torch

from thunder_fuser.program import Region, Scalar
from thunder_fuser.program.verifier import ProgramError, verify

from .support import call, start, start_backward, tensor


class Sample:
    """exp, sin, a call, and a backward of one product."""

    def __init__(self):
        b, self.x = start((4,))
        y = call(b, "matmul", b.sin(b.exp(self.x)))
        self.grad = start_backward(b, y)
        self.program = b.build([y], [b.mul(self.grad, y)])
        self.exp, self.sin, self.call, self.mul = self.program.statements

    def of(self, *statements):
        return self.program.with_statements(statements)

    def edited(self, old, **changes):
        return self.of(*(replace(s, **changes) if s is old else s for s in self.program.statements))

    def fused(self, *ops, results=None, **changes):
        region = replace(Region.of(ops, results or self.sin.results), **changes)
        return self.of(region, self.call, self.mul)


def _on_another_device(s):
    exp = replace(s.exp, results=(tensor((4,), device=torch.device("meta")),))
    return s.fused(exp, s.sin.reading({s.exp.result: exp.result}))


FAULTS = [
    ("follows one of the backward", lambda s: s.of(s.exp, s.sin, s.mul, s.call)),
    ("reads a value that is not defined", lambda s: s.of(s.sin, s.exp, s.call, s.mul)),
    ("reads a value that is not defined", lambda s: s.edited(s.exp, operands=(s.grad,))),
    ("reads a value that is not defined", lambda s: s.edited(s.mul, operands=(s.grad, Scalar(tensor(()), s.x.dtype)))),
    ("reads a value that is not defined", lambda s: s.fused(s.exp, s.sin, results=s.exp.results)),
    ("reads a value that is not defined", lambda s: s.fused(s.exp, s.sin, operands=())),
    ("returns a value that is not defined", lambda s: replace(s.program, results=s.mul.results)),
    ("returns a value that is not defined", lambda s: s.of(s.exp, s.sin, s.call)),
    ("defined twice", lambda s: s.edited(s.sin, results=s.exp.results)),
    ("defined twice", lambda s: replace(s.program, arguments=(s.x, s.x))),
    ("another statement has its id", lambda s: s.edited(s.sin, id=s.exp.id)),
    ("has to follow", lambda s: s.edited(s.exp, after=(s.call.id,))),
    ("has to follow", lambda s: s.edited(s.exp, apart=(s.call.id,))),
    ("has to be apart from", lambda s: s.fused(s.exp, replace(s.sin, apart=(s.exp.id,)))),
    ("type rule refuses it", lambda s: s.edited(s.sin, operands=(s.x, s.x))),
    ("no op named", lambda s: s.edited(s.sin, name="sine")),
    ("type rule gives", lambda s: s.edited(s.sin, name="isfinite")),
    ("a call takes only values", lambda s: s.edited(s.call, operands=(Scalar(1.0, s.x.dtype),))),
    ("cannot be fused", lambda s: s.fused(replace(s.exp, fusible=False), s.sin)),
    ("wrong region", lambda s: s.fused(replace(s.exp, backward=True), s.sin)),
    ("wrong region", _on_another_device),
    ("makes one of its results", lambda s: s.fused(s.exp, s.sin, results=(s.sin.result, tensor()))),
]


@pytest.mark.parametrize(("complaint", "plant"), FAULTS)
def test_a_fault_is_found(complaint, plant):
    with pytest.raises(ProgramError, match=complaint):
        verify(plant(Sample()))


def test_the_complaint_quotes_the_statement_and_sound_programs_pass():
    s = Sample()
    verify(s.fused(s.exp, replace(s.sin, after=(s.exp.id,))))
    verify(s.edited(s.sin, after=(-1,), apart=(s.exp.id,)))  # What it had to follow may be gone.
    with pytest.raises(ProgramError, match=r"^`t0: float32\[4\] = sin\(undefined\)`: "):
        verify(s.of(s.sin, s.call, s.mul))
