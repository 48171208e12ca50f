"""Translates the nodes of ATen graphs to the statements of a program."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...composites import Traced
from ...composites.table import fits
from ...indexing.sizes import Formula, current
from ...ir import GraphError
from ...ir.graph import Number
from ...ir.infer import require
from ...program import Call, Op, Program, ProgramBuilder, Value
from ...program.dataflow import needed
from ...program.passes.attention import MaskPattern, mask_pattern
from ...program.products import LEFT_TO_TORCH
from ...program.statements import UNKNOWN_SIZE
from ...program.storage import Storage
from .calls import Unfused, call_of, leaves, name_of, reason_about
from .graphs import SIZE_QUERIES, WRITES, AtenGraph, Demand, is_left_to_cublas, is_view, only_allocates, refusal
from .internals.tracing import SYMBOLIC, OpOverload, apart_from_the_caller, tree_leaves
from .memory import Memory, is_dense
from .ops import translation_for
from .sizes import Sizes, is_strided, told_sizes
from .substitutes import opaque
from .values import Claims, HostScalar, is_cpu_scalar

_DTYPES_OF_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# What our formulas can compute. Any other function of a size is called on the host in each call.
_ON_FORMULAS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, torch.sym_float)


@dataclass(frozen=True)
class MaskCheck:
    """The translation takes for granted what a constant mask hides, which no guard on sizes can say."""

    mask: Value
    scores: tuple[int, int]
    program: Program
    pattern: MaskPattern

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return mask_pattern(self.mask, self.scores, self.program, Storage(self.program), sizes) is self.pattern


class Translator:
    """The state that the walks over a graph and over its decompositions share: one program, and its memory."""

    def __init__(self, claims: Claims, sizes: Sizes, builder: ProgramBuilder | None = None) -> None:
        self.claims, self.sizes, self.builder = claims, sizes, builder or ProgramBuilder()
        self.memory = Memory(self.builder)
        self.number_dtypes: dict[Value, torch.dtype] = {}
        self.literals: dict[Value, Number] = {}  # The CPU tensors that torch makes of a number, as for `x[0] = 1`.
        self._patterns: dict[tuple[Value, tuple[int, int]], MaskPattern] = {}
        self.checks: list[MaskCheck] = []

    def new_value(self, example: Any, *, requires_grad: bool = False) -> Value:
        """For an input, or for the result of a call."""
        value = self.claims.new_value(example, self.sizes, requires_grad=requires_grad)
        if value.fusible:
            self.memory.strides[value] = strides = self.sizes.strides(example)
            self.memory.note_strides(value, strides)
        elif isinstance(example, SYMBOLIC):
            self.number_dtypes[value] = _DTYPES_OF_NUMBERS[type(example)]
        return value

    def new_values(self, examples: Any) -> Any:
        """A list or a tuple gives a list."""
        if isinstance(examples, list | tuple):
            return [self.new_values(example) for example in examples]
        return self.new_value(examples)

    def constant(self, constant: Any) -> Value:
        value = self.new_value(constant)
        function = partial(constant_result, constant)
        self.builder.append(Call(name="constant", function=function, operands=(), results=(value,)))
        return value

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A block that raises GraphError leaves no statements."""
        start, guesses = len(self.builder.statements), self.sizes.guards.guesses
        try:
            yield
            require(self.sizes.guards.guesses == guesses, "a size depends on data")
        except GraphError:
            del self.builder.statements[start:]
            raise

    def mask_pattern(self, mask: Value, scores: tuple[int, int]) -> MaskPattern:
        if (mask, scores) not in self._patterns:
            program = self.builder.build(())
            pattern = MaskPattern.OTHER
            if not self.sizes.guards.depends_on_data(scores):
                pattern = mask_pattern(mask, scores, program, Storage(program), self.sizes.values)
            if pattern is not MaskPattern.OTHER:
                making = program.with_statements(needed(program.statements, [mask]))
                self.checks.append(MaskCheck(mask, scores, making, pattern))
            self._patterns[mask, scores] = pattern
        return self._patterns[mask, scores]

    def forward_and_backward(self, graph: AtenGraph, operands: Sequence[Value]) -> tuple[Value, opaque.Backward]:
        """For a graph whose last input is the cotangent of its first output. Its other outputs are gradients."""
        walk, (result, *gradients) = Walk(self, graph), graph.outputs
        nodes = [node for node in graph.module.graph.nodes if node.op not in ("placeholder", "output")]
        split = nodes.index(result) + 1
        for node, operand in zip(graph.inputs, operands, strict=False):
            walk.bind(node, operand)
        walk.translate_all(nodes[:split])

        def backward(cotangent: Value) -> Sequence[Value]:
            walk.bind(graph.inputs[-1], cotangent)
            walk.translate_all(nodes[split:])
            return walk.lookup(gradients)

        return walk.lookup(result), backward


