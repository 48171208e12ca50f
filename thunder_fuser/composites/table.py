"""The table of composites, by torch function, and the decorator that adds one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from ..ir.graph import FLOATS
from .values import Traced, tensors

Gradients = Iterable[tuple[Any, Traced | None]]  # Arguments, each with its gradient.
Backward = Callable[[Traced], Gradients]  # From the cotangent of the result.
Differentiable = tuple[Traced, Backward]  # A result, and how to differentiate it.
# Several results. There is a cotangent for each, which is zeros for one that is no float.
DifferentiableTuple = tuple[tuple[Traced, ...], Callable[[tuple[Traced, ...]], Gradients]]
Definition = Callable[..., Any]  # It returns a `Differentiable` or a `DifferentiableTuple`.
AnyDefinition = TypeVar("AnyDefinition", bound=Definition)
Pullback = Callable[[Sequence[Traced | None]], list[tuple[Traced, Traced]]]


@dataclass(frozen=True)
class Composite:
    """`define` and `applies` take the torch function's arguments, with a `Traced` for each tensor."""

    define: Definition
    applies: Callable[..., bool]

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return fits(self.applies, args, kwargs) and self.applies(*args, **kwargs) and fits(self.define, args, kwargs)

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Traced, ...], Pullback]:
        """The results, however many, and a function from a cotangent or None for each to the fitted gradients."""
        returned, backward = self.define(*args, **kwargs)
        results = returned if isinstance(returned, tuple) else (returned,)

        def pullback(cotangents: Sequence[Traced | None]) -> list[tuple[Traced, Traced]]:
            if not any(result.dtype.is_floating_point for result in results):
                return []
            given = tuple(x.zeros_like() if g is None else g for x, g in zip(results, cotangents, strict=True))
            return list(fitted(backward(given if isinstance(returned, tuple) else given[0])))

        return results, pullback

    def or_else(self, other: Composite) -> Composite:
        """`other` gets the calls that this one does not take."""

        def define(*args: Any, **kwargs: Any) -> Any:
            return (self if self.takes(args, kwargs) else other).define(*args, **kwargs)

        return Composite(define, lambda *args, **kwargs: self.takes(args, kwargs) or other.takes(args, kwargs))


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
) -> Callable[[AnyDefinition], AnyDefinition]:
    """Defines the calls of these torch functions for which `applies` holds. The frontend deals with the others.

    If a function has several composites, the first that takes a call gets it.
    """

    def register(define: AnyDefinition) -> AnyDefinition:
        entry = Composite(define, applies)
        for function in functions:
            COMPOSITES[function] = COMPOSITES[function].or_else(entry) if function in COMPOSITES else entry
        return define

    return register


def function_for_method(name: str) -> Callable[..., Any] | None:
    """The function whose composite serves the tensor's method of this name."""
    spellings = (getattr(owner, name, None) for owner in (torch.Tensor, torch))
    return next((function for function in spellings if function in COMPOSITES), None)


def fitted(gradients: Gradients) -> Iterator[tuple[Traced, Traced]]:
    """The gradients of the floating-point tensors, each with its tensor's shape and dtype."""
    for argument, gradient in gradients:
        if isinstance(argument, Traced) and argument.dtype.is_floating_point and gradient is not None:
            yield argument, gradient.sum_to(argument.shape).to(argument.dtype)
