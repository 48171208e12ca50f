"""Chooses the data on which a repro is checked: its saved inputs, or random data that suits its ops."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.graph import Number, ancestors
from .arguments import CpuScalar, Input
from .call_spec import CallSpec
from .make_inputs import Draw, make_arguments
from .reference import Reference
from .saved_inputs import load_tensors

# Floats are drawn from a normal distribution, then within the domains of log, sqrt and atanh, then that of acosh.
_INTERVALS = (None, (0.05, 0.95), (1.1, 3.0))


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
    tried = False
    for interval in _INTERVALS:
        for narrow in (list, _not_negative, _smallest):
            args = make_arguments(described, device, Draw(interval, narrow))
            if _in_range(call.graph, lookups, args, device):
                tried = True
                yield args
                break
    if not tried:
        print("No random data keeps the indices in range; save_repro_inputs would record the real data.", flush=True)
        yield make_arguments(described, device)


def _not_negative(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(max(first, 0), last) for first, last in runs if last >= 0] or runs


def _smallest(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(0, 0)] if (first := _not_negative(runs)[0][0]) <= 1 else [(first, first)]


def _lookups_in_doubt(call: CallSpec) -> list[Node]:
    """The take and gather nodes whose index may be out of range with random data, although it was not in the real call.

    An index that depends only on the recorded values of one input is left out. If that is out of range, so was
    the real one, and the repro should show it.
    """
    tensors = {node: arg for node, arg in zip(call.graph.inputs, call.args, strict=True) if isinstance(arg, Input)}
    in_doubt = []
    for node in call.graph.nodes:
        if OPS[node.op].kind is Kind.INDIRECT:
            history = ancestors([node.args[1]])
            sources = [tensors[source] for source in history if source in tensors]
            mixes = any(OPS[step.op].kind is Kind.REDUCTION or step.op == "iota" for step in history)
            if len(sources) > 1 or (sources and mixes) or any(source.values is None for source in sources):
                in_doubt.append(node)
    return in_doubt


def _in_range(graph: Graph, lookups: list[Node], args: list[Tensor | Number], device: torch.device) -> bool:
    indices = tuple(node.args[1] for node in lookups)
    part = Graph(tuple(ancestors([*graph.inputs, *indices])), graph.inputs, indices)
    return all(
        ((index >= 0) & (index.long() < node.args[0].shape[node.attrs["axis"]])).all()
        for node, index in zip(lookups, Reference(part, args, device).native(), strict=True)
    )
