"""Checks an execution of a graph: its error against float64 must be no more than rounding can explain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..indexing.strides import ranges_meet, span
from ..ir import OPS, Graph, Node
from ..ir.graph import FLOAT8S, ancestors
from ..ir.printer import node_names
from ..runtime.errors import FusionError
from ..runtime.torch_calls import wait_for
from .comparing import same, widened
from .reference import Arguments, Reference

_VIEWS = ("broadcast", "reshape", "permute", "slice", "window", "contiguous")
# Near a singularity, an element may lie outside the range of the evaluations by this many widths of that range.
_WIDTHS_AT_AN_EDGE = 4
_WIDTHS_AT_A_POLE = 1024


class MismatchError(FusionError):
    """A fusion ran, and its results are wrong."""


@dataclass(frozen=True)
class Validated:
    outputs: list[Tensor]
    nans: int  # Elements that should be NaN, and so say little about the kernel.
    excused: int  # Elements that pass only because they lie at the edge of a domain or at a pole.
    unchecked: int = 0  # Elements that depend on which of several values an unordered scatter kept.


def validate(
    graph: Graph, args: Arguments, device: torch.device | str, run: Callable[..., Sequence[Tensor]]
) -> Validated:
    """Calls `run(*args)`, and raises MismatchError unless its outputs and its effect on `args` are the graph's."""
    before = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
    outputs = list(run(*args))
    device = torch.device(device)
    wait_for(device, "the fusion")
    with torch.no_grad():
        problems, validated = _compare(Reference(graph, before, device), args, outputs)
    if problems:
        raise MismatchError("the results differ from the reference\n" + "\n".join(f"  {line}" for line in problems))
    return validated


def _compare(reference: Reference, after: Arguments, outputs: list[Tensor]) -> tuple[list[str], Validated]:
    graph, names = reference.graph, node_names(reference.graph)
    expected = [(node.shape, node.dtype) for node in graph.outputs]
    if (returned := [(tuple(output.shape), output.dtype) for output in outputs]) != expected:
        return [f"the outputs are {returned}, not {expected}"], Validated(outputs, 0, 0)

    tensors = {node: arg.detach() for node, arg in zip(graph.inputs, after, strict=True) if isinstance(arg, Tensor)}
    targets = [target for target, _ in graph.updates]
    problems = [
        f"{names[node]} was overwritten"
        for node, old in zip(graph.inputs, reference.args, strict=True)
        if isinstance(old, Tensor)
        and not any(_may_overlap(tensors[node], tensors[target]) for target in targets)
        and not same(old, tensors[node]).all()
    ]

    results: dict[int, tuple[str, Tensor]] = {}
    for position, (node, output) in enumerate(zip(graph.outputs, outputs, strict=True)):
        label = f"output {position} ({names.get(node, 'a constant')})"
        view = _as_view(node, tensors)
        if view is None or not any(_may_overlap(output, tensor) for tensor in tensors.values()):
            results[position] = label, output.detach()
        elif not same(view, output).all():  # A view of an input shows that input as it is now.
            problems.append(f"{label} is not the right view of its input")
    for number, target in enumerate(targets):
        if not any(_may_overlap(tensors[target], tensors[other]) for other in targets if other is not target):
            results[len(outputs) + number] = f"the update of {names[target]}", tensors[target]

    nodes = [*graph.outputs, *(value for _, value in graph.updates)]
    reference.observed = {nodes[position]: actual.to(reference.device) for position, (_, actual) in results.items()}
    exact, native = reference.exact(), reference.native()
    problems += [f"an index of {names[node]} is out of range, and nothing said so" for node in reference.out_of_range]
    verdicts = {p: Verdict(label, actual, exact[p], native[p]) for p, (label, actual) in results.items()}
    nans = sum(int(native[position].isnan().sum()) for position in results)
    excused = unchecked = 0
    for position, mask in enumerate(reference.left_open()):
        if mask is not None and position in verdicts:
            verdicts[position].matched |= mask
            unchecked += int(mask.sum())
    if verdicts := unexplained_by(reference.perturbed(), verdicts):
        limits = reference.at_singularities()
        excused = sum(verdict.excuse_singularities(limits[position]) for position, verdict in verdicts.items())
    problems += [complaint for verdict in verdicts.values() if (complaint := verdict.complaint())]
    return problems, Validated(outputs, nans, excused, unchecked)


def unexplained_by(perturbed: Iterator[Sequence[Tensor]], verdicts: dict[int, Verdict]) -> dict[int, Verdict]:
    """The verdicts that no perturbed evaluation explains, by their result's position. It stops once none is left."""
    while verdicts := {position: verdict for position, verdict in verdicts.items() if verdict.unexplained().any()}:
        if (evaluation := next(perturbed, None)) is None:
            break
        for position, verdict in verdicts.items():
            verdict.add_perturbed(evaluation[position])
    return verdicts


