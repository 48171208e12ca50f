"""What we change in a piece of thunderfx's graph, just before Thunder compiles it."""

from __future__ import annotations

import sys

import thunder.torch as ltorch
import torch
from torch import Tensor, fx

from .lookasides import lookasides

OURS = "thunder_fuser"  # A key in the `meta` of each node of a graph for which our executor is listed.


def prepare(piece: fx.GraphModule, whole: fx.GraphModule) -> None:
    if not any(OURS in node.meta for node in piece.graph.nodes):
        return
    for node in piece.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        body = node.args[0]
        _look_aside(getattr(piece, body.target) if body.op == "get_attr" else getattr(whole, body.name))
    _keep_dtypes(piece)


def _look_aside(body: fx.GraphModule) -> None:
    """Thunder runs a checkpoint's body without its interpreter, and so without our lookasides."""
    table = lookasides()
    # By now Thunder has put its symbols in the place of torch's functions.
    table = {ltorch._torch_to_thunder_function_map.get(function): table[function] for function in table} | table
    for node in body.graph.nodes:
        target = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
        if node.op.startswith("call") and target is not None and target in table:
            node.op, node.target = "call_function", table[target]
    sys.modules["thunder.dynamo.utils"].recompile_graph(body)


def _keep_dtypes(piece: fx.GraphModule) -> None:
    """Inductor compiles the next piece for eager's dtypes, and would misread the memory of any other."""
    (output,) = piece.graph.find_nodes(op="output")
    for result in output.all_input_nodes:
        if isinstance(example := result.meta.get("example_value"), Tensor):
            with piece.graph.inserting_before(output):
                converted = piece.graph.call_function(_in_dtype, (result, example.dtype))
            converted.meta.update(result.meta)
            output.replace_input_with(result, converted)
    sys.modules["thunder.dynamo.utils"].recompile_graph(piece)


def _in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
