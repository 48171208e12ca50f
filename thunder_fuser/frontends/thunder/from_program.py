"""Translates a program with regions back to the symbols of a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, BoundSymbolTag

from ...ir import Graph
from ...program import Program, Region, Statement, Value
from ...program.dataflow import only_for_backward, producers, tensors
from ...program.fusion_graph import fusion_graph
from ...program.sources import Provenance, provenance_of
from ...program.statements import Source
from ...program.storage import Storage
from .emitter import Emitter
from .to_program import Translation

if TYPE_CHECKING:
    from ...lookahead import Lookahead, Member


@dataclass(frozen=True)
class FusedRegion:
    """All that the executor needs in order to bind a region to a fusion."""

    graph: Graph
    arguments: list[Proxy]
    results: list[Proxy]
    symbols: list[BoundSymbol]  # They do the same, op by op.
    device: torch.device
    backward: bool
    provenance: Provenance
    member: Member


Part: TypeAlias = BoundSymbol | FusedRegion


def from_program(program: Program, translation: Translation, locate: Callable[[Source], Source]) -> list[Part]:
    """`program` is what the passes made of the translation's. `locate` finds the user's line.

    New names need a trace context.
    """
    from ...lookahead import Lookahead  # With it comes the runtime, which an import need not wait for.

    t, ending = translation.translator, translation.ending
    emitter = Emitter(t.proxies)
    emitter.proxies((*program.arguments, *program.cotangents))  # They keep their names.
    program, pinned = _with_pinned_forward(program)
    made_by, only_saved = producers(program.flattened()), only_for_backward(program)
    trace_back = partial(provenance_of, made_by=made_by, only_saved=only_saved, locate=locate)
    lookahead = Lookahead(program)

    def part(statement: Statement) -> Part:
        if isinstance(statement, Region):
            return _fused(statement, emitter, trace_back, lookahead)
        bsym = emitter.symbol(statement)
        if statement.backward:
            bsym.tags.add(BoundSymbolTag.BACKWARD)
        return bsym

    parts: list[Part] = [*translation.unpacking, *map(part, program.forward)]
    results = _distinct_results(ending.results, emitter.proxies(program.results), parts)
    parts += (bsym.from_bsym(args=(results[bsym.args[0].name],)) for bsym in translation.get_grads)
    parts += map(part, program.backward)

    pins = _detached_if_views(pinned, Storage(program), emitter, parts) if ending.is_joint else []
    first_name = Storage(translation.program).first_name
    arguments = [t.proxies.get(first_name(t.value(proxy))) for proxy in ending.arguments]
    returned = [results[proxy.name] for proxy in ending.results]
    return [*parts, ending.bind(returned, emitter.proxies(program.gradients), arguments, pins)]


def _fused(
    region: Region, emitter: Emitter, trace_back: Callable[..., Provenance], lookahead: Lookahead
) -> FusedRegion:
    lowered = fusion_graph(region)
    symbols = [emitter.symbol(op) for op in region.ops]
    inputs, results = emitter.proxies(lowered.arguments), emitter.proxies(region.results)
    provenance, member = trace_back(region, lowered), lookahead.add(region, lowered)
    return FusedRegion(lowered.graph, inputs, results, symbols, region.device, region.backward, provenance, member)


def _distinct_results(old: Iterable[Proxy], new: Iterable[Proxy], parts: list[Part]) -> dict[str, Proxy]:
    """The new proxy for each old name. Thunder matches cotangents to results by name, so distinct names stay so."""
    results: dict[str, Proxy] = {}
    taken: set[str] = set()
    for before, after in zip(old, new, strict=True):
        if before.name in results:
            continue
        if after.name in taken and isinstance(after, TensorProxy):
            original, after = after, TensorProxy(like=after)
            parts.append(prims.shallow_copy.bind(original, output=after))
        results[before.name] = after
        taken.add(after.name)
    return results


def _detached_if_views(values: list[Value], storage: Storage, emitter: Emitter, parts: list[Part]) -> list[Proxy]:
    """Autograd is given the pinned values, and refuses a view of a parameter that was written under no_grad."""
    proxies = []
    for value in values:
        proxy = emitter.proxy(value)
        if storage.first_name(value) is not storage.root(value):
            view, proxy = proxy, TensorProxy(like=proxy)
            parts.append(ltorch.detach.bind(view, output=proxy))
        proxies.append(proxy)
    return proxies


def _with_pinned_forward(program: Program) -> tuple[Program, list[Value]]:
    """Thunder's split moves to the backward whatever the forward's results do not depend on.

    To keep a statement in the forward, one of its results is pinned: the forward returns it beside the arguments.
    A region that only writes gains a result for that.
    """
    read = {*program.returned, *(value for statement in program.statements for value in statement.inputs)}
    in_forward = set(program.results)
    statements, pinned = [], []
    for statement in reversed(program.statements):
        stays = not in_forward.isdisjoint(statement.results)
        if isinstance(statement, Region) and statement.written and not stays:
            last_write = [op.result for op in statement.ops if op.written][-1]
            statement = Region.of(statement.ops, dict.fromkeys((*statement.results, last_write)))
        must_stay = isinstance(statement, Region) or statement.has_effects or not statement.recomputable
        if must_stay and not stays and not statement.backward:
            pinned += tensors(result for result in statement.results if result in read or statement.has_effects)[-1:]
            stays = True
        if stays:
            in_forward.update(statement.inputs)
        statements.append(statement)
    return program.with_statements(reversed(statements)), pinned
