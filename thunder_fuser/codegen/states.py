"""The reducers of the prelude that hold a kernel's reductions."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from ..indexing import flatten
from ..ir import OPS, Node
from ..scheduling.analysis import Analysis, Level
from ..scheduling.loops.terms import Term
from . import expressions
from .resources import Resources

_FIELDS = {"Moments": 3, "MaxSum": 2}


@dataclass(eq=False)
class State:
    """One reducer. It may serve several reductions: a mean and a variance, or a max and a sum of exponentials."""

    name: str
    type: str
    nbytes: int
    level: Level
    phase: int
    operands: tuple[Term, ...]
    results: dict[Node, str] = field(default_factory=dict)  # For each reduction, code to format with the state.

    def type_for(self, lanes: int) -> str:
        return self.type if lanes == 1 else f"Each<{self.type}, {lanes}>"

    def results_of(self, code: str) -> dict[Node, str]:
        return {unit: template.format(code) for unit, template in self.results.items()}


def states_of(analysis: Analysis, resources: Resources) -> list[State]:
    body, states = analysis.body, {}
    online = {(body.operands[unit], analysis.levels[unit]) for unit in analysis.reductions() if unit.op == "sum_exp"}
    for unit in analysis.reductions():
        operand, level = body.operands[unit], analysis.levels[unit]
        reducer, method = OPS[unit.op].cuda.split(".")
        if unit.op == "amax" and (operand, level) in online:
            reducer = "MaxSum"
        dtype = torch.promote_types(operand.dtype, torch.float32) if operand.dtype.is_floating_point else operand.dtype
        operands: tuple[Term, ...] = (operand,)
        nbytes = max(dtype.itemsize, 4) * _FIELDS.get(reducer, 1)
        if method == "position":
            index, shape, axes = analysis.domain.units[unit].index, unit.args[0].shape, unit.attrs["axes"]
            position = body.terms.index(flatten([index[axis] for axis in axes], [shape[axis] for axis in axes]))
            operands, nbytes = (operand, position), 16
        key = reducer, operands, level
        if key not in states:
            arguments = expressions.computed_type(dtype)
            if reducer == "MaxSum":
                arguments += ", true" if analysis.problem.settings.approx_math else ", false"
            name = resources.name(reducer.lower())
            states[key] = State(name, f"{reducer}<{arguments}>", nbytes, level, analysis.phases[unit], operands)
        correction = expressions.literal(float(unit.attrs["correction"]), dtype) if unit.op == "var" else ""
        result = f"{{0}}.{method}({correction})"
        exact = method == "position" or OPS[unit.op].exact
        states[key].results[unit] = result if exact else expressions.cast(result, dtype, unit.dtype)
    return list(states.values())
