"""What is worked out about an ATen graph once, for all sizes: its decompositions, and whose strides can be seen."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, fx

from ...ir.graph import FLOAT8S
from ...program.products import has_few_rows
from .calls import leaves, name_of, reads_addresses
from .decompositions import PARTIAL, avoid_adding_zeros, avoid_unique, decomposition_for
from .internals.tracing import SYMBOLIC, OpOverload, hint_of, schema_of, trace, tree_leaves
from .ops import translation_for
from .sizes import is_strided
from .substitutes import opaque
from .values import Claims, is_cpu_scalar

aten = torch.ops.aten

SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)
WRITES = (aten.copy_.default, aten._foreach_copy_.default)
# Beside views, only these ops take float8. They convert or move it.
_ON_FLOAT8 = """
_to_copy cat clone convert_element_type copy copy_ embedding flip full gather index index_copy index_put index_select
new_zeros scatter select_backward select_scatter slice_backward slice_scatter where zeros zeros_like
""".split()  # noqa: SIM905


class Demand(IntEnum):
    """What the readers of a tensor need of its memory."""

    NOTHING = 0  # Only fused ops read it.
    STRIDES = 1  # A library reads it, which is quickest with the strides that the graph promises.
    OWN_MEMORY = 2  # It is returned or written. It has those strides, and shares no memory where eager's does not.
    ADDRESSES = 3  # It is read by address, so other strides would give other values.


@dataclass
class AtenGraph:
    module: fx.GraphModule
    expansions: dict[fx.Node, AtenGraph] = field(default_factory=dict)
    definitions: dict[fx.Node, opaque.Definition] = field(default_factory=dict)  # Of the substitutes.
    demands: dict[fx.Node, Demand] = field(default_factory=dict)
    has_calls: bool = False

    @property
    def inputs(self) -> list[fx.Node]:
        return self.module.graph.find_nodes(op="placeholder")

    @property
    def outputs(self) -> Any:
        return self.module.graph.output_node().args[0]


class Expander:
    """Analyses the graphs of one compilation. Equal calls share their decomposition."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._known: dict[str, Any] = {}

    def analysed(self, module: fx.GraphModule, of_outputs: Demand) -> AtenGraph:
        avoid_unique(module.graph)
        avoid_adding_zeros(module.graph)
        graph = AtenGraph(module)
        for node in reversed(module.graph.nodes):
            demand = of_outputs if node.op == "output" else self._demand_of(node, graph)
            for operand in node.all_input_nodes:
                graph.demands[operand] = max(demand, graph.demands.get(operand, demand))
        return graph

    def cached(self, key: Any, examples: Sequence[Any], make: Callable[[], fx.GraphModule]) -> AtenGraph:
        types = [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in examples]
        if (text := repr((key, types))) not in self._known:
            self._known[text] = self.analysed(make(), Demand.NOTHING)
        return self._known[text]

    def _demand_of(self, node: fx.Node, graph: AtenGraph) -> Demand:
        """What `node` needs of its operands. It notes how the node will be translated."""
        target, own = node.target, graph.demands.get(node, Demand.NOTHING)
        if node.op != "call_function" or target is operator.getitem:
            return own
        if target in SIZE_QUERIES or not _has_tensors(node):
            return Demand.NOTHING
        if target is opaque.BACKWARD:
            forward = node.all_input_nodes[0].all_input_nodes[0]
            return Demand.STRIDES if opaque.substitute_of(forward).calls_library else Demand.NOTHING
        if target is opaque.FORWARD:
            substitute = opaque.substitute_of(node)
            graph.definitions[node] = substitute.definition(node, node.args[3], self)  # type: ignore[arg-type]
            return Demand.STRIDES if substitute.calls_library else Demand.NOTHING
        if refusal(node, self._claims) is None:
            translation = translation_for(target)
            if target in WRITES or (translation and not is_left_to_cublas(node, self._claims)):
                return own if is_view(node) else Demand.NOTHING
            if expansion := self._expansion(node):
                graph.expansions[node] = expansion
                graph.has_calls |= expansion.has_calls
                return Demand.STRIDES if expansion.has_calls else Demand.NOTHING
        graph.has_calls = True
        if reads_addresses(target):
            return Demand.ADDRESSES
        if schema_of(target).is_mutable:  # type: ignore[arg-type]
            return Demand.OWN_MEMORY
        return max(own, Demand.STRIDES) if is_view(node) else Demand.STRIDES

    def _expansion(self, node: fx.Node) -> AtenGraph | None:
        """Its decomposition, if all of that can be fused. Half of one would be slower than the op itself."""
        if not (decomposition := decomposition_for(node)):
            return None
        examples = [x.meta.get("val") for x in leaves(node.args, node.kwargs) if isinstance(x, fx.Node)]

        def decomposed(*operands: Any) -> Any:
            given = iter(operands)
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(given))
            # A decomposition may edit a list that it is given, and FX would record a named tuple as one more call.
            results = decomposition(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
            return tuple(results) if isinstance(results, tuple) else results

        key = node.target, fx.map_arg((node.args, node.kwargs), lambda _: "operand")
        try:
            expansion = self.cached(key, examples, lambda: trace(decomposed, examples))
        except Exception:  # It declines these arguments, or reads their data. The op itself still runs.
            return None
        return expansion if node.target in PARTIAL or not expansion.has_calls else None


def _has_tensors(node: fx.Node) -> bool:
    examples = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return not all(isinstance(x, (*SYMBOLIC, int, float)) for x in examples)


def only_allocates(node: fx.Node) -> bool:
    return name_of(node.target).startswith(("empty", "new_empty")) and 0 not in map(hint_of, node.meta["val"].shape)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if translation := translation_for(node.target):
        return translation.is_view
    return isinstance(node.target, OpOverload) and any(result.alias_info for result in schema_of(node.target).returns)


def refusal(node: fx.Node, claims: Claims) -> str | None:
    """Why the node's tensors keep it out of a kernel, or None if they do not."""
    results = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
    if node.target is aten._foreach_copy_.default:
        results = [target.meta["val"] for target in node.args[0]]  # type: ignore[union-attr]
    if not results:
        return "it returns no tensor"
    operands = (each.meta.get("val") for each in node.all_input_nodes)
    tensors = [*results, *(x for x in operands if isinstance(x, Tensor) and not (is_strided(x) and is_cpu_scalar(x)))]
    if len({x.device for x in tensors}) > 1:
        return "the tensors are on different devices"
    if any(x.dtype in FLOAT8S for x in tensors) and not is_view(node) and name_of(node.target) not in _ON_FLOAT8:
        return "it computes on float8"
    return next(filter(None, map(claims.refusal, tensors)), None)


def is_left_to_cublas(node: fx.Node, claims: Claims) -> bool:
    translation = translation_for(node.target)
    if translation is None or not translation.is_matmul or claims.matmul:
        return False
    *biases, x, weight = (tuple(operand.meta["val"].shape) for operand in node.args)  # type: ignore[union-attr]
    is_static = all(type(size) is int for size in (*x, *weight))
    is_linear = not node.kwargs and all(len(bias) == 1 for bias in biases)
    return not (is_static and is_linear and has_few_rows(x, weight))
