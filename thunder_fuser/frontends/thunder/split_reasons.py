"""Why thunderfx gave a piece of a graph to Inductor. The reason is kept on the node, which takes it into its piece."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ...program.sources import users_frame
from .sources import at_line
from .tracing.checkpoints import CHECKPOINT
from .tracing.fx_graphs import bodies

_KEY = "thunder_fuser_split_reason"
_EAGER = "thunder_fuser_runs_eagerly"
_ENCLOSING = {
    CHECKPOINT: "a checkpoint",
    torch.ops.higher_order.autograd_function_apply: "a custom autograd.Function",
}


def note(node: fx.Node, reason: str) -> None:
    node.meta[_KEY] = f"{_name(node)}{_place(node)}: {reason}"


def note_eager(node: fx.Node) -> None:
    node.meta[_EAGER] = True


def is_eager(piece: fx.GraphModule) -> bool:
    """Whether it holds a call that Inductor must not get either."""
    return any(_EAGER in node.meta for node in piece.graph.nodes if node.op.startswith("call"))


def note_transform(first: fx.Node) -> None:
    node = next((x for x in first.graph.nodes if x >= first and x.meta.get("stack_trace")), first)
    first.meta[_KEY] = f"a transform of torch.func{_place(node)}: Thunder cannot trace one"


def note_thunders(node: fx.Node, reason: Any) -> None:
    """`reason` is Thunder's `SplitReason`. One that we have noted, for the node or inside it, says more."""
    inner = [cause for body in bodies(node) for cause in _causes(body)]
    if inner:
        node.meta[_KEY] = f"all of {_name(node)}, since it holds {inner[0]}"
    elif _KEY not in node.meta:
        error = (getattr(reason, "exception", None) or "").strip().partition("\n")[0]
        note(node, f"Thunder fails to trace this call ({error})" if error else "Thunder has no decomposition for it")


def pieces_left_out(infos: list[Any]) -> Iterator[str]:
    """A line for each piece that Thunder does not run. `infos` has Thunder's `SubgraphInfo` for each graph."""
    for number, info in enumerate(infos):
        for name, piece in info.original_split_graph_module.split_graph_module.named_children():
            compiled = info.submodule_to_compiled_functions.get(piece)
            if compiled is None or compiled.compiler.name == "THUNDER":
                continue
            is_uncompiled = isinstance(compiled.compiled_fn, fx.GraphModule) or is_eager(piece)
            fate = "runs eagerly, as Inductor cannot compile it" if is_uncompiled else "went to Inductor"
            yield f"piece {name.removeprefix('submod_')} of graph {number} {fate}: {why_left_out(piece)}"


def why_left_out(piece: fx.GraphModule) -> str:
    return "; ".join(_causes(piece)) or _start(piece)


def _causes(module: fx.GraphModule) -> list[str]:
    return list(dict.fromkeys(node.meta[_KEY] for node in module.graph.nodes if _KEY in node.meta))


def _start(piece: fx.GraphModule) -> str:
    """Nothing is noted where the splitter refuses a node without asking about it."""
    first = next(node for node in piece.graph.nodes if node.op.startswith("call"))
    return f"it starts with {_name(first)}{_place(first)}"


def _name(node: fx.Node) -> str:
    return _ENCLOSING.get(node.target) or str(getattr(node.target, "__name__", node.target))


def _place(node: fx.Node) -> str:
    frame = users_frame(node.meta.get("stack_trace") or "")
    return at_line(frame) if frame else ""