class Verdict:
    """Compares one result, element by element, with the values that the evaluations gave.

    An element is right if it equals one of them, or lies no further outside their range than that range is wide.
    With only the float64 and the native evaluation, that is an error of at most twice ATen's. Integers and
    float8 get no last place on top of that.
    """

    def __init__(self, label: str, actual: Tensor, exact: Tensor, native: Tensor) -> None:
        self.label, self.dtype = label, actual.dtype
        self.actual, self.exact, self.native = widened(actual.to(exact.device)), widened(exact), widened(native)
        self.matched = torch.zeros(exact.shape, dtype=torch.bool, device=exact.device)
        self.low = torch.full(exact.shape, math.inf, dtype=torch.float64, device=exact.device)
        self.high = -self.low
        self.perturbations = 0
        # For each element, how many perturbed evaluations were finite, and how many fell below half the exact value.
        self.finite = torch.zeros_like(self.matched, dtype=torch.int8)
        self.collapsed = self.finite.clone()
        self._add(exact)
        self._add(native)

    def _add(self, values: Tensor) -> None:
        self.matched |= same(values.to(self.dtype), self.actual)
        values = values.double()
        values = values.where(values.isfinite(), math.nan)
        self.low, self.high = self.low.fmin(values), self.high.fmax(values)

    def add_perturbed(self, values: Tensor) -> None:
        values = widened(values)
        self._add(values)
        self.perturbations += 1
        self.finite += values.isfinite()
        self.collapsed += values.double().abs() < self.exact.double().abs() / 2

    def unexplained(self) -> Tensor:
        return ~(self.matched | self._is_near(widths=1))

    def _is_near(self, widths: int) -> Tensor:
        actual, dtype = self.actual.double(), self.dtype
        slack = widths * (self.high - self.low)
        if not dtype.is_floating_point or dtype in FLOAT8S:
            return (slack > 0) & (actual >= self.low - slack) & (actual <= self.high + slack)
        limits = torch.finfo(dtype)
        # Approximate math, which only 16-bit results may use, flushes what is subnormal in float32.
        smallest = limits.tiny if dtype == torch.bfloat16 else limits.tiny * limits.eps
        slack += limits.eps * torch.maximum(self.low.abs(), self.high.abs()) + smallest
        return actual.isfinite() & (actual >= self.low - slack) & (actual <= self.high + slack)

    def excuse_singularities(self, limit: Tensor) -> int:
        """Accepts what rounding can give at the edge of a domain or at a pole, and returns for how many elements.

        There an element may be NaN, or near the range of the evaluations, or its value at the singularity, `limit`.
        """
        if not self.actual.is_floating_point():
            return 0
        limit = widened(limit)
        at_edge = (self.finite > 0) & (self.finite < self.perturbations)
        at_pole = (self.collapsed > self.perturbations // 2) | (limit.isinf() & (at_edge | (self.collapsed > 0)))
        undefined = self.actual.isnan() | (self.actual == limit)
        excused = at_edge & (undefined | self._is_near(_WIDTHS_AT_AN_EDGE))
        excused |= at_pole & (undefined | self.actual.isinf() | self._is_near(_WIDTHS_AT_A_POLE))
        excused &= self.unexplained()
        self.matched |= excused
        return int(excused.sum())

    def complaint(self) -> str | None:
        wrong = self.unexplained()
        if not wrong.any():
            return None
        error = (self.actual.double() - self.exact.double()).abs().nan_to_num(math.inf).where(wrong, -1)
        worst = tuple(map(int, torch.unravel_index(error.argmax(), error.shape))) if error.ndim else ()
        return (
            f"{self.label}: {int(wrong.sum())} of {wrong.numel()} elements are wrong. At {list(worst)} it is "
            f"{self.actual[worst].item()}, where float64 gives {self.exact[worst].item()} "
            f"and ATen {self.native[worst].item()}"
        )


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and ranges_meet(a.data_ptr(), _span_bytes(a), b.data_ptr(), _span_bytes(b))


def _span_bytes(tensor: Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def _as_view(node: Node, tensors: dict[Node, Tensor]) -> Tensor | None:
    """The value of `node`, if it only rearranges an input."""
    source, *steps = ancestors([node], stop=lambda arg: arg.op not in _VIEWS)
    if source not in tensors or any(step.op not in _VIEWS for step in steps):
        return None
    value = tensors[source]
    for step in steps:
        meaning = OPS[step.op].aten
        assert meaning is not None
        value = meaning(value, **step.attrs)
    return value
