"""The table of composites, by torch function, and the decorator that adds one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..ir.graph import FLOATS
from .values import Traced, tensors

Gradients = Iterable[tuple[Any, Traced | None]]  # Arguments, each with its gradient.
Backward = Callable[[Traced], Gradients]  # From the cotangent of the result.
Differentiable = tuple[Traced, Backward]  # A result, and how to differentiate it.
Definition = Callable[..., Differentiable]


@dataclass(frozen=True)
class Composite:
    """`define` and `applies` take the torch function's arguments, with a `Traced` for each tensor."""

    define: Definition
    applies: Callable[..., bool]

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return fits(self.applies, args, kwargs) and self.applies(*args, **kwargs) and fits(self.define, args, kwargs)


COMPOSITES: dict[Callable[..., Any], Composite] = {}
_signature = cache(inspect.signature)


def fits(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the function's signature takes these arguments. A parameter annotated as `None` takes nothing else."""
    signature = _signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    return all(x is None for name, x in given.items() if signature.parameters[name].annotation in (None, "None"))


def is_float(a: object, *args: Any, **kwargs: Any) -> bool:
    """The first argument is a floating-point tensor that is not empty."""
    return isinstance(a, Traced) and a.dtype in FLOATS and a.numel > 0


def are_alike(*args: Any, **kwargs: Any) -> bool:
    """All the tensors are of one floating-point dtype, and none is empty."""
    operands = tensors((*args, *kwargs.values()))
    return all(map(is_float, operands)) and len({x.dtype for x in operands}) == 1


def composite(
    *functions: Callable[..., Any], applies: Callable[..., bool] = is_float
) -> Callable[[Definition], Definition]:
    """Defines the calls of these torch functions for which `applies` holds. The frontend deals with the others."""

    def register(define: Definition) -> Definition:
        COMPOSITES.update(dict.fromkeys(functions, Composite(define, applies)))
        return define

    return register


def fitted(gradients: Gradients) -> Iterator[tuple[Traced, Traced]]:
    """The gradients of the floating-point tensors, each with its tensor's shape and dtype."""
    for argument, gradient in gradients:
        if isinstance(argument, Traced) and argument.dtype in FLOATS and gradient is not None:
            yield argument, gradient.sum_to(argument.shape).to(argument.dtype)


def as_tuple(sizes: int | Sequence[int] | None) -> tuple[int, ...]:
    """For an argument such as `dim`."""
    if sizes is None:
        return ()
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def from_varargs(sizes: Sequence[Any]) -> tuple[int, ...]:
    """For a function that takes either `f(2, 3)` or `f((2, 3))`."""
    return as_tuple(sizes[0] if len(sizes) == 1 else sizes)
