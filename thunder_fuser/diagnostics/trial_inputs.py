"""Chooses the data on which a repro is checked: its saved inputs, or random data that suits its ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.graph import INTEGERS, Number, ancestors, with_outputs
from .arguments import Argument, CpuScalar, Input
from .call_spec import CallSpec
from .collisions import may_collide, positions_of
from .make_inputs import Draw, make_arguments
from .reference import Reference, index_limits
from .saved_inputs import load_tensors

# Floats are drawn from a normal distribution, then within the domains of log, sqrt and atanh, then that of acosh.
_INTERVALS = (None, (0.05, 0.95), (1.1, 3.0))
# What these give depends on where each value lies, which a repro does not record.
_MIXING = (Kind.REDUCTION, Kind.SCAN, Kind.SCATTER, Kind.SEGMENTED, Kind.SELECTION, Kind.LIBRARY)

_Lookup = tuple[Node, int, int]  # An op, the position of an index among its operands, and the length of that axis.


def first_arguments(call: CallSpec, device: torch.device) -> list[Tensor | Number]:
    """The arguments that a repro is first checked on."""
    return next(trial_arguments(call, device))


def trial_arguments(call: CallSpec, device: torch.device) -> Iterator[list[Tensor | Number]]:
    """Yields the saved inputs, or else a set of random arguments for each of `_INTERVALS`."""
    described = list(call.args)
    if device.type != call.device:
        # In the emulator a CPU tensor counts as being on the device, which would give another kernel. Pass a number.
        described = [arg.value if isinstance(arg, CpuScalar) else arg for arg in described]
    if call.saved_inputs:
        yield make_arguments(described, device, data=load_tensors(Path(call.saved_inputs), described))
        return
    lookups = _lookups_in_doubt(call)
    guessed = _with_scatter_ranges(call.graph, described)
    ways = [(guessed, Draw())] if guessed != described else []
    ways += [(described, Draw(narrow=narrow)) for narrow in (list, _not_negative, _smallest)]
    tried = False
    for interval in _INTERVALS:
        for inputs, way in ways:
            candidates = _candidates(call.graph, inputs, replace(way, interval=interval), device)
            if _in_range(call.graph, lookups, first := next(candidates), device):
                tried = True
                valid = chain([first], (args for args in candidates if _in_range(call.graph, lookups, args, device)))
                yield next((args for args in valid if not _has_collisions(call.graph, args, device)), first)
                break
    if not tried:
        print("No random data keeps the indices in range; save_repro_inputs would record the real data.", flush=True)
        yield make_arguments(described, device)


def _not_negative(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(max(first, 0), last) for first, last in runs if last >= 0] or runs


def _smallest(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(0, 0)] if (first := _not_negative(runs)[0][0]) <= 1 else [(first, first)]


def _integer_sources(graph: Graph, index: Node) -> list[int]:
    """The positions of the integer tensors that `index` is computed from."""
    history = set(ancestors([index]))
    return [
        p for p, node in enumerate(graph.inputs) if node in history and node.op == "input" and node.dtype in INTEGERS
    ]


def _with_scatter_ranges(graph: Graph, described: Sequence[Argument]) -> list[Argument]:
    """Guesses that a tensor of unknown values, from which a scatter takes its index, spans the indexed axis."""
    limits: dict[int, int] = {}
    for node, position, limit in _lookups(graph):
        for source in _integer_sources(graph, node.args[position]) if node.op == "scatter" else ():
            limits[source] = min(limit, limits.get(source, torch.iinfo(graph.inputs[source].dtype).max))
    return [
        replace(arg, values=[range(limits[p])]) if limits.get(p) and isinstance(arg, Input) and not arg.values else arg
        for p, arg in enumerate(described)
    ]


def _candidates(
    graph: Graph, described: Sequence[Argument], draw: Draw, device: torch.device
) -> Iterator[list[Tensor | Number]]:
    """Random arguments, and then some in which the indices of unordered scatters do not repeat along one axis."""
    yield make_arguments(described, device, draw)
    indices = [index for node in graph.nodes if may_collide(node) for index in node.args[2:]]
    ranks = {p: len(graph.inputs[p].shape) for index in indices for p in _integer_sources(graph, index)}
    for axis in (None, *range(-1, -1 - max(ranks.values()), -1)) if ranks else ():
        distinct = {position: axis if axis and rank >= -axis else None for position, rank in ranks.items()}
        yield make_arguments(described, device, replace(draw, distinct=distinct))


def _lookups(graph: Graph) -> list[_Lookup]:
    return [(node, position, limit) for node in graph.nodes for position, limit in index_limits(node).items()]


def _lookups_in_doubt(call: CallSpec) -> list[_Lookup]:
    """Those whose index may be out of range with random data, although it was not in the real call.

    An index that depends only on the recorded values of one input is left out. If that is out of range, so was
    the real one, and the repro should show it.
    """
    tensors = {node: arg for node, arg in zip(call.graph.inputs, call.args, strict=True) if isinstance(arg, Input)}
    in_doubt = []
    for node, position, limit in _lookups(call.graph):
        history = ancestors([node.args[position]])
        sources = [tensors[source] for source in history if source in tensors]
        mixes = any(OPS[step.op].kind in _MIXING or step.op == "iota" for step in history)
        if len(sources) > 1 or (sources and mixes) or any(source.values is None for source in sources):
            in_doubt.append((node, position, limit))
    return in_doubt


def _values(graph: Graph, nodes: Sequence[Node], args: list[Tensor | Number], device: torch.device) -> list[Tensor]:
    return Reference(with_outputs(graph, nodes), args, device).native()


def _in_range(graph: Graph, lookups: list[_Lookup], args: list[Tensor | Number], device: torch.device) -> bool:
    indices = _values(graph, [node.args[position] for node, position, _ in lookups], args, device)
    return all(
        ((index >= 0) & (index.long() < limit)).all() for (*_, limit), index in zip(lookups, indices, strict=True)
    )


def _has_collisions(graph: Graph, args: list[Tensor | Number], device: torch.device) -> bool:
    for node in filter(may_collide, graph.nodes):
        indices = zip(_values(graph, node.args[2:], args, device), index_limits(node).values(), strict=True)
        positions = positions_of(node, [index.long().clamp(0, max(limit - 1, 0)) for index, limit in indices])
        if len(positions.unique()) < len(positions):
            return True
    return False
