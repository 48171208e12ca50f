"""AOTAutograd traces the forward and the backward as one graph, and deals with aliases, mutation and subclasses.

It then wants that graph cut in two, with a fixed list of saved tensors. What we save depends on the sizes of each
call. So it gets two stand-ins that have the right signatures, and between them it carries one object of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import sympy
import torch
from torch import fx
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, InputMutationAOTOutput
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .idle_wrappers import IdleWrappers
from .tracing import hint_of

if TYPE_CHECKING:
    from .aot_cache import Exchange


@dataclass(frozen=True)
class TracedGraph:
    """A functional graph of ATen ops. Only its last nodes write, and only to its arguments."""

    module: fx.GraphModule
    arguments: list[fx.Node]
    results: list[Any]  # Nodes and constants.
    cotangents: list[fx.Node] = field(default_factory=list)
    gradients: list[Any] | None = None  # None without a backward.
    differentiable: frozenset[fx.Node] = frozenset()  # The arguments that get a gradient.
    overwritten_later: frozenset[fx.Node] = frozenset()  # Those that AOTAutograd writes to after the forward.
    static: frozenset[int] = frozenset()  # The positions of the arguments that keep their address between calls.


class Compiled(Protocol):
    """Both methods empty the list that they get, so that its tensors can be freed early."""

    def forward(self, args: list[Any]) -> tuple[list[Any], Any]:
        """The results, and the state that `backward` gets."""

    def backward(self, state: Any, cotangents: list[Any]) -> list[Any]:
        """A cotangent is None if its result was not used."""


class _State(int):
    """AOTAutograd keeps the integers that a forward saves as they are, so one can carry an object."""

    state: Any
    owner: object  # Tells the graphs apart.


def compile_with_autograd(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_: Callable[[TracedGraph], Compiled],
    exchange: Exchange | None = None,
    stored: Compiled | None = None,
) -> Callable[..., Any]:
    """If `exchange` brings the wrappers of an earlier trace, they are put around `stored` and nothing is traced.

    Otherwise it gets the new ones.
    """
    graph: Any = stored
    owner = object()
    may_lack_cotangents = bool(exchange and exchange.wrappers and exchange.wrappers.may_lack_cotangents)

    def partition(traced: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **others: Any) -> Any:
        nonlocal graph, may_lack_cotangents
        static = frozenset(others.get("static_lifetime_input_indices") or ())
        joint = replace(_joint_graph(traced, len(inputs[0]), num_fwd_outputs), static=static)
        graph, may_lack_cotangents = compile_(joint), _may_lack_cotangents(joint)
        return _stand_ins(joint)

    def inference(traced: fx.GraphModule, _: Any) -> Callable[..., Any]:
        nonlocal graph
        arguments = traced.graph.find_nodes(op="placeholder")
        graph = compile_(TracedGraph(traced, arguments, _outputs(traced), static=_static_positions()))
        return run_inference

    idle_wrappers = IdleWrappers(lambda args: graph.forward(args)[0])
    run_inference = _boxed(lambda args: idle_wrappers.inner(args))

    @_boxed
    def run_forward(args: list[Any]) -> list[Any]:
        carrier = _State()
        carrier.owner = owner
        results, carrier.state = graph.forward(args)
        return [*results, carrier]

    @_boxed
    @torch.compiler.disable  # A backward may be started from inside compiled code.
    def run_backward(args: list[Any]) -> list[Any]:
        with torch._C._DisableAutocast():  # The graph has its casts.
            return graph.backward(args.pop(0).state, args)

    counters["aot_autograd"]["total"] += 1  # By this count DDP knows that the result takes fake tensors once.
    examples = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    # A cotangent with other strides than were guessed is copied. Most have their result's, if that has no gaps.
    are_dense = all(_is_dense(x) for x in examples if isinstance(x, torch.Tensor) and x.requires_grad)
    caching = exchange.active(run_inference, run_forward, run_backward) if exchange else nullcontext()
    with config.patch(guess_tangent_strides_as_outputs=are_dense), caching:
        compiled = aot_module_simplified(
            module,
            example_inputs,
            fw_compiler=exchange.asking_the_cache(lambda *_: run_forward) if exchange else lambda *_: run_forward,
            bw_compiler=lambda *_: run_backward,
            inference_compiler=inference,  # type: ignore[arg-type]
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )
    if exchange and exchange.wrappers:
        exchange.wrappers.may_lack_cotangents = may_lack_cotangents
    has_subclasses = any(map(is_traceable_wrapper_subclass, (*example_inputs, *examples)))
    if may_lack_cotangents and not has_subclasses:
        return _without_zero_cotangents(compiled, owner)
    return compiled if has_subclasses else idle_wrappers.outer(compiled)


def _boxed(function: Any) -> Any:
    function._boxed_call = True  # It takes one list of arguments.
    return function


def _static_positions() -> frozenset[int]:
    metadata = TracingContext.get().fw_metadata
    return frozenset(metadata.static_input_indices if metadata else ())


def _outputs(module: fx.GraphModule) -> list[Any]:
    return tree_leaves(module.graph.output_node().args)


def _may_lack_cotangents(graph: TracedGraph) -> bool:
    """Whether there are several, and we would know the shape of any that is missing."""
    examples = [x for node in graph.cotangents if isinstance(x := node.meta.get("val"), torch.Tensor)]
    are_known = all(x.layout == torch.strided and not free_unbacked_symbols(x) for x in examples)
    return len(examples) > 1 and are_known


def _is_dense(example: torch.Tensor) -> bool:
    """Symbolic sizes may yet be fixed, and to ask about them would add guards. So it goes by this call's."""
    if example.layout != torch.strided or example.is_nested or free_unbacked_symbols(example):
        return False
    shape: Any = list(map(hint_of, example.shape))
    strides: Any = list(map(hint_of, example.stride()))
    return torch.ops.aten.is_non_overlapping_and_dense(torch.empty_strided(shape, strides, device="meta"))


