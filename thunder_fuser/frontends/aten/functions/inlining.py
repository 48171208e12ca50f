"""A call of a torch function and its gradient as ops of a program, by way of torch's own ATen graph for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from ....ir import GraphError
from ....ir.infer import require
from ....program import Op, ProgramBuilder, Value
from ..calls import name_of, reason_about
from ..decompositions import decomposition_for
from ..graphs import AtenGraph, Demand, Expander, only_allocates
from ..internals.tracing import OpOverload, faking, schema_of, trace, unwatched
from ..ops import translation_for
from ..sizes import GraphSymbols, Sizes
from ..translator import Translator, Walk
from ..values import Claims
from .call import TorchCall
from .examples import contiguous
from .strides import laid_out_as_in_eager

Backward = Callable[[Sequence[Value]], list[Value]]  # From the cotangents to the gradients.


class Inlined:
    """The outputs at `used` have a cotangent, and the operands at `wanted` get a gradient.

    The constructor raises GraphError unless all of it can be fused. Torch's own kernels beat half a decomposition.
    """

    def __init__(self, call: TorchCall, claims: Claims, wanted: Sequence[int], used: Sequence[int]) -> None:
        self._call, self._claims = call, claims
        require(not call.is_guess, "it reads data on the host")
        for kind in (*map(call.tensor, range(len(call.operands))), *call.outputs):
            reason = claims.type_refusal(kind.dtype, kind.device) if kind.shape or kind in call.outputs else None
            require(reason is None, reason or "")
        with faking():
            self._graph = _analysed(_traced(call, wanted, used), claims)
        positions = {node: at for at, node in enumerate(self._graph.inputs)}
        made_from = (_ancestors([output]) & positions.keys() for output in self._graph.outputs[: len(call.outputs)])
        self._reads = [tuple(sorted(positions[node] for node in nodes)) for nodes in made_from]
        builder = ProgramBuilder()
        _, backward = self.translate(builder, [_value(claims, *kind) for kind in call.operands])  # type: ignore[misc]
        backward([_value(claims, *call.outputs[at]) for at in used])
        require(all(isinstance(statement, Op) for statement in builder.statements), "it holds a constant tensor")

    def translate(self, builder: ProgramBuilder, operands: Sequence[Value]) -> tuple[list[Value], Backward]:
        graph, count = self._graph, len(self._call.outputs)
        sizes = Sizes(GraphSymbols(graph.module.graph, ()), (), symbolic=False)
        walk = Walk(Translator(self._claims, sizes, builder), graph, may_call=False)
        done = set(graph.inputs)

        def computed(inputs: Sequence[fx.Node], given: Sequence[Value], outputs: Sequence[fx.Node]) -> list[Value]:
            for node, value in zip(inputs, given, strict=True):
                walk.bind(node, value)
            needed = _ancestors(outputs) - done
            done.update(needed)
            for node in (node for node in graph.module.graph.nodes if node in needed):
                try:
                    walk.translate(node)
                except GraphError as error:
                    raise GraphError(_about(node, str(error))) from None
            return list(walk.lookup(outputs))

        def backward(cotangents: Sequence[Value]) -> list[Value]:
            return computed(graph.inputs[len(operands) :], cotangents, graph.outputs[count:])

        outputs = computed(graph.inputs[: len(operands)], operands, graph.outputs[:count])
        return laid_out_as_in_eager(self._call, builder, operands, outputs, self._reads), backward


@cache
def inlined(call: TorchCall, claims: Claims, wanted: tuple[int, ...], used: tuple[int, ...]) -> Inlined | str:
    """The call as ops, or else the reason why torch has to run it."""
    try:
        return Inlined(call, claims, wanted, used)
    except GraphError as error:
        reason = str(error)
        return reason if reason.startswith(f"{call.name} ") else reason_about(call.name, reason)


def _value(claims: Claims, shape: Any, dtype: torch.dtype, device: torch.device) -> Value:
    return Value(shape, dtype, device, fusible=claims.type_refusal(dtype, device) is None)


def _about(node: fx.Node, cause: str) -> str:
    return reason_about(name_of(node.target), cause)


def _traced(call: TorchCall, wanted: Sequence[int], used: Sequence[int]) -> fx.GraphModule:
    """A pure graph from the operands and the cotangents to the outputs and the gradients."""
    count = len(call.operands)

    def joint(*given: Tensor) -> list[Tensor]:
        operands = [x.detach().requires_grad_() if at in wanted else x for at, x in enumerate(given[:count])]
        with torch.enable_grad(), unwatched():
            outputs = call.pure(*operands)
        tracked = [(outputs[at], g) for at, g in zip(used, given[count:], strict=True) if outputs[at].requires_grad]
        leaves = [operands[at] for at in wanted]
        if not tracked:
            return [*outputs, *map(torch.zeros_like, leaves)]
        roots, cotangents = zip(*tracked, strict=True)
        gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)
        return [*outputs, *(torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True))]

    examples = [*call.examples(), *(contiguous(call.outputs[at]) for at in used)]
    try:
        module = trace(joint, examples)
        if any(isinstance(n.target, OpOverload) and schema_of(n.target).is_mutable for n in module.graph.nodes):
            module = trace(torch.func.functionalize(module), examples)
    except Exception as error:  # Torch then runs the call, and raises if eager would.
        raise GraphError(f"torch cannot trace {'its gradient' if wanted else 'it'}") from error
    return module


def _analysed(module: fx.GraphModule, claims: Claims) -> AtenGraph:
    # A node without a result checks its operands, which no kernel of ours would do.
    module.graph.eliminate_dead_code(lambda node: node.op != "call_function" or _is_check(node))
    for node in module.graph.nodes:
        is_op = isinstance(node.target, OpOverload)
        if is_op and not translation_for(node.target) and not decomposition_for(node):
            raise GraphError(_about(node, "it has no kernel form"))
    require(not any(map(only_allocates, module.graph.output_node().all_input_nodes)), "it only allocates")
    return Expander(claims).analysed(module, Demand.NOTHING)


def _is_check(node: fx.Node) -> bool:
    is_op = isinstance(node.target, OpOverload) and name_of(node.target) != "_assert_tensor_metadata"
    return is_op and not schema_of(node.target).returns  # type: ignore[arg-type]


def _ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
