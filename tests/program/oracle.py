"""What a random program means, and whether the passes keep that. It uses none of the passes' analyses."""

from dataclasses import dataclass

import torch

from thunder_fuser.ir import aten
from thunder_fuser.program import interpreter
from thunder_fuser.program.passes import snapshot_overwritten_values
from thunder_fuser.program.seeds import next_key
from thunder_fuser.program.verifier import verify

from .random_programs import printed
from .support import CPU


class Disagreement(AssertionError):
    pass


@dataclass
class Outcome:
    tensors: dict  # Lists of tensors, by what they are.
    strides: list  # Of each result.
    sharing: list  # For each result, the positions of the arguments and results with the same memory.


def check(case, passes):
    """Raises at the first pass after which the program is malformed, or means something else."""
    expected, may_update_buffer = _meaning(case)
    program, is_complete = case.program, False
    for transform in passes:
        before, program = program, transform(program)
        verify(program)
        # Until the snapshots are made, the backward reads values that no memory holds any more.
        is_first = transform.__name__ == snapshot_overwritten_values.__name__
        is_complete = is_complete or is_first
        if is_first or (is_complete and (program.statements, program.returned) != (before.statements, before.returned)):
            _compare(_outcome(case, program, may_update_buffer), expected, transform.__name__)
    return program


def _compare(actual, expected, pass_name):
    for what, tensors in expected.tensors.items():
        others = actual.tensors[what]
        if len(others) != len(tensors) or not all(map(_are_equal, others, tensors)):
            raise Disagreement(f"after {pass_name}, the {what} are\n{others}\nand not\n{tensors}")
    if actual.strides != expected.strides:
        raise Disagreement(f"after {pass_name}, the results' strides are\n{actual.strides}\nand not {expected.strides}")
    if actual.sharing != expected.sharing:
        raise Disagreement(f"after {pass_name}, the results share memory as {actual.sharing}, not {expected.sharing}")


def _are_equal(a, b):
    return a.dtype == b.dtype and torch.equal(a, b)


def _outcome(case, program, update_buffer):
    given = _begin(case)
    values = interpreter.run(program.forward, given)
    outcome = _after_forward(program, values)
    if update_buffer:
        given[case.buffer].add_(64)
    values = interpreter.run(program.backward, {x: values[x] for x in (*program.saved(), *program.cotangents)})
    return _after_backward(outcome, program, values)


def _meaning(case):
    """The outcome, and whether the caller may update the buffer before the backward."""
    program = case.program
    effects = [statement for statement in program.statements if statement.has_effects]
    forward = _needed(program, program.results, [s for s in effects if not s.backward])
    backward = [s for s in _needed(program, program.gradients, effects) if s not in forward]
    values = _begin(case)
    seed, offsets = torch.tensor(next_key(CPU)), {}  # The same key as in each run, which seeds the generator alike.

    def run(statement, values):
        if statement.name == "draw":
            offset = torch.tensor(offsets.setdefault(statement.attrs["identity"], len(offsets)))
            values[statement.result] = aten.uniform(seed, offset, shape=statement.result.shape)
        else:
            values.update(interpreter.run([statement], {x: values[x] for x in statement.inputs}))

    def copies(names):
        return {x: _copy(values[x]) if x.is_tensor else values[x] for x in names}

    # The backward sees a value as it was when it got its name, or for overlapping arguments when it was last read.
    seen_by_backward = copies(values)
    for statement in forward:
        seen_by_backward.update(copies(case.shared.intersection(statement.inputs)))
        run(statement, values)
        seen_by_backward.update(copies(statement.results))
    outcome = _after_forward(program, values)
    for statement in backward:
        run(statement, seen_by_backward)
    reads_buffer = any(not case.from_buffer.isdisjoint(statement.inputs) for statement in backward)
    return _after_backward(outcome, program, seen_by_backward), not reads_buffer


def _copy(tensor):
    """With the same strides, even where it has gaps or is a broadcast."""
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _needed(program, values, effects):
    wanted, kept = set(values), []
    for statement in reversed(program.statements):
        if statement in effects or wanted.intersection(statement.results):
            wanted.update(statement.inputs)
            kept.append(statement)
    return kept[::-1]


def _begin(case):
    printed.clear()
    torch.default_generator.manual_seed(case.seed)
    return case.given()


def _after_forward(program, values):
    arguments, results = ([values[x] for x in names] for names in (program.arguments, program.results))
    memories = [tensor.untyped_storage().data_ptr() for tensor in (*arguments, *results)]
    sharing = [[at for at, other in enumerate(memories) if other == own] for own in memories[len(arguments) :]]
    strides = [[stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in results]
    tensors = {"results": [x.clone() for x in results], "arguments": [x.clone() for x in arguments]}
    return Outcome(tensors, strides, sharing)


def _after_backward(outcome, program, values):
    tensors = {"gradients": [values[x] for x in program.gradients], "printed tensors": list(printed)}
    return Outcome(outcome.tensors | tensors, outcome.strides, outcome.sharing)
