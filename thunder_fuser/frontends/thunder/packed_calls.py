"""A call's arguments as a tuple of tensors and a text for all the rest.

Thunder's `grad` needs a symbol with fixed parameters, loses the gradients of keyword arguments, and turns numbers into
proxies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.proxies import TensorProxy
from torch.fx.node import map_aggregate

_calls: dict[str, Any] = {}  # By its text, `args` and `kwargs` with a slot for each tensor.


@dataclass(frozen=True)
class _Slot:
    position: int

    def __repr__(self) -> str:
        return f"#{self.position}"


def packed(args: Any, kwargs: Any) -> tuple[tuple[TensorProxy, ...], str]:
    operands: dict[str, TensorProxy] = {}

    def slot(x: Any) -> Any:
        if not isinstance(x, TensorProxy):
            return x
        operands[x.name] = x
        return _Slot(list(operands).index(x.name))

    call = map_aggregate((args, kwargs), slot)
    text = repr(call).replace("'", "")  # A trace prints a string without escaping it.
    _calls[text] = call
    return tuple(operands.values()), text


def unpacked(function: Callable[..., Any], operands: Sequence[Any], text: str) -> Any:
    """What `function` returns for the call, with these in place of its tensors."""
    args, kwargs = map_aggregate(_calls[text], lambda x: operands[x.position] if isinstance(x, _Slot) else x)
    return function(*args, **kwargs)
