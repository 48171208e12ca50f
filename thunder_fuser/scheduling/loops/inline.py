"""Inlines nodes into terms. Shape ops become index arithmetic here, and no later stage knows them.

    before:  t = permute(x, [1, 0]);  u = cat(t, z, axis=1);  y = neg(u)      x is [4, 8], and z is [8, 2]
    after:   y[i, j] = neg(select(j <= 3, load x[j * 8 + i] if j <= 3, load z[i * 2 + j - 4] if j >= 4))

A node is asked for its value at one index. Broadcast, reshape, permute, slice and flip pass on another index. Cat and
pad select under a predicate, which also protects the loads of each branch. Take and gather add a checked index.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Generator, Mapping

import torch

from ...indexing import ALWAYS, NEVER, Expr, Predicate, Var, conjunction, flatten, total, unflatten
from ...indexing.sizes import divides, is_static, known_equal, upper
from ...ir import OPS, Kind, Node
from .peepholes import cheaper, is_zero_outside
from .problem import Problem
from .terms import Access, Rounding, Segment, Term, Terms

# A position in a node, with one expression for each of its axes.
Index = tuple[Expr, ...]
# Asks for a node's value at an index. The index is in range wherever the predicate holds, and may not be elsewhere.
Request = tuple[Node, Index, Predicate]
# Yields a request for each operand, is sent that operand's term, and returns the node's own term.
Steps = Generator[Request, Term, Term]


def offset_of(problem: Problem, node: Node, index: Index) -> Expr:
    """The distance in elements from the first element of `node` to the one at `index`."""
    strides = problem.strides[node]
    return total(at * stride for at, stride, size in zip(index, strides, node.shape, strict=True) if size > 1)


def looped_over(unit: Node) -> Node:
    """The tensor whose elements a unit's loops visit: a reduction's operand, a scatter's values, or else its own."""
    kind = OPS[unit.op].kind
    return unit.args[0] if kind is Kind.REDUCTION else unit.args[1] if kind is Kind.SCATTER else unit


