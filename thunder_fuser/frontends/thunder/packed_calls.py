"""A call's arguments as a tuple of tensors and a text for all the rest.

Thunder's `grad` needs a symbol with fixed parameters, loses the gradients of keyword arguments, and turns numbers into
proxies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.proxies import TensorProxy

_calls: dict[str, Any] = {}  # By its text, `args` and `kwargs` with a slot for each tensor.


@dataclass(frozen=True)
class Slot:
    position: int

    def __repr__(self) -> str:
        return f"#{self.position}"


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """It looks into tuples, lists, dicts and slices, and gives plain ones."""
    if isinstance(tree, tuple | list):
        items = [mapped(item, function) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {str(name): mapped(item, function) for name, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped((tree.start, tree.stop, tree.step), function))
    return function(tree)


def filled(tree: Any, operands: Sequence[Any]) -> Any:
    return mapped(tree, lambda x: operands[x.position] if isinstance(x, Slot) else x)


def packed(args: Any, kwargs: Any) -> tuple[tuple[TensorProxy, ...], str]:
    operands: dict[str, TensorProxy] = {}

    def slot(x: Any) -> Any:
        if not isinstance(x, TensorProxy):
            return x
        operands[x.name] = x
        return Slot(list(operands).index(x.name))

    call = mapped((args, kwargs), slot)
    text = repr(call).replace("'", "")  # A trace prints a string without escaping it.
    _calls[text] = call
    return tuple(operands.values()), text


def unpacked(function: Callable[..., Any], operands: Sequence[Any], text: str) -> Any:
    """What `function` returns for the call, with these in place of its tensors."""
    args, kwargs = filled(_calls[text], operands)
    return function(*args, **kwargs)
