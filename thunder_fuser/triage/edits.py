"""Ways to make a repro smaller. Each returns a new case, or raises GraphError if the result is not a valid graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..diagnostics.arguments import Argument, Input, Values, bounds, read_values, values_within
from ..diagnostics.make_inputs import make_arguments
from ..diagnostics.reference import Reference
from ..indexing.sizes import current
from ..indexing.strides import dense_strides
from ..ir import OPS, Graph, GraphBuilder, GraphError, Node
from ..ir.builder import resized
from ..ir.graph import Shape, ancestors, with_outputs
from ..repro import Repro

_CPU = torch.device("cpu")
Result = Node | tuple[Node, Node]  # An output, or the target and the value of an update.
Source = tuple[Argument, Tensor | None]  # How an input is described, and its real contents if they are known.
Attributes = Callable[[Node, list[Node]], Mapping[str, Any]]


@dataclass(frozen=True)
class Case:
    """A repro, and the real contents of its tensors by position if they were saved."""

    repro: Repro
    data: Mapping[int, Tensor] | None = None

    @property
    def graph(self) -> Graph:
        return self.repro.graph

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op not in ("input", "scalar", "constant")]

    @property
    def results(self) -> list[Result]:
        return [*self.graph.outputs, *self.graph.updates]


def keep_results(case: Case, results: Sequence[Result]) -> Case:
    """Keeps only these outputs and updates, and what they need. Any node may become an output."""
    return _rebuild(case, results)


def keep_prefix(case: Case, count: int) -> Case:
    """Keeps the first `count` ops. The values that later ops would have read become outputs."""
    kept, dropped = case.ops[:count], case.ops[count:]
    needed = {arg for node in dropped for arg in node.args} | set(case.graph.outputs) | {kept[-1]}
    return _rebuild(case, [node for node in kept if node in needed])


def cut(case: Case, nodes: Collection[Node]) -> Case:
    """Turns these nodes into inputs. They get their real values if the data was saved, and integers their range."""
    results = [result for result in case.results if result not in nodes]
    reached = set(ancestors(_roots(results), stop=lambda node: node in nodes))
    frontier = [node for node in nodes if node in reached]
    known = tuple(node for node in frontier if case.data is not None or not node.dtype.is_floating_point)
    values: dict[Node, Tensor] = {}
    if known:
        part = with_outputs(case.graph, known)
        args = make_arguments(case.repro.args, _CPU, data=case.data)
        values = dict(zip(known, Reference(part, args, _CPU).native(), strict=True))
    sources: dict[Node, Source] = {}
    for node in frontier:
        value = values[node].contiguous() if node in values else None
        described = Input(
            node.shape, dense_strides(node.shape), node.dtype, values=None if value is None else read_values(value)
        )
        sources[node] = described, value
    return _rebuild(case, results, sources=sources)


def bypass(case: Case, nodes: Collection[Node]) -> Case:
    """Replaces each of these nodes by one of its operands with the same shape and dtype, if it has one."""
    stand_ins: dict[Node, Node] = {}
    for node in nodes:
        fitting = [arg for arg in node.args if (arg.shape, arg.dtype) == (node.shape, node.dtype)]
        if fitting:
            stand_ins[node] = max(fitting, key=lambda arg: arg.id)
    return _rebuild(case, case.results, stand_ins=stand_ins)


def sizes(case: Case) -> list[int]:
    """The lengths of axes that `resize` could shorten, longest first."""
    return sorted({size for node in case.graph.nodes for size in node.shape if size > 1}, reverse=True)


def resize(case: Case, old: int, new: int, *, keep_strides: bool = False) -> Case:
    """Shortens every axis of length `old` to `new`, and adjusts the ops' attributes to match."""
    lengths = _new_lengths(case.graph, old, new)

    def mapped(shape: Shape) -> Shape:
        return _mapped(shape, lengths)

    def attributes(node: Node, operands: list[Node]) -> Mapping[str, Any]:
        attrs = dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = mapped(node.shape)
        if node.op == "iota":
            (attrs["length"],) = mapped(node.shape)
        elif node.op == "reshape":
            attrs["shape"] = _refitted(attrs["shape"], operands[0].numel)
        elif node.op == "broadcast":
            inherited = dict(zip(attrs["axes"], zip(node.args[0].shape, operands[0].shape, strict=True), strict=True))
            attrs["shape"] = tuple(
                inherited[axis][1] if inherited.get(axis, (1,))[0] != 1 else size
                for axis, size in enumerate(attrs["shape"])
            )
        elif node.op == "slice":
            scales = list(zip(operands[0].shape, node.args[0].shape, strict=True))
            for end in ("start", "stop"):
                attrs[end] = tuple(_scaled(at, now, was) for at, (now, was) in zip(attrs[end], scales, strict=True))
        elif node.op == "window":
            (attrs["size"],) = mapped((attrs["size"],))
        elif "k" in attrs:
            axis = attrs["axis"] if "axis" in attrs else attrs["axes"][0]
            attrs["k"] = min(*mapped((attrs["k"],)), current(operands[0].shape[axis]))
            if "rank" in attrs:
                attrs["rank"] = min(attrs["rank"], attrs["k"] - 1)
        return attrs

    shapes = [mapped(node.shape) for node in case.graph.inputs]
    return _rebuild(case, case.results, sources=_shortened(case, shapes, lengths, keep_strides), attributes=attributes)


