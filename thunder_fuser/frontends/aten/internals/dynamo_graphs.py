"""What Dynamo's graph says about its nodes, before AOTAutograd traces it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

_DIFFERENTIATING = ("grad", "backward", "_make_dual", "make_dual", "_enter_dual_level", "_grad_increment_nesting")
_BATCHING = "_vmap_increment_nesting"
_NESTED_REGION = "invoke_subgraph"


def example_of(argument: Any) -> Any:
    """What eager gives for a node, as a fake tensor or a symbolic number. Any other argument is returned as it is."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def is_plain_tensor(example: Any) -> bool:
    """It is no subclass, and no `vmap` or `grad` wraps it."""
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested


def shares_memory(node: fx.Node, tensor: fx.Node) -> bool:
    """Whether any tensor that `node` gives has the storage of `tensor`."""
    given = (x for x in tree_leaves(example_of(node)) if isinstance(x, torch.Tensor))
    # A subclass may wrap any tensor.
    return any(not is_plain_tensor(x) or x.untyped_storage() is example_of(tensor).untyped_storage() for x in given)


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def is_written_data(node: fx.Node) -> bool:
    """Whether it is some tensor's `.data`, and the graph writes it. Such a tensor counts its own writes."""
    return name_of(node) == "_get_data_attr" and is_plain_tensor(data := example_of(node)) and data._version > 0


def inline_nested_regions(module: fx.GraphModule) -> None:
    """AOTAutograd would cut each `nested_compile_region` in two by itself. Equal layers share their plans anyway."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and name_of(node) == _NESTED_REGION:
                    node.target = _call_region
                    part.recompile()


def _call_region(body: fx.GraphModule, identifier: str, *operands: Any) -> Any:
    return body(*operands)


def traced_inline(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The module, and the bodies of its checkpoints and nested regions, whose ops end up in AOTAutograd's one graph.

    A checkpoint with a policy of the user's is left out, since that policy has to see torch's own ops.
    """
    yield module
    for node in module.graph.nodes:
        if node.target in (tag_activation_checkpoint, _call_region):
            body: Any = module.get_submodule(node.args[0].target)
            if "_checkpoint_context_fn" not in body.meta:
                yield from traced_inline(body)


def transforms(node: fx.Node) -> bool:
    """Whether it takes a derivative inside the graph, or starts one of `torch.func`'s transforms."""
    return node.op != "placeholder" and name_of(node) in (*_DIFFERENTIATING, _BATCHING)


def changes_metadata(node: fx.Node) -> bool:
    """Whether it changes a shape in place, as `unsqueeze_` does. That changes the example of an earlier node too."""
    name = name_of(node).partition(".")[0]
    if not node.op.startswith("call") or not name.endswith("_") or name.endswith("__") or name == "detach_":
        return False
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())
