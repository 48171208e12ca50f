"""Finds in Dynamo's graph a key or a value that only repeats each head of another tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from ..internals.dynamo_graphs import example_of, is_plain_tensor, name_of, shares_memory
from ..internals.tracing import expression_of

_RESHAPING = ("reshape", "view", "flatten", "contiguous")
# What may use the heads between their repetition and the attention. None of these writes to a tensor.
_HARMLESS = (*_RESHAPING, "getitem", "unsqueeze", "expand", "repeat_interleave", "transpose", "to", "mul", "size")


def unrepeated(heads: fx.Node, attention: fx.Node) -> fx.Node | None:
    """The tensor with each head once, if `heads` is `few[:, :, None].expand(...).reshape(...)` or the like."""
    last = heads
    while name_of(last) in _RESHAPING:
        last = last.args[0]  # type: ignore[assignment]
    first = _first_step(last)
    few: Any = first and first.args[0]
    if not few or not all(is_plain_tensor(example_of(x)) and example_of(x).ndim == 4 for x in (few, heads)):
        return None
    # Under no_grad the repetition would have stopped the gradient.
    if example_of(few).requires_grad != example_of(heads).requires_grad or _shape(few, 1) != _shape(heads, 1):
        return None
    step: Any = first
    while step is not attention:
        uses_heads = any(shares_memory(x, each) for x in step.all_input_nodes for each in (few, heads))
        if uses_heads and (name_of(step) not in _HARMLESS or "out" in step.kwargs or not _is_torchs(step)):
            return None
        step = step.next
    return few


def _is_torchs(node: fx.Node) -> bool:
    """A user's op may have any name."""
    return getattr(node.target, "namespace", "aten") == "aten" and not hasattr(node.target, "overloads")


def _shape(node: Any, without: int | None = None) -> list[Any]:
    return [expression_of(size) for axis, size in enumerate(example_of(node).shape) if axis != without]


def _first_step(last: Any) -> fx.Node | None:
    """The node that reads the few heads, if `last` repeats each of them in a row."""
    if not last.op.startswith("call"):
        return None
    if name_of(last) == "repeat_interleave":
        given = dict(zip(("input", "repeats", "dim"), last.args, strict=False)) | dict(last.kwargs)
        is_uniform = last.args and not isinstance(example_of(given.get("repeats")), Tensor | None)
        return last if is_uniform and given.get("dim") in (1, -3) else None
    if name_of(last) != "expand" or example_of(last).ndim != 5:
        return None
    widened = last.args[0]
    adds_axis = name_of(widened) == "unsqueeze" or (name_of(widened) == "getitem" and _only_adds_axis(widened.args[1]))
    if not adds_axis or example_of(widened).ndim != 5 or not isinstance(example_of(widened.args[0]), Tensor):
        return None
    return widened if _shape(widened.args[0]) == _shape(widened, 2) == _shape(last, 2) else None


def _only_adds_axis(key: Any) -> bool:
    return isinstance(key, tuple) and all(entry is None or entry is ... or entry == slice(None) for entry in key)