def _mapped(shape: Shape, lengths: Mapping[int, int]) -> Shape:
    return tuple(lengths.get(current(size), size) for size in shape)


def _new_lengths(graph: Graph, old: int, new: int) -> dict[int, int]:
    """The new length for each old one. A padded axis, a number of windows and a `k` follow the axis they come from."""
    lengths = {old: new}
    for node in graph.nodes:
        if node.op in ("pad", "window", "topk", "argtopk"):
            x, attrs = replace(node.args[0], shape=_mapped(node.args[0].shape, lengths)), dict(node.attrs)
            if node.op == "window":
                (attrs["size"],) = _mapped((attrs["size"],), lengths)
            elif "k" in attrs:
                attrs["k"] = min(*_mapped((attrs["k"],), lengths), x.shape[attrs["axis"]])
            shape, _ = OPS[node.op].infer(x, *node.args[1:], **attrs)
            lengths = {was: now for was, now in zip(node.shape, shape, strict=True) if now < was} | lengths
    return lengths


def resize_symbol(case: Case, old: int, new: int, *, keep_strides: bool = False) -> Case:
    """Gives the value `new` to each size that changes between calls and is `old` in this one."""
    values = [new if size == old else size for size in case.graph.sizes]
    try:
        shapes = [node.shape for node in resized(case.graph, values).inputs]
    except ZeroDivisionError:
        raise GraphError("a divisor has become zero") from None
    if any(any(map(operator.gt, shape, node.shape)) for shape, node in zip(shapes, case.graph.inputs, strict=True)):
        raise GraphError("an input has grown")
    return _rebuild(case, case.results, sources=_shortened(case, shapes, {old: new}, keep_strides), symbols=values)


def make_static(case: Case) -> Case:
    """The kernels are then made for these sizes alone."""
    return Case(replace(case.repro, graph=replace(case.graph, template=None, sizes=())), case.data)


def _scaled(position: int, now: int, was: int) -> int:
    return position if now == was else position * now // max(was, 1)


def _shortened(
    case: Case, shapes: Sequence[Shape], lengths: Mapping[int, int], keep_strides: bool
) -> dict[Node, Source]:
    sources = _sources(case)
    for shape, (node, (arg, value)) in zip(shapes, sources.items(), strict=True):
        if isinstance(arg, Input):
            strides = arg.strides if keep_strides or shape == arg.shape else _dense_like(shape, arg.strides)
            value = None if value is None else value[tuple(map(slice, shape))]
            values = arg.values
            for old, new in lengths.items():
                if values and new <= bounds(values)[-1][1] < old:  # They may be indices into a shortened axis.
                    values, value = _capped(values, new - 1), None if value is None else value.clamp(max=new - 1)
            sources[node] = replace(arg, shape=shape, strides=strides, values=values), value
    return sources


