"""Runs statements with ATen, in order. It folds constants, and says what a program means."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..indexing.sizes import evaluated
from ..ir import interpreter
from ..ir.builder import resized
from .fusion_graph import fusion_graph
from .ops import CONTIGUOUS, is_op
from .statements import Call, Op, Region, Statement, Value

Sizes = Mapping[str, int]


def run(statements: Iterable[Statement], given: Mapping[Value, Any], sizes: Sizes | None = None) -> dict[Value, Any]:
    """All the values afterwards. Writes really change the given tensors. A `draw` needs its seed first.

    `sizes` has the value of each symbol.
    """
    values = dict(given)
    for statement in statements:
        values.update(zip(statement.results, _results(statement, values, sizes or {}), strict=True))
    return values


def _results(statement: Statement, values: Mapping[Value, Any], sizes: Sizes) -> Iterable[Any]:
    if isinstance(statement, Region):
        return _run_region(statement, values, sizes)
    inputs = [values[value] for value in statement.inputs]
    if isinstance(statement, Call):
        assert statement.function is not None
        return statement.function(*inputs, **evaluated(dict(statement.attrs), sizes))
    if is_op(statement, "write"):
        return [inputs[1].copy_(inputs[0])]
    assert isinstance(statement, Op)
    if statement.name == "alias":
        return inputs
    if statement.name == "lay_out" and statement.attrs["layout"] == CONTIGUOUS:
        return [inputs[0].contiguous()]
    return _run_region(Region.of([statement], statement.results), values, sizes)


def _run_region(region: Region, values: Mapping[Value, Any], sizes: Sizes) -> list[Any]:
    """As a fusion does, it reads all its inputs before it writes any."""
    lowered = fusion_graph(region)
    graph, args = lowered.graph, [values[argument] for argument in lowered.arguments]
    if lowered.symbols:
        graph = resized(graph, [sizes[name] for name in lowered.symbols])
    outputs, new_values = interpreter.evaluate(graph, args, region.device)
    new_values = [value.clone() for value in new_values]  # One may be a view of an input that another overwrites.
    for (target, _), new in zip(graph.updates, new_values, strict=True):
        args[graph.inputs.index(target)].copy_(new)
    return outputs
