"""AOTAutograd's graph as a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...indexing.sizes import Formula
from ...ir.graph import Shape
from ...program import Program, Value
from ...program.sources import users_frame
from ...program.statements import UNKNOWN_SIZE
from .graphs import AtenGraph, Demand
from .internals.aot import TracedGraph, checkpoint_of, is_in_backward
from .sizes import Sizes
from .translator import Translator, Walk
from .values import Claims


@dataclass(frozen=True)
class Translation:
    program: Program
    # What the graph returns. Each value stands for the next one of the program's, and anything else is a constant.
    results: list[Any]
    gradients: list[Any]
    promised_strides: dict[Value, Shape]
    changing_strides: dict[Value, Shape]
    checks: list[Callable[[Mapping[str, int]], bool]]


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
    return Translation(program, results, gradients, t.memory.promised, t.memory.changing, t.checks)


def _values(returned: list[Any]) -> list[Value]:
    return [x for x in returned if isinstance(x, Value)]


def _snapshot(t: Translator, value: Value) -> Value:
    if not value.fusible:
        (copy,) = t.builder.call(lambda x: (x.clone(),), value, results=[value.like()])
    else:
        copy = t.builder.clone(value)
    t.builder.statements[-1] = replace(t.builder.statements[-1], recomputable=False)
    return copy


def _mark_checkpoint(t: Translator, node: fx.Node, start: int) -> None:
    checkpoint, is_recomputable = checkpoint_of(node)
    if checkpoint is not None or not is_recomputable:
        t.builder.statements[start:] = [
            replace(statement, checkpoint=checkpoint, recomputable=statement.recomputable and is_recomputable)
            for statement in t.builder.statements[start:]
        ]