class Walk:
    """One pass over the nodes of a graph. Each gives a value, a constant, or a list of those."""

    def __init__(self, translator: Translator, graph: AtenGraph, *, may_call: bool = True) -> None:
        self._may_call = may_call
        self._t, self._graph, self._builder = translator, graph, translator.builder
        self._found: dict[fx.Node, Any] = {}
        self._taken: set[Value] = set()
        self._latest: dict[Value, Value] = {}  # The name of each written argument since its last write.

    def bind(self, node: fx.Node, given: Any) -> None:
        self._found[node] = given
        if isinstance(given, Value):
            self._taken.add(self._t.memory.root(given)[0])

    def lookup(self, argument: Any) -> Any:
        return fx.map_arg(argument, self._found.__getitem__)

    def translate_all(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.translate(node)

    def translate(self, node: fx.Node) -> None:
        statements, memory = self._builder.statements, self._t.memory
        start = len(statements)
        found = self._translated(node)
        memory.note(statements[start:])
        if isinstance(found, Value) and is_strided(node.meta.get("val")):
            strides = self._t.sizes.strides(node.meta["val"])
            if not is_view(node) and node.op != "get_attr":
                found = memory.as_new_tensor(found, strides, self._demand(node), self._taken)
            elif node.args and self._base_of_view(node) in memory.strides:
                memory.strides[found] = strides
            memory.note_strides(found, strides)
        if is_view(node):
            statements[start:] = [replace(s, is_view=True) if isinstance(s, Op) else s for s in statements[start:]]
        if node.target is torch.ops.aten.lift_fresh_copy.default and is_cpu_scalar(node.meta["val"]):
            self._note_literal(node.all_input_nodes[0], found)
        self._found[node] = found

    def _note_literal(self, source: fx.Node, value: Value) -> None:
        if source.op == "get_attr":
            with apart_from_the_caller():
                self._t.literals[value] = operator.attrgetter(str(source.target))(self._graph.module).item()

    def _demand(self, node: fx.Node) -> Demand:
        return self._graph.demands.get(node, Demand.NOTHING)

    def _base_of_view(self, node: Any) -> Any:
        base = self._found[(node.args[0] if node.target is operator.getitem else node).all_input_nodes[0]]
        return base if isinstance(base, Value) else None

    def _translated(self, node: fx.Node) -> Any:
        t, target = self._t, node.target
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(target))(self._graph.module)
            if isinstance(attribute, Tensor):
                self._taken.add(attribute := t.constant(attribute))
            return attribute
        args, kwargs = self.lookup((node.args, node.kwargs))
        has_values = any(isinstance(x, Value) for x in leaves(args, kwargs))
        if target is operator.getitem and not isinstance(args[0], Value):
            return args[0][args[1]]
        if target in SIZE_QUERIES and (size := t.sizes(node.meta["val"])) != UNKNOWN_SIZE:
            return size
        if node in t.sizes.told_by:
            return self._counting_call(node, args, kwargs)
        if isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)) and not has_values:
            return self._arithmetic(node, args, kwargs)
        if target is opaque.FORWARD:
            results, backward = self._graph.definitions[node](t, [*args[1], *args[2]])
            return [backward, *results]
        if target is opaque.BACKWARD:
            return args[0](*args[1])
        if name_of(target) == "_assert_tensor_metadata":  # Tracing has checked it.
            return None
        try:
            with t.attempt():
                return self._fused(node, args, kwargs)
        except GraphError as error:
            if not self._may_call:
                raise
            return self._call(node, args, kwargs, str(error))

    def _arithmetic(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """A function of constants and sizes."""
        sizes, example = self._t.sizes, node.meta["val"]
        formulas = [x for x in leaves(args, kwargs) if isinstance(x, Formula)]
        is_decided = node.target in _COMPARISONS and not sizes.guards.depends_on_data(formulas)
        if not formulas or is_decided or node.target in _ON_FORMULAS:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if isinstance(example, torch.SymInt) and (size := sizes(example)) != UNKNOWN_SIZE:
            return size
        return self._call(node, args, kwargs, "")

    def _counting_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """It has to run even if its results are not read, since other statements may need their sizes."""
        results, builder = self._call(node, args, kwargs, "it makes a size that depends on data"), self._builder
        builder.statements[-1] = replace(builder.statements[-1], is_effect=True, recomputable=False)  # type: ignore[call-arg]
        for result, example in zip(tree_leaves(results), tree_leaves(node.meta["val"]), strict=True):
            told = (pair for pair in told_sizes(example) if pair[0] in self._t.sizes.told_by[node])
            builder.counts |= {str(symbol): (result, axis) for symbol, axis in told}
        return results

    def _fused(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        t, example = self._t, node.meta.get("val")
        translation, expansion = translation_for(node.target), self._graph.expansions.get(node)
        require(translation or expansion or node.target in WRITES, "it has no kernel form")
        reason = refusal(node, t.claims)
        require(reason is None, reason or "")
        outs = [t.claims.new_value(x, t.sizes) for x in tree_leaves(example) if isinstance(x, Tensor)]
        operands = [x for x in leaves(args, kwargs) if isinstance(x, Value)]
        require(all(UNKNOWN_SIZE not in x.shape for x in (*outs, *operands)), "a size depends on data")
        require(not (self._demand(node) and only_allocates(node)), "it only allocates")
        if node.target in WRITES:
            return self._write(*args[:2])
        if isinstance(example, Tensor) and self._demand(node) and not is_view(node):
            layout = outs[0].shape, t.sizes.strides(example)
            if t.sizes.guards.depends_on_data(layout):
                layout = current(layout)  # Whether it has gaps does not depend on a count, so any value will do.
            is_plain = is_dense(*layout) and not t.sizes(example.storage_offset())
            require(is_plain, "its result has gaps between its elements")
        made = self._expanded(expansion, node) if expansion else self._from_table(node, outs, args, kwargs)
        pairs = zip(made, example, strict=True) if isinstance(example, list | tuple) else [(made, example)]
        for ours, theirs in pairs:
            if ours is not None and theirs is not None:
                expected = t.sizes.all(theirs.shape), theirs.dtype
                require((ours.shape, ours.dtype) == expected, f"torch expects {expected} where we make {ours}")
        return made

    def _expanded(self, graph: AtenGraph, call: fx.Node) -> Any:
        walk = Walk(self._t, graph, may_call=graph.has_calls)
        operands = [x for x in leaves(call.args, call.kwargs) if isinstance(x, fx.Node)]
        for node, operand in zip(graph.inputs, operands, strict=True):
            walk.bind(node, self._found[operand])
        walk.translate_all(node for node in graph.module.graph.nodes if node.op not in ("placeholder", "output"))
        return walk.lookup(graph.outputs)

    def _from_table(self, node: fx.Node, outs: Sequence[Value], args: Any, kwargs: Any) -> Any:
        translation, device = translation_for(node.target), outs[0].device
        assert translation is not None and device is not None
        require(not is_left_to_cublas(node, self._t.claims), f"it {LEFT_TO_TORCH}")
        traced: dict[Value, Traced] = {}

        def as_traced(x: Any) -> Any:
            if isinstance(x, Value) and x not in traced:
                is_usable = x.is_tensor or (translation.takes_numbers and x in self._t.number_dtypes)
                require(is_usable, "an argument is known only at run time")
                traced[x] = self._on(device, x)
            return traced[x] if isinstance(x, Value) else x

        args, kwargs = fx.node.map_aggregate((args, kwargs), as_traced)  # type: ignore[misc]
        is_single = isinstance(node.meta["val"], Tensor)
        out = [Traced(self._builder, value) for value in outs]
        args = (out[0] if is_single else out, *args)
        require(fits(translation.function, args, kwargs), "it has arguments that no kernel takes")
        made = translation.function(*args, **kwargs)
        return made.value if is_single else [x.value for x in made]

    def _on(self, device: torch.device, value: Value) -> Traced:
        if value.device == device:
            return Traced(self._builder, value)
        dtype = value.dtype or self._t.number_dtypes[value]
        return HostScalar(self._builder, self._t.literals.get(value, value), dtype, device)

    def _write(self, target: Any, source: Any) -> Any:
        if not isinstance(target, Value):
            return [self._write(*pair) for pair in zip(target, source, strict=True)]
        assert target.device is not None and target.dtype is not None
        new = self._on(target.device, source).to(target.dtype).broadcast(target.shape).value
        self._latest[target] = self._builder.write(new, self._latest.get(target, target), differentiable=False)
        return self._latest[target]

    def _call(self, node: fx.Node, args: Any, kwargs: Any, cause: str) -> Any:
        example = node.meta.get("val")
        results = None if example is None else self._t.new_values(example)
        made = [x for x in tree_leaves(results) if x is not None and x.is_tensor]
        # Arithmetic on numbers belongs on the host, and a view is no work.
        is_work = any(x.shape or x.device.type != "cpu" for x in made) and not is_view(node)
        name = name_of(node.target) if not isinstance(node.target, OpOverload) else _qualified(node.target)
        reason = reason_about(name, cause) if is_work else None
        self._builder.append(call_of(node, args, kwargs, results, Unfused(reason)))
        return results


def constant_result(constant: Any) -> tuple[Any]:
    return (constant,)


def _qualified(op: OpOverload) -> str:
    return name_of(op) if op.namespace == "aten" else f"{op.namespace}::{name_of(op)}"
