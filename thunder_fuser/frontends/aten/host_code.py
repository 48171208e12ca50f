"""Generates the Python function that runs one direction of a program. In outline:

def run(args, sizes):
    v0, v1, = args
    args.clear()
    s0, = sizes
    v2, = fusion0(v0, s0)
    v3, = call1(v2, v1)
    del v2
    return [v3], [v0, v1], (s0,)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...indexing.sizes import evaluated, symbols_in
from ...indexing.strides import same_layout
from ...ir import OPS, Kind
from ...ir.graph import Shape
from ...program import Call, Op, Program, Region, Statement, Value, interpreter
from ...program.dataflow import symbols_of
from ...program.ops import has_kind, is_op
from ...runtime.formulas import Formulas

HostFunction = Callable[[list[Any], Sequence[int]], list[Any]]


@dataclass(frozen=True)
class Step:
    """`function` takes the operands, the values of the symbols and the attributes. It returns the results."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[Value]
    results: Sequence[Value]
    symbols: Sequence[str] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)  # Each has a formula in it.


def step_in_torch(statement: Statement, program: Program) -> Step:
    if isinstance(statement, Call):
        assert statement.function is not None
        return _with_attributes(statement.function, statement)
    is_view_or_copy = has_kind(statement, Kind.REINDEX) or is_op(statement, "clone")
    if is_view_or_copy and isinstance(statement, Op) and (meaning := OPS[statement.name].aten):
        return _with_attributes(lambda *tensors, **attrs: (meaning(*tensors, **attrs),), statement)
    inputs, parts = statement.inputs, statement.ops if isinstance(statement, Region) else [statement]
    symbols = sorted({name for part in parts for name in symbols_of(part, program)})

    def interpret(*given: Any) -> list[Any]:
        sizes = dict(zip(symbols, given[len(inputs) :], strict=True))
        values = interpreter.run([statement], dict(zip(inputs, given, strict=False)), sizes)
        return [values[result] for result in statement.results]

    return Step(interpret, inputs, statement.results, symbols)


def _with_attributes(function: Callable[..., Sequence[Any]], statement: Op | Call) -> Step:
    changing = {name: value for name, value in statement.attrs.items() if any(symbols_in(value))}
    fixed = {name: value for name, value in statement.attrs.items() if name not in changing}
    return Step(partial(function, **fixed) if fixed else function, statement.inputs, statement.results, (), changing)


def counts_told_by(step: Step, program: Program) -> list[str]:
    """In the order in which a host function learns and returns them."""
    return [name for name, (teller, _) in program.counts.items() if teller in step.results]


def host_function(
    program: Program,
    inputs: Sequence[Value],
    symbols: Sequence[str],
    steps: Sequence[Step],
    outputs: Sequence[Sequence[Value]],
    promised_strides: Mapping[Value, Shape],
) -> HostFunction:
    """It empties its list of inputs, frees each value after its last use, and returns a list for each of `outputs`.

    Last it returns the values of `symbols`, and of the counts that it has learnt.
    """
    inputs = [value for value in inputs if value not in program.formulas]
    defined = [*inputs, *(result for step in steps for result in step.results)]
    names = {value: f"v{number}" for number, value in enumerate(defined)}
    namespace: dict[str, Any] = {"with_strides": with_strides, "evaluated": evaluated}
    last_use = {value: step for step in steps for value in (*step.operands, *step.results)}
    returned = {value for group in outputs for value in group}
    formulas, known, lines = Formulas(), list(symbols), []

    def add(*new: str) -> None:
        lines.extend([*formulas.definitions(), *new])

    def listed(values: Iterable[Value]) -> str:
        return "".join(f"{names.get(value) or formulas.text(program.formulas[value])}, " for value in values)

    def attribute(value: Any) -> str:
        try:
            return formulas.text(value)
        except TypeError:  # It holds more than integers, as the key of an index does.
            namespace[name := f"attribute{len(namespace)}"] = value
            return f"evaluated({name}, dict({', '.join(f'{symbol}={symbol}' for symbol in known)}))"

    def take_note_of(values: Sequence[Value], read: Sequence[Value], step: Step | None) -> None:
        for name in counts_told_by(step, program) if step else ():
            teller, axis = program.counts[name]
            known.append(name)
            add(f"{name} = {names[teller]}" + ("" if axis is None else f".size({axis})"))
        for value in values:
            if value in promised_strides:
                x, strides = names[value], formulas.text(promised_strides[value])
                add(f"if {x}.stride() != {strides}: {x} = with_strides({x}, {strides})")
        done = [x for x in dict.fromkeys((*read, *values)) if last_use.get(x) is step and x not in returned]
        if done := [value for value in done if value in names]:
            add(f"del {listed(done)}")

    add(f"({listed(inputs)}) = args", "args.clear()", f"({''.join(f'{name}, ' for name in symbols)}) = sizes")
    take_note_of(inputs, (), None)
    for number, step in enumerate(steps):
        namespace[f"step{number}"] = step.function
        others = [*step.symbols, *(f"{name}={attribute(value)}" for name, value in step.attrs.items())]
        add(f"({listed(step.results)}) = step{number}({listed(step.operands)}{', '.join(others)})")
        take_note_of(step.results, step.operands, step)
    add(f"return [{''.join(f'[{listed(group)}], ' for group in outputs)}({''.join(f'{name}, ' for name in known)})]")
    exec(compile("\n    ".join(["def run(args, sizes):", *lines]), "<thunder_fuser program>", "exec"), namespace)
    return namespace.pop("run")


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
