"""Which writes move up to their scatter."""

import pytest
import torch

from thunder_fuser.program import Call, ProgramBuilder, Value, passes
from thunder_fuser.program.ops import is_op

CPU = torch.device("cpu")


def step(*, reads_old=False, returns_new=False, reads_addresses=False, saves_new=False):
    """A scatter, a call that reads it, and a late write. Returns what that call reads after the pass."""
    b = ProgramBuilder()
    cache, k = (b.argument(Value(shape, torch.float32, CPU)) for shape in [(9, 4), (2, 4)])
    at = b.argument(Value((2, 4), torch.int64, CPU))
    new = b.scatter(cache, k, at, axes=(0,), combine="set", ordered=False)
    reader = Call(name="attention", operands=(new,), results=(k.like(),), reads_addresses=reads_addresses)
    results = [*b.append(reader), *([b.exp(cache)] if reads_old else []), *([new] if returns_new else [])]
    b.write(new, cache, differentiable=False)
    b.backward = True
    gradients = [b.mul(b.cotangent(new.like()), new)] if saves_new else []
    program = passes.resolve_aliases(passes.scatter_in_place(b.build(results, gradients)))
    (read,) = next(s for s in program.statements if isinstance(s, Call)).inputs
    return next(s for s in program.statements if read in s.results)


def test_later_readers_read_the_argument():
    assert is_op(step(), "write")


@pytest.mark.parametrize("obstacle", ["reads_old", "returns_new", "reads_addresses", "saves_new"])
def test_the_write_stays_late_if_anyone_could_tell(obstacle):
    assert is_op(step(**{obstacle: True}), "scatter")