class Inliner:
    """Inlines back to the inputs and to the nodes in `boundary`. Those are loaded, unless `local` has their terms."""

    def __init__(self, problem: Problem, terms: Terms, boundary: Container[Node], local: Mapping[Node, Term]) -> None:
        self.problem, self.terms, self.boundary, self.local = problem, terms, boundary, local
        self._known: dict[Request, Term] = {}

    def compute(self, node: Node, index: Index) -> Term:
        """The term that computes `node`, even if it is on the boundary. `index` lies in `looped_over(node)`.

        For a reduction or a scan it is the operand's term.
        """
        takes_operand = OPS[node.op].kind in (Kind.REDUCTION, Kind.SCAN)
        request = (node.args[0] if takes_operand else node, index, ALWAYS)
        # A stack of generators stands in for recursion, since a long chain of ops would exceed Python's limit.
        stack = [(request, self._read(*request) if takes_operand else self._compute(*request))]
        result: Term | None = None
        while True:
            request, steps = stack[-1]
            try:
                wanted = next(steps) if result is None else steps.send(result)
            except StopIteration as finished:
                result = finished.value
                stack.pop()
                if not stack:
                    return finished.value
                self._known[request] = finished.value
            else:
                result = self._known.get(wanted)
                if result is None:
                    stack.append((wanted, self._read(*wanted)))

    def _read(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        """The term by which another node reads `node`."""
        if predicate == NEVER:
            return self.terms.constant(0, node.dtype)
        if node in self.local:
            return self.local[node]
        if self.problem.by_value(node):
            return self.terms.make("scalar", (), node.dtype, node)
        if node in self.boundary or node.op in ("input", "scalar"):
            offset = offset_of(self.problem, node, index)
            # A tensor of one element has no index that could be out of range.
            return self.terms.load(Access(node, offset, predicate if node.numel > 1 else ALWAYS))
        return (yield from self._compute(node, index, predicate))

    def _compute(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        kind = OPS[node.op].kind
        if kind is Kind.REINDEX:
            return (yield node.args[0], _source_index(node, index), predicate)
        if kind is Kind.SELECT:
            select = self._cat if node.op == "cat" else self._pad
            return (yield from select(node, index, predicate))
        if kind is Kind.INDIRECT:
            return (yield from self._indirect(node, index, predicate))
        if kind is Kind.SCATTER:
            return (yield from self._scatter(node, index))
        if kind is Kind.SEGMENTED:
            return (yield from self._segment(node, index))
        operands = []
        for arg in node.args:
            arg_index = index if arg.shape else ()
            operands.append((yield arg, arg_index, predicate))
        if kind is Kind.SOURCE:
            return self._source(node, index, operands)
        if node.op == "clone":
            return operands[0]
        term = self.terms.make(node.op, tuple(operands), node.dtype, self._rounding(node))
        return cheaper(self.terms, term, approx_math=self.problem.settings.approx_math)

    def _rounding(self, node: Node) -> Rounding:
        if node in self.problem.approximable and OPS[node.op].cuda_approx:
            return Rounding.APPROXIMATE
        return Rounding.UNCONTRACTED if node in self.problem.shared_products else Rounding.DEFAULT

    def _source(self, node: Node, index: Index, operands: list[Term]) -> Term:
        """The term of a constant, a random number or an iota."""
        terms = self.terms
        if node.op == "constant":
            return terms.constant(node.attrs["value"], node.dtype)
        if node.op == "uniform":
            return terms.uniform(operands[0], operands[1], flatten(index, node.shape))
        term = terms.index(index[0])
        for op, number, neutral in (("mul", node.attrs["step"], 1), ("add", node.attrs["start"], 0)):
            if not known_equal(number, neutral):
                operand = terms.constant(number, torch.int64) if is_static(number) else terms.index(Expr((), number))
                term = terms.make(op, (term, operand), torch.int64, Rounding.DEFAULT)
        return term if node.dtype == torch.int64 else terms.make("cast", (term,), node.dtype, Rounding.DEFAULT)

    def _cat(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        """A chain of selects, built from the last operand to the first."""
        axis = node.attrs["axis"]
        at, result = index[axis], None
        stops = list(itertools.accumulate(operand.shape[axis] for operand in node.args))
        for operand, stop in reversed(list(zip(node.args, stops, strict=True))):
            start = stop - operand.shape[axis]
            from_start = [] if known_equal(start, 0) else [at - start]
            before_stop = [] if known_equal(stop, stops[-1]) else [at * -1 + (stop - 1)]
            operand_index = (*index[:axis], at - start, *index[axis + 1 :])
            value = yield operand, operand_index, conjunction((*predicate, *from_start, *before_stop))
            result = value if result is None else self.terms.select(conjunction(before_stop), value, result)
        assert result is not None
        return result

    def _pad(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        x, fill = node.args
        source_index, conditions = [], []
        for at, size, (before, after, between) in zip(index, x.shape, node.attrs["widths"], strict=True):
            shifted, step = at - before, between + 1
            source_index.append(shifted // step)
            if upper(before) > 0:
                conditions.append(shifted)
            if upper(after) > 0:
                conditions.append(shifted * -1 + (size - 1) * step)
            conditions.append(shifted % step * -1)  # It holds where the position is not between two elements.
        value = yield x, tuple(source_index), conjunction((*predicate, *conditions))
        fill_value = yield fill, (), predicate
        inside = conjunction(conditions)
        return value if is_zero_outside(value, inside, fill_value) else self.terms.select(inside, value, fill_value)

    def _indirect(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        """Take replaces one axis by all the axes of `positions`. Gather reads `positions` at the result's own index."""
        (x, positions), axis = node.args, node.attrs["axis"]
        if node.op == "take":
            stop = axis + len(positions.shape)
            position = yield positions, index[axis:stop], predicate
        else:
            stop = axis + 1
            position = yield positions, index, predicate
        checked = self.terms.checked(position, x.shape[axis], predicate)
        variable, _ = checked.detail
        value = yield x, (*index[:axis], variable.expr, *index[stop:]), predicate
        # The check has to run even where the value turns out not to depend on the position.
        return self.terms.make("after", (value, checked), node.dtype, None)

    def _scatter(self, node: Node, index: Index) -> Steps:
        _, values, *indices = node.args
        operands, target = [(yield values, index, ALWAYS)], list(index)
        for axis, positions in zip(node.attrs["axes"], indices, strict=True):
            operands.append(self.terms.checked((yield positions, index, ALWAYS), node.shape[axis], ALWAYS))
            target[axis] = operands[-1].detail[0].expr
        write = Access(node, offset_of(self.problem, node, tuple(target)))
        return self.terms.make("scattered", tuple(operands), node.dtype, write)

    def _segment(self, node: Node, index: Index) -> Steps:
        (x, starts, stops), axis = node.args, node.attrs["axis"]
        start = yield starts, index[axis : axis + 1], ALWAYS
        stop = yield stops, index[axis : axis + 1], ALWAYS
        variable = Var("member", x.shape[axis])
        body = yield x, (*index[:axis], variable.expr, *index[axis + 1 :]), ALWAYS
        return self.terms.segment(start, stop, Segment(node.op, variable, body))


def _source_index(node: Node, index: Index) -> Index:
    """The index in its operand of the element that a shape op has at `index`."""
    source, attrs = node.args[0].shape, node.attrs
    match node.op:
        case "broadcast":
            return tuple(index[axis] if size > 1 else Expr() for axis, size in zip(attrs["axes"], source, strict=True))
        case "permute":
            return tuple(index[attrs["order"].index(axis)] for axis in range(len(source)))
        case "slice":
            return tuple(
                at * step + start for at, start, step in zip(index, attrs["start"], attrs["step"], strict=True)
            )
        case "window":
            axis, (*outer, within) = attrs["axis"], index
            at = outer[axis] * attrs["step"] + within * attrs["dilation"]
            return *outer[:axis], at, *outer[axis + 1 :]
        case "flip":
            return tuple(at * -1 + (source[a] - 1) if a in attrs["axes"] else at for a, at in enumerate(index))
    return _reshaped_index(index, node.shape, source)


def _reshaped_index(index: Index, shape: tuple[int, ...], source: tuple[int, ...]) -> Index:
    """Converts each smallest group of axes on its own, so that an axis which the reshape keeps stays a plain one.

    From [6, 4] to [2, 3, 4] the groups are 6 = 2 * 3 and 4 = 4, so the index (a, b, c) reads (a * 3 + b, c).
    """
    result: list[Expr] = []
    start = stop = source_start = 0
    covered = wanted = 1
    for source_stop, size in enumerate(source, 1):
        wanted *= size
        is_last = source_stop == len(source)
        while stop < len(shape) and (is_last or not _reaches(covered, wanted)):
            covered *= shape[stop]
            stop += 1
        if is_last or known_equal(covered, wanted):
            group = [(at, n) for at, n in zip(index[start:stop], shape[start:stop], strict=True) if n > 1]
            flat = flatten([at for at, _ in group], [n for _, n in group])
            result += unflatten(flat, source[source_start:source_stop])
            start, source_start = stop, source_stop
    return tuple(result)


def _reaches(covered: int, wanted: int) -> bool:
    """Of two symbolic sizes, either may be the larger in some call. A group ends only where they are always equal."""
    return covered >= wanted if is_static(covered, wanted) else divides(wanted, covered)
