"""AOTAutograd's graph as a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ...indexing.sizes import Formula, Guards, evaluated
from ...ir.graph import Shape
from ...program import Call, Op, Program, Value
from ...program.sources import users_frame
from ...program.statements import UNKNOWN_SIZE
from ..unused_results import gate_unused_results
from .calls import is_pointwise
from .graphs import AtenGraph, Demand
from .internals.aot import TracedGraph, checkpoint_of
from .internals.tracing import is_in_backward
from .sizes import Sizes, is_strided
from .translator import MaskCheck, Translator, Walk
from .values import Claims


@dataclass(frozen=True)
class Zeros:
    """The stand-in for a cotangent that autograd leaves out."""

    shape: Shape
    strides: Shape | None  # Where only our kernels read it, one element stands for all.
    dtype: torch.dtype
    device: torch.device

    def at(self, values: Mapping[str, int]) -> Tensor:
        shape, strides = evaluated((self.shape, self.strides), values)
        if strides is None:
            return torch.zeros((), dtype=self.dtype, device=self.device).expand(shape)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device).zero_()


@dataclass(frozen=True)
class Translation:
    """All that it takes to run a graph. It refers to nothing of torch's tracing, so the disk cache can hold it."""

    program: Program
    # What the graph returns. Each value stands for the next one of the program's, and anything else is a constant.
    results: list[Any]
    gradients: list[Any]
    zeros: list[Zeros | None]  # One for each cotangent.
    # After the cotangents the backward takes a flag for each of these groups, which says if any of them was given.
    flagged: list[frozenset[int]]
    promised_strides: dict[Value, Shape]
    changing_strides: dict[Value, Shape]
    likely_strides: dict[Value, Shape]  # Of the tensors that no op of ours makes.
    symbols: list[str]
    guards: Guards
    checks: list[MaskCheck]

    def accepts(self, values: Mapping[str, int]) -> bool:
        """Without symbols there is only one call's sizes, so a mask need not be computed again."""
        return not values or (self.guards.hold(values) and all(check.holds(values) for check in self.checks))


def to_program(traced: TracedGraph, graph: AtenGraph, claims: Claims, sizes: Sizes) -> Translation:
    t = Translator(claims, sizes)
    builder, walk = t.builder, Walk(t, graph)
    for node in traced.arguments:
        example = node.meta.get("val")
        value = builder.argument(t.new_value(example, requires_grad=node in traced.differentiable))
        size = sizes(example) if isinstance(example, torch.SymInt) else UNKNOWN_SIZE
        if node in traced.overwritten_later:  # The backward must not read it, so it gets a copy to read.
            walk.bind(node, _snapshot(t, value))
        else:
            walk.bind(node, value if size == UNKNOWN_SIZE else size)
    for node in traced.cotangents:
        walk.bind(node, builder.cotangent(t.new_value(node.meta.get("val"))))

    for node, value in zip(graph.inputs, (*builder.arguments, *builder.cotangents), strict=True):
        t.memory.check_if_needed(value, graph.demands.get(node, Demand.NOTHING))

    in_backward, nodes = set(traced.cotangents), []
    for node in traced.module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            nodes.append(node)
            if traced.gradients is not None and (is_in_backward(node) or in_backward & {*node.all_input_nodes}):
                in_backward.add(node)
    for node in sorted(nodes, key=in_backward.__contains__):
        builder.backward, builder.source = node in in_backward, users_frame(node.meta.get("stack_trace") or "")
        start = len(builder.statements)
        walk.translate(node)
        if not builder.backward:
            _mark_checkpoint(t, node, start)

    results, gradients = (
        [builder.number(x) if isinstance(x, Formula) else x for x in walk.lookup(returned)]
        for returned in (traced.results, traced.gradients or [])
    )
    program = builder.build(_values(results), _values(gradients))
    program, flags = gate_unused_results(program, _has_unknown_slope, _is_sum)
    program = replace(program, cotangents=(*program.cotangents, *flags.values()))
    made_by_ops = {statement.result for statement in program.statements if isinstance(statement, Op)}
    return Translation(
        program,
        results,
        gradients,
        zeros=[_zeros(node, graph, sizes) for node in traced.cotangents],
        flagged=list(flags),
        promised_strides=t.memory.promised,
        changing_strides=t.memory.changing,
        likely_strides={value: strides for value, strides in t.memory.strides.items() if value not in made_by_ops},
        symbols=list(sizes.values),
        guards=sizes.guards,
        checks=t.checks,
    )


def _has_unknown_slope(call: Call) -> bool:
    return call.backward and is_pointwise(call)


def _is_sum(call: Call) -> bool:
    return "scatter" in call.name


def _zeros(cotangent: fx.Node, graph: AtenGraph, sizes: Sizes) -> Zeros | None:
    example: Any = cotangent.meta.get("val")
    if not is_strided(example):
        return None
    strides = sizes.strides(example) if graph.demands.get(cotangent) else None
    return Zeros(sizes.all(example.shape), strides, example.dtype, example.device)


def _values(returned: list[Any]) -> list[Value]:
    return [x for x in returned if isinstance(x, Value)]


def _snapshot(t: Translator, value: Value) -> Value:
    if not value.fusible:
        (copy,) = t.builder.call(cloned, value, results=[value.like()])
    else:
        copy = t.builder.clone(value)
    t.builder.statements[-1] = replace(t.builder.statements[-1], recomputable=False)
    return copy


def cloned(x: Tensor) -> tuple[Tensor]:
    return (x.clone(),)


def _mark_checkpoint(t: Translator, node: fx.Node, start: int) -> None:
    checkpoint, is_recomputable = checkpoint_of(node)
    if checkpoint is not None or not is_recomputable:
        t.builder.statements[start:] = [
            replace(statement, checkpoint=checkpoint, recomputable=statement.recomputable and is_recomputable)
            for statement in t.builder.statements[start:]
        ]
