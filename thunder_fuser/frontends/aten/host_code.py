"""Generates the Python function that runs one direction of a program. In outline:

def run(args):
    v0, v1, = args
    args.clear()
    v2, = fusion0(v0)
    v3, = call1(v2, v1)
    del v2
    return [v3], [v0, v1]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...indexing.strides import same_layout
from ...ir import OPS, Kind
from ...ir.graph import Shape
from ...program import Call, Op, Statement, Value, interpreter
from ...program.ops import has_kind, is_op

HostFunction = Callable[[list[Any]], list[list[Any]]]


@dataclass(frozen=True)
class Step:
    """`function` takes the operands, and returns a sequence of the results."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[Value]
    results: Sequence[Value]


def step_in_torch(statement: Statement) -> Step:
    if isinstance(statement, Call):
        assert statement.function is not None
        function = partial(statement.function, **statement.attrs) if statement.attrs else statement.function
        return Step(function, statement.inputs, statement.results)
    is_view_or_copy = has_kind(statement, Kind.REINDEX) or is_op(statement, "clone")
    if is_view_or_copy and isinstance(statement, Op) and (meaning := OPS[statement.name].aten):
        attrs = statement.attrs
        return Step(lambda *tensors: (meaning(*tensors, **attrs),), statement.inputs, statement.results)

    def interpret(*operands: Any) -> list[Any]:
        values = interpreter.run([statement], dict(zip(statement.inputs, operands, strict=True)))
        return [values[result] for result in statement.results]

    return Step(interpret, statement.inputs, statement.results)


def host_function(
    inputs: Sequence[Value],
    steps: Sequence[Step],
    outputs: Sequence[Sequence[Value]],
    promised_strides: Mapping[Value, Shape],
) -> HostFunction:
    """It empties its list of inputs, frees each value after its last use, and returns a list for each of `outputs`."""
    defined = [*inputs, *(result for step in steps for result in step.results)]
    names = {value: f"v{number}" for number, value in enumerate(defined)}
    namespace: dict[str, Any] = {"with_strides": with_strides}
    last_use = {value: step for step in steps for value in (*step.operands, *step.results)}
    returned = {value for group in outputs for value in group}

    def listed(values: Iterable[Value]) -> str:
        return "".join(f"{names[value]}, " for value in values)

    def checks(values: Iterable[Value]) -> list[str]:
        promises = ((names[value], promised_strides[value]) for value in values if value in promised_strides)
        return [f"if {x}.stride() != {strides}: {x} = with_strides({x}, {strides})" for x, strides in promises]

    def freeing(values: Iterable[Value], step: Step | None) -> list[str]:
        done = [value for value in dict.fromkeys(values) if last_use.get(value) is step and value not in returned]
        return [f"del {listed(done)}"] if done else []

    lines = [f"({listed(inputs)}) = args", "args.clear()", *checks(inputs), *freeing(inputs, None)]
    for number, step in enumerate(steps):
        namespace[f"step{number}"] = step.function
        lines.append(f"({listed(step.results)}) = step{number}({listed(step.operands)})")
        lines += [*checks(step.results), *freeing((*step.operands, *step.results), step)]
    lines.append(f"return [{', '.join(f'[{listed(group)}]' for group in outputs)}]")
    exec(compile("\n    ".join(["def run(args):", *lines]), "<thunder_fuser program>", "exec"), namespace)
    return namespace.pop("run")


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