def _without_zero_cotangents(compiled: Callable[..., Any], owner: object) -> Callable[..., Any]:
    """Autograd would fill a cotangent with zeros for each unused result, such as the logits beside a loss."""

    def run(*args: Any) -> Any:
        results = compiled(*args)
        for result in results:
            node: Any = getattr(result, "grad_fn", None)
            if any(type(x) is _State and x.owner is owner for x in getattr(node, "symints", ())):
                node.set_materialize_grads(False)
                break
        return results

    return run


def _joint_graph(module: fx.GraphModule, argument_count: int, result_count: int) -> TracedGraph:
    inputs, outputs = module.graph.find_nodes(op="placeholder"), _outputs(module)
    arguments = inputs[:argument_count]
    descriptions = zip(module.graph.output_node().meta["desc"], outputs, strict=True)
    described = [_base(description) for description, output in descriptions if output is not None]
    differentiated = {_base(each.grad_of) for each in described if isinstance(each, GradAOTOutput)}
    written = {_base(each.mutated_input) for each in described if isinstance(each, InputMutationAOTOutput)}
    return TracedGraph(
        module,
        arguments,
        outputs[:result_count],
        inputs[argument_count:],
        outputs[result_count:],
        frozenset(node for node in arguments if _base(node.meta["desc"]) in differentiated),
        frozenset(node for node in arguments if _base(node.meta["desc"]) in written),
    )


def _base(description: Any) -> Any:
    """For a tensor inside a subclass, the description of the subclass."""
    while hasattr(description, "base"):
        description = description.base
    return description


def _stand_ins(graph: TracedGraph) -> tuple[fx.GraphModule, fx.GraphModule]:
    shape_env = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    state = fx.Graph().placeholder("state")
    state.meta["val"] = torch.SymInt(SymNode(sympy.Integer(0), shape_env, int, 0))
    forward = _stand_in(graph.arguments, [*graph.results, state])
    return forward, _stand_in([state, *graph.cotangents], graph.gradients or [])


def _stand_in(inputs: Sequence[fx.Node], outputs: Sequence[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in inputs}
    for node in outputs:
        if isinstance(node, fx.Node) and node not in copies:
            copies[node] = graph.call_function(_opaque)
            copies[node].meta["val"] = node.meta.get("val")
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
    return fx.GraphModule({}, graph)


def _opaque() -> None:
    raise RuntimeError("compiled autograd cannot trace a backward of thunder_fuser's; turn compiled autograd off")


def checkpoint_of(node: fx.Node) -> tuple[int | None, bool]:
    """The identity of the checkpoint that a forward node is in, and whether the backward may compute it again."""
    policy, identity = node.meta.get("recompute"), node.meta.get("ac_graph_id")
    if policy in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE):
        return identity or 0, True
    return identity, policy is None
