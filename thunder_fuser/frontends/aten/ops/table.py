"""The table of translations, by ATen op, and the decorator that adds one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ....composites import COMPOSITES, Traced
from ....ir.infer import require

aten = torch.ops.aten
prims = torch.ops.prims

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class OpTranslation:
    """`function` takes `out` and the op's arguments, with a `Traced` for each tensor, and returns the op's results.

    `out` has the results' shapes, dtypes and device, but no elements. A call stays with ATen if the signature does not
    take its arguments, or if the function raises GraphError.
    """

    function: Callable[..., Any]
    is_view: bool = False  # Its results share the memory of its first argument.
    takes_numbers: bool = False  # A number that is known only at run time may stand for any of its arguments.
    is_matmul: bool = False


TRANSLATIONS: dict[Any, OpTranslation] = {}  # By overload, or by the packet of all an op's overloads.


def translates(*ops: Any, **traits: bool) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(ops, OpTranslation(function, **traits)))
        return function

    return register


def translation_for(target: Any) -> OpTranslation | None:
    return TRANSLATIONS.get(target) or TRANSLATIONS.get(getattr(target, "overloadpacket", None))


def as_composite(function: Callable[..., Any]) -> Callable[..., Any]:
    """The translation of an op that has this function's arguments. It is for the calls that got no substitute."""

    def translate(out: Any, *args: Any, **kwargs: Any) -> Any:
        require(COMPOSITES[function].takes(args, kwargs), "it has arguments that no kernel takes")
        return COMPOSITES[function].define(*args, **kwargs)[0]

    return translate


def axis_of(x: Traced, dim: int) -> int:
    require(x.ndim, "the operand has rank 0")
    return dim % x.ndim
