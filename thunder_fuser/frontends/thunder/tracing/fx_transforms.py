"""Finds the stretches of dynamo's graph that run under a transform of `torch.func`, such as `vmap` or `grad`.

Their tensors are wrapped, and their first call changes a state that their last one restores. So no cut may lie inside.
"""

from __future__ import annotations

from torch import fx

_OPENING = ("_increment_nesting", "_enter_dual_level", "_saved_tensors_hooks_disable")
_CLOSING = ("_decrement_nesting", "_exit_dual_level", "_saved_tensors_hooks_enable")
_PREPARING = "lazy_load_decompositions"


def transformed_nodes(graph: fx.Graph) -> list[fx.Node]:
    found, depth = [], 0
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
        if name.endswith(_OPENING):
            depth += 1
        if node.op.startswith("call") and (depth or name == _PREPARING):
            found.append(node)
        if depth and name.endswith(_CLOSING):
            depth -= 1
    return found
