"""The steps that run one direction of a program, in the two forms that the host needs.

`listing_at` gives them for one set of sizes, from which `host/` makes a whole launcher. `host_function` serves every
call that has no such launcher. It runs the steps one by one, for any sizes, and is generated Python. In outline:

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

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import host
from ...host import StepKind
from ...indexing.sizes import evaluated, symbols_in
from ...indexing.strides import same_layout
from ...ir import OPS, Kind
from ...ir.graph import Shape
from ...program import Call, Op, Program, Region, Statement, Value, interpreter
from ...program.dataflow import symbols_of
from ...program.ops import has_kind, is_op
from ...program.statements import UNKNOWN_SIZE
from ...runtime.formulas import Formulas
from .calls import TargetCall

HostFunction = Callable[[list[Any], Sequence[int]], list[Any]]


@dataclass(frozen=True)
class Step:
    """`function` takes the operands, the values of the symbols and the attributes. It returns the results."""

    function: Callable[..., Sequence[Any]]
    operands: Sequence[Value]
    results: Sequence[Value]
    symbols: Sequence[str] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)  # Each has a formula in it.
    kind: StepKind = StepKind.OPAQUE


@dataclass(frozen=True)
class HostCode:
    program: Program
    inputs: Sequence[Value]  # Those that a call passes.
    symbols: Sequence[str]  # A call's key has their values.
    steps: Sequence[Step]
    outputs: Sequence[Sequence[Value]]  # A call returns a list for each group.
    promised_strides: Mapping[Value, Shape]  # A tensor that turns out to have other strides is copied.

    @property
    def flat_outputs(self) -> list[Value]:
        return [value for group in self.outputs for value in group]


def step_in_torch(statement: Statement, program: Program) -> Step:
    if isinstance(statement, Call):
        assert statement.function is not None
        function = statement.function
        return _with_attributes(function.function if isinstance(function, TargetCall) else function, statement)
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
    bound = partial(function, **fixed) if fixed else function
    return Step(bound, statement.inputs, statement.results, (), changing, _kind_of(statement))


def _kind_of(statement: Op | Call) -> StepKind:
    if any(UNKNOWN_SIZE in result.shape for result in statement.results):
        return StepKind.OPAQUE
    if isinstance(statement, Op):
        return StepKind.VIEW
    if statement.writes or statement.reads_addresses or statement.name == "detach":
        return StepKind.OPAQUE
    return StepKind.VIEW if statement.aliases else StepKind.PURE


def counts_told_by(step: Step, program: Program) -> list[str]:
    """The sizes that depend on data and that its results tell, in the order in which a host function returns them."""
    return [name for name, (teller, _) in program.counts.items() if teller in step.results]


def host_function(code: HostCode) -> HostFunction:
    """It empties its list of inputs, frees each value after its last use, and returns a list for each group of outputs.

    Last it returns the values of the symbols, and of the counts that it has learnt.
    """
    program, inputs, steps = code.program, code.inputs, code.steps
    defined = [*inputs, *(result for step in steps for result in step.results)]
    names = {value: f"v{number}" for number, value in enumerate(defined)}
    namespace: dict[str, Any] = {"with_strides": with_strides, "evaluated": evaluated}
    last_use = {value: step for step in steps for value in (*step.operands, *step.results)}
    returned = set(code.flat_outputs)
    formulas, known, lines = Formulas(), list(code.symbols), []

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

    def follow_up(values: Sequence[Value], read: Sequence[Value], step: Step | None) -> None:
        """Reads the counts that the new `values` tell, checks their strides, and frees what is no longer needed."""
        for name in counts_told_by(step, program) if step else ():
            teller, axis = program.counts[name]
            known.append(name)
            add(f"{name} = {names[teller]}" + ("" if axis is None else f".size({axis})"))
        for value in values:
            if value in code.promised_strides:
                x, strides = names[value], formulas.text(code.promised_strides[value])
                add(f"if {x}.stride() != {strides}: {x} = with_strides({x}, {strides})")
        done = [x for x in dict.fromkeys((*read, *values)) if last_use.get(x) is step and x not in returned]
        if done := [value for value in done if value in names]:
            add(f"del {listed(done)}")

    add(f"({listed(inputs)}) = args", "args.clear()", f"({''.join(f'{name}, ' for name in code.symbols)}) = sizes")
    follow_up(inputs, (), None)
    for number, step in enumerate(steps):
        namespace[f"step{number}"] = step.function
        others = [*step.symbols, *(f"{name}={attribute(value)}" for name, value in step.attrs.items())]
        add(f"({listed(step.results)}) = step{number}({listed(step.operands)}{', '.join(others)})")
        follow_up(step.results, step.operands, step)
    groups = "".join(f"[{listed(group)}], " for group in code.outputs)
    add(f"return [{groups}({''.join(f'{name}, ' for name in known)})]")
    exec(compile("\n    ".join(["def run(args, sizes):", *lines]), "<thunder_fuser program>", "exec"), namespace)
    return namespace.pop("run")


def listing_at(code: HostCode, key: Sequence[int]) -> host.Listing:
    """What `host_function` does for these values of the symbols, with the outputs in one list."""
    sizes = dict(zip(code.symbols, key, strict=True))
    constants: dict[Any, Any] = {**sizes, **{x: evaluated(value, sizes) for x, value in code.program.formulas.items()}}

    def keeping_promises(values: Sequence[Value]) -> Iterator[host.Step]:
        for x in filter(code.promised_strides.__contains__, values):
            strides = evaluated(code.promised_strides[x], sizes)
            yield host.Step(partial(_as_promised, strides), [x], [x], StepKind.VIEW)

    fixed = list(keeping_promises(code.inputs))
    for step in code.steps:
        attrs = {name: evaluated(value, sizes) for name, value in step.attrs.items()}
        function = partial(step.function, **attrs) if attrs else step.function
        fixed.append(host.Step(function, [*step.operands, *step.symbols], step.results, step.kind))
        fixed += keeping_promises(step.results)
    return host.Listing(code.inputs, fixed, code.flat_outputs, constants)


def _as_promised(strides: Shape, tensor: Tensor) -> tuple[Tensor]:
    return (tensor if tensor.stride() == strides else with_strides(tensor, strides),)


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
