"""Evaluates nodes to terms. Here shape ops become index arithmetic, and no later stage knows them."""

from __future__ import annotations

import itertools
from collections.abc import Container, Generator, Mapping

import torch

from ...indexing import ALWAYS, NEVER, Expr, Predicate, conjunction, flatten, total, unflatten
from ...ir import OPS, Kind, Node
from .problem import Problem
from .terms import Access, Rounding, Term, Terms

Index = tuple[Expr, ...]
Request = tuple[Node, Index, Predicate]  # The index is in range wherever the predicate holds.
Steps = Generator[Request, Term, Term]


def offset_of(problem: Problem, node: Node, index: Index) -> Expr:
    strides = problem.strides[node]
    return total(at * stride for at, stride, size in zip(index, strides, node.shape, strict=True) if size > 1)


class Inliner:
    """Inlines every node back to the inputs and to `boundary`, which are loaded unless `local` has a term for them."""

    def __init__(self, problem: Problem, terms: Terms, boundary: Container[Node], local: Mapping[Node, Term]) -> None:
        self.problem, self.terms, self.boundary, self.local = problem, terms, boundary, local
        self._known: dict[Request, Term] = {}

    def compute(self, node: Node, index: Index) -> Term:
        """The term that computes `node`, even if it is on the boundary. For a reduction, that of its operand."""
        is_reduction = OPS[node.op].kind is Kind.REDUCTION
        request = (node.args[0] if is_reduction else node, index, ALWAYS)
        # Generators stand in for recursion, which long chains would exhaust.
        stack = [(request, self._read(*request) if is_reduction else self._compute(*request))]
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
        if predicate == NEVER:
            return self.terms.constant(0, node.dtype)
        if node in self.local:
            return self.local[node]
        if self.problem.by_value(node):
            return self.terms.make("scalar", (), node.dtype, node)
        if node in self.boundary or node.op in ("input", "scalar"):
            offset = offset_of(self.problem, node, index)
            return self.terms.load(Access(node, offset, predicate if node.numel > 1 else ALWAYS))
        return (yield from self._compute(node, index, predicate))

    def _compute(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        kind = OPS[node.op].kind
        if kind is Kind.REINDEX:
            return (yield node.args[0], _source_index(node, index), predicate)
        if kind is Kind.SELECT:
            return (yield from (self._cat if node.op == "cat" else self._pad)(node, index, predicate))
        if kind is Kind.INDIRECT:
            return (yield from self._indirect(node, index, predicate))
        operands = []
        for arg in node.args:
            operands.append((yield (arg, index, predicate) if arg.shape else (arg, (), predicate)))
        if kind is Kind.SOURCE:
            return self._source(node, index, operands)
        if node.op == "clone":
            return operands[0]
        return self.terms.make(node.op, tuple(operands), node.dtype, self._rounding(node))

    def _rounding(self, node: Node) -> Rounding:
        if node in self.problem.approximable and OPS[node.op].cuda_approx:
            return Rounding.APPROXIMATE
        return Rounding.UNCONTRACTED if node in self.problem.shared_products else Rounding.DEFAULT

    def _source(self, node: Node, index: Index, operands: list[Term]) -> Term:
        terms = self.terms
        if node.op == "constant":
            return terms.constant(node.attrs["value"], node.dtype)
        if node.op == "uniform":
            return terms.uniform(operands[0], operands[1], flatten(index, node.shape))
        term = terms.index(index[0])
        for op, number, neutral in (("mul", node.attrs["step"], 1), ("add", node.attrs["start"], 0)):
            if number != neutral:
                term = terms.make(op, (term, terms.constant(number, torch.int64)), torch.int64, Rounding.DEFAULT)
        return term if node.dtype == torch.int64 else terms.make("cast", (term,), node.dtype, Rounding.DEFAULT)

    def _cat(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        axis = node.attrs["axis"]
        at, result = index[axis], None
        stops = list(itertools.accumulate(piece.shape[axis] for piece in node.args))
        for piece, stop in reversed(list(zip(node.args, stops, strict=True))):
            start = stop - piece.shape[axis]
            after = [at - start] if start else []
            before = [at * -1 + (stop - 1)] if stop < stops[-1] else []
            value = yield (
                piece,
                (*index[:axis], at - start, *index[axis + 1 :]),
                conjunction((*predicate, *after, *before)),
            )
            result = value if result is None else self.terms.select(conjunction(before), value, result)
        assert result is not None
        return result

    def _pad(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        x, fill = node.args
        source, conditions = [], []
        for at, size, (before, after, between) in zip(index, x.shape, node.attrs["widths"], strict=True):
            at, step = at - before, between + 1
            source.append(at // step)
            conditions += [at] * (before > 0) + [at * -1 + (size - 1) * step] * (after > 0) + [at % step * -1]
        value = yield x, tuple(source), conjunction((*predicate, *conditions))
        return self.terms.select(conjunction(conditions), value, (yield fill, (), predicate))

    def _indirect(self, node: Node, index: Index, predicate: Predicate) -> Steps:
        (x, positions), axis = node.args, node.attrs["axis"]
        stop = axis + (len(positions.shape) if node.op == "take" else 1)
        position = yield positions, index[axis:stop] if node.op == "take" else index, predicate
        checked = self.terms.checked(position, x.shape[axis], predicate)
        value = yield x, (*index[:axis], checked.detail[0].expr, *index[stop:]), predicate
        # The check has to run even where the value turns out not to depend on the position.
        return self.terms.make("after", (value, checked), node.dtype, None)


def _source_index(node: Node, index: Index) -> Index:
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
        case "flip":
            return tuple(at * -1 + (source[a] - 1) if a in attrs["axes"] else at for a, at in enumerate(index))
    return _reshaped_index(index, node.shape, source)


def _reshaped_index(index: Index, shape: tuple[int, ...], source: tuple[int, ...]) -> Index:
    """Converts each smallest group of axes on its own, so that an axis which the reshape keeps stays a plain one."""
    result: list[Expr] = []
    start = stop = source_start = 0
    covered = wanted = 1
    for source_stop, size in enumerate(source, 1):
        wanted *= size
        while covered < wanted:
            covered *= shape[stop]
            stop += 1
        if covered == wanted:
            group = [(at, n) for at, n in zip(index[start:stop], shape[start:stop], strict=True) if n > 1]
            result += unflatten(
                flatten([at for at, _ in group], [n for _, n in group]), source[source_start:source_stop]
            )
            start, source_start = stop, source_stop
    return tuple(result)