def plain_layout(case: Case, nodes: Collection[Node]) -> Case:
    """Makes these inputs contiguous and aligned, each in memory of its own."""
    sources = _sources(case)
    for node in nodes:
        arg, value = sources[node]
        if isinstance(arg, Input):
            plain = replace(arg, strides=dense_strides(arg.shape), offset=0, storage=None)
            sources[node] = plain, None if value is None else value.expand(arg.shape).contiguous()
    return _rebuild(case, case.results, sources=sources)


def _dense_like(shape: Shape, like: Shape) -> Shape:
    """Strides without gaps, with the order and the expanded axes of `like`."""
    order = sorted(range(len(shape)), key=lambda axis: -like[axis])
    strides = dense_strides([size if step else 1 for size, step in zip(shape, like, strict=True)], order)
    return tuple(stride if step else 0 for stride, step in zip(strides, like, strict=True))


def _refitted(shape: Shape, numel: int) -> Shape:
    """`shape`, with its longest possible axis changed so that it holds `numel` elements."""
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        others = math.prod(shape[:axis] + shape[axis + 1 :])
        if others and numel % others == 0:
            return (*shape[:axis], numel // others, *shape[axis + 1 :])
    return shape


def _capped(values: Values, most: int) -> Values:
    return values_within(sorted({(min(first, most), min(last, most)) for first, last in bounds(values)}))


def _sources(case: Case) -> dict[Node, Source]:
    described = enumerate(zip(case.graph.inputs, case.repro.args, strict=True))
    return {node: (arg, (case.data or {}).get(position)) for position, (node, arg) in described}


def _roots(results: Sequence[Result]) -> list[Node]:
    return [node for result in results for node in (result if isinstance(result, tuple) else (result,))]


def _rebuild(
    case: Case,
    results: Sequence[Result],
    *,
    sources: Mapping[Node, Source] | None = None,
    stand_ins: Mapping[Node, Node] | None = None,
    attributes: Attributes = lambda node, operands: node.attrs,
    symbols: Sequence[int] | None = None,
) -> Case:
    """Builds the graph of `results`, without the inputs that it does not need.

    Nodes in `sources` become inputs, and those in `stand_ins` are replaced. `attributes` gives each op's new ones.
    Sizes that change between calls go on doing so, with the values `symbols` if those are given.
    """
    if not results:
        raise GraphError("nothing is left")
    sources, stand_ins = _sources(case) | dict(sources or {}), stand_ins or {}
    needed = set(_roots(results))
    for node in reversed(case.graph.nodes):
        if node in needed and node not in sources:
            needed.update([stand_ins[node]] if node in stand_ins else node.args)

    builder, new = GraphBuilder(), dict[Node, Node]()
    own_sizes = [builder.size(size) for size in symbols or case.graph.sizes]
    with_symbols = resized(case.graph, own_sizes) if own_sizes else case.graph
    symbolic = dict(zip(case.graph.nodes, with_symbols.nodes, strict=True))
    args: list[Argument] = []
    data = {}
    for node in filter(needed.__contains__, case.graph.nodes):
        if node in sources:
            arg, value = sources[node]
            if isinstance(arg, Input) and node.op != "scalar":
                pairs = zip(symbolic[node].shape, arg.shape, strict=True)
                new[node] = builder.input(tuple(a if current(a) == b else b for a, b in pairs), node.dtype)
            else:
                new[node] = builder.scalar(node.dtype)
            if value is not None:
                data[len(args)] = value
            args.append(arg)
        elif node in stand_ins:
            new[node] = new[stand_ins[node]]
        else:
            operands = [new[arg] for arg in node.args]
            new[node] = builder.apply(node.op, *operands, **attributes(symbolic[node], operands))
    for target, update in (result for result in results if isinstance(result, tuple)):
        builder.update(new[target], new[update])
    graph = builder.build(*(new[result] for result in results if isinstance(result, Node)))
    return Case(replace(case.repro, graph=graph, args=args), None if case.data is None else data)
