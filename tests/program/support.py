import re
import textwrap

import torch

from thunder_fuser.program import Call, ProgramBuilder, Value
from thunder_fuser.program.printer import format_program
from thunder_fuser.program.verifier import verify

CPU = torch.device("cpu")


def tensor(shape=(4, 4), dtype=torch.float32, device=CPU, **traits):
    return Value(shape, dtype, device, **traits)


def start(*arguments):
    """A builder and its arguments. An argument is a value, or the shape of a float32 tensor."""
    b = ProgramBuilder()
    return b, *(b.argument(x if isinstance(x, Value) else tensor(x)) for x in arguments)


def start_backward(b, like):
    b.backward = True
    return b.cotangent(like.like())


def call(b, name, *operands, kind=Call, like=None, **traits):
    """An opaque call with one result, which has the type of `like` or else of the first operand."""
    return b.append(kind(name=name, operands=operands, results=((like or operands[0]).like(),), **traits))[0]


def write(b, source, target, **options):
    return b.write(source, target, differentiable=False, **options)


def brief(program):
    """The printed form, without the types and the attributes that only give shapes."""
    text = re.sub(r": (\w+\[[-\d, ]*\]|object)", "", format_program(program))
    return re.sub(r", differentiable=False|(, )?(shape|axes|order|start|stop|step)=\([\d, ]*\)", "", text)


def assert_prints(program, expected):
    verify(program)
    text = brief(program)
    assert text == textwrap.dedent(expected).strip(), f"it is\n{text}"


def assert_unchanged(transform, program):
    assert format_program(transform(program)) == format_program(program)
