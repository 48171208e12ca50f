"""Evaluates a graph in several ways, which together bound what a correct kernel may return.

A fixed tolerance cannot judge a graph: cancellation magnifies a rounding error, and a comparison or an argmax turns
one into a jump. So beside float64 and the graph's own dtypes, the graph is evaluated with deliberate errors of
a few ulps in every op that rounds. A kernel is allowed any deviation that such errors can cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..ir import OPS, Graph, Kind, Node
from ..ir.graph import FLOAT8S, INTEGERS, Number
from ..ir.interpreter import evaluate_node, walk
from ..ir.precision import approximable
from . import collisions
from .error_scales import error_scale

Arguments = Sequence[Tensor | Number]

# The injected error is between half this many ulps and all of them. CUDA's math library errs by up to 6.
LAST_PLACES = 16
APPROXIMATION = 2.0**-15  # The injected error of approximate math: ten times that of the prelude's tanh.
_PAIRS = 8  # Perturbed evaluations come in this many pairs.


@dataclass
class Reference:
    """Each evaluation gives the outputs, followed by the new value of each updated input."""

    graph: Graph
    args: Arguments
    device: torch.device
    # What the kernel gave for some nodes. It tells which value an unordered scatter kept.
    observed: Mapping[Node, Tensor] = field(default_factory=dict)
    # The nodes that `native` found with an index out of range.
    out_of_range: list[Node] = field(default_factory=list)

    def exact(self) -> list[Tensor]:
        """The evaluation in float64. A cast to float8 still rounds, since a kernel must give torch's very bits."""

        def step(node: Node, operands: list[Tensor]) -> Tensor:
            wide = self._apply(node, self._prepared(node, operands), float64=True)
            return wide.to(node.dtype) if node.dtype in FLOAT8S else wide

        return self._walk(step)

    def native(self) -> list[Tensor]:
        """The evaluation in the graph's own dtypes, as eager would do it."""

        def step(node: Node, operands: list[Tensor]) -> Tensor:
            safe = self._prepared(node, operands)
            if any((safe[position] != operands[position]).any() for position in index_limits(node)):
                self.out_of_range.append(node)
            return self._apply(node, safe)

        return self._walk(step)

    def perturbed(self) -> Iterator[list[Tensor]]:
        """Evaluations in pairs with opposite errors. In the first pair all errors have one sign."""
        approximated = approximable(self.graph.nodes, self.graph.outputs)
        for number in range(2 * _PAIRS):
            generator = torch.Generator(self.device).manual_seed(number // 2)
            yield self._walk(partial(self._perturb, number, generator, approximated))

    def at_singularities(self) -> list[Tensor]:
        """An evaluation in which a result within its error of an integer is that integer.

        Domains end and poles lie at integers, so this shows whether rounding can make an element infinite.
        """
        return self._walk(self._snap)

    def left_open(self) -> list[Tensor | None]:
        """For each result, the elements that depend on which value an unordered scatter kept, if that is not known."""
        masks: dict[Node, Tensor] = {}
        unseen = {node for node in self.graph.nodes if collisions.may_collide(node) and node not in self.observed}

        def step(node: Node, operands: list[Tensor]) -> Tensor:
            operands = self._prepared(node, operands)
            result = self._apply(node, operands)
            mask = collisions.contested(node, operands, result) if node in unseen else None
            if not masks.keys().isdisjoint(node.args):
                inherited = collisions.dependents(node, operands, [masks.get(arg) for arg in node.args])
                mask = inherited if mask is None else mask | inherited
            if mask is not None and mask.any():
                masks[node] = mask
            return result

        if unseen:
            self._walk(step)
        return [masks.get(node) for node in (*self.graph.outputs, *(value for _, value in self.graph.updates))]

    def _prepared(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        safe = _made_safe(node, operands)
        if collisions.may_collide(node) and node in self.observed:
            safe[1] = collisions.nearest_values(node, safe, self.observed[node])
        return safe

    def _snap(self, node: Node, operands: list[Tensor]) -> Tensor:
        operands = self._prepared(node, operands)
        result = self._apply(node, operands)
        if not _rounds(node):
            return result
        wide = self._apply(node, operands, float64=True)
        magnitude = error_scale(node, operands, wide)
        if node.op in ("add", "sub"):  # A difference inherits the errors of its operands.
            magnitude = operands[0].double().abs() + operands[1].double().abs()
        size = max(LAST_PLACES * torch.finfo(_working_dtype(node)).eps, torch.finfo(node.dtype).eps)
        return torch.where((wide - wide.round()).abs() <= magnitude * size, wide.round().to(node.dtype), result)

    def _walk(self, compute: Callable[[Node, list[Tensor]], Tensor]) -> list[Tensor]:
        return walk(self.graph, self.args, self.device, compute)

    def _apply(self, node: Node, operands: list[Tensor], *, float64: bool = False) -> Tensor:
        return evaluate_node(node, operands, self.device, float64=float64)

    def _perturb(
        self, number: int, generator: torch.Generator, approximated: set[Node], node: Node, operands: list[Tensor]
    ) -> Tensor:
        op, undefined = OPS[node.op], _undefined(node, operands)
        operands = self._prepared(node, operands)
        if not _rounds(node):
            result = self._apply(node, operands)
            return result if undefined is None else result.masked_fill(undefined, _arbitrary(node.dtype, number))

        wide = self._apply(node, operands, float64=True)
        if node.op == "mean" and number % 2:  # As in eager's var_mean, Welford's update can make NaN of an infinity.
            wide = wide.where(wide.isfinite(), math.nan)
        working = _working_dtype(node)
        size = LAST_PLACES * torch.finfo(working).eps
        if op.cuda_approx and working == torch.float32 and node in approximated:
            size = APPROXIMATION
        noise = torch.empty(node.shape, device=self.device, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        noise = (noise + noise.sign()) / 2
        noise = (noise.abs() if number < 2 else noise) * (-1) ** number
        error = error_scale(node, operands, wide) * size * noise
        return wide.where(~error.isfinite(), wide + error).to(node.dtype)


def _working_dtype(node: Node) -> torch.dtype:
    return torch.promote_types(node.dtype, torch.float32)


def _rounds(node: Node) -> bool:
    op = OPS[node.op]
    arithmetic = op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.SCAN, Kind.SEGMENTED, Kind.LIBRARY)
    arithmetic = arithmetic or node.attrs.get("combine") in ("add", "mul")
    return arithmetic and node.dtype.is_floating_point and not op.exact and node.op not in ("cast", "nextafter")


def _divides_integers(node: Node) -> bool:
    return node.op in ("div", "fmod", "remainder") and node.dtype in INTEGERS


def index_limits(node: Node) -> dict[int, int]:
    """For each operand that is an index, by its position, the length of the axis that it must lie in."""
    if OPS[node.op].kind is Kind.INDIRECT:
        return {1: node.args[0].shape[node.attrs["axis"]]}
    if OPS[node.op].kind is Kind.SCATTER:
        return {position: node.shape[axis] for position, axis in enumerate(node.attrs["axes"], 2)}
    return {}


def _made_safe(node: Node, operands: list[Tensor]) -> list[Tensor]:
    """Replaces zero divisors and bad indices, on which ATen would raise, trap or assert on the device."""
    if _divides_integers(node):
        a, b = operands
        overflows = (a == torch.iinfo(node.dtype).min) & (b == -1) & node.dtype.is_signed
        return [a, torch.where((b == 0) | overflows, 1, b)]
    limits = index_limits(node)
    return [x.long().clamp(0, max(limits[at] - 1, 0)) if at in limits else x for at, x in enumerate(operands)]


def _undefined(node: Node, operands: list[Tensor]) -> Tensor | None:
    """The elements for which C++ defines no result."""
    if _divides_integers(node):
        return operands[1] == 0
    if node.op == "cast" and node.dtype in INTEGERS and operands[0].is_floating_point():
        limits, whole = torch.iinfo(node.dtype), operands[0].double().trunc()
        return ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    if node.op == "exponent":
        return ~operands[0].isfinite()
    return None


def _arbitrary(dtype: torch.dtype, number: int) -> int:
    limits = torch.iinfo(dtype)
    choices = (limits.max, limits.min, 0, -1 if dtype.is_signed else limits.max // 2, 1)
    return choices[number % len(choices)]
