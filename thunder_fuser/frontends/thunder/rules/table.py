"""The table of rules, and the few helpers that they are written with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from ....ir.graph import FLOATS, NARROW_FLOATS
from ..proxies import dtype_of, numel, tensors

Gradients = Iterable[tuple[TensorProxy | None, TensorProxy | None]]  # Each argument with its gradient.
Traced = tuple[TensorProxy, Callable[[TensorProxy], Gradients]]  # The result, and the function of its cotangent.


@dataclass(frozen=True)
class Rule:
    """`trace` and `applies` take the symbol's arguments."""

    trace: Callable[..., Traced]
    applies: Callable[..., bool]

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return fits(self.applies, args, kwargs) and self.applies(*args, **kwargs) and fits(self.trace, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> TensorProxy:
        return self.trace(*args, **kwargs)[0]

    @langctx(Languages.TORCH)
    def differentiate(self, *args: Any, **kwargs: Any) -> TensorProxy:
        """A grad transform, in Thunder's sense."""
        result, backward = self.trace(*args, **kwargs)
        for argument, gradient in backward(prims.get_grad(result)):
            if argument is not None and gradient is not None:
                prims.put_grad(argument, cast(sum_to(gradient, argument.shape), argument.dtype))
        return result


RULES: dict[object, Rule] = {}
_signature = cache(inspect.signature)


def fits(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the function's signature takes these arguments."""
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def is_float(a: object, *args: Any, **kwargs: Any) -> bool:
    return isinstance(a, TensorProxy) and dtype_of(a) in FLOATS and numel(a) > 0


def are_alike(*args: Any, **kwargs: Any) -> bool:
    """All the tensors are of one floating dtype, and none is empty."""
    operands = tensors((*args, *kwargs.values()))
    return all(map(is_float, operands)) and len(set(map(dtype_of, operands))) == 1


def rule(*symbols: Symbol, applies: Callable[..., bool] = is_float) -> Callable[[Callable[..., Traced]], Any]:
    def register(trace: Callable[..., Traced]) -> Callable[..., Traced]:
        RULES.update((symbol.id, Rule(trace, applies)) for symbol in symbols)
        return trace

    return register


def cast(x: TensorProxy, dtype: Any) -> TensorProxy:
    dtype = dtypes.to_strong_dtype(dtypes.to_dtype(dtype))
    return x if x.dtype == dtype else prims.convert_element_type(x, dtype)


def wide(x: TensorProxy) -> TensorProxy:
    return cast(x, dtypes.float32) if dtype_of(x) in NARROW_FLOATS else x


def where(condition: TensorProxy, a: TensorProxy | float, b: TensorProxy | float) -> TensorProxy:
    return clang.where(condition, a, b)


def reshape(x: TensorProxy, shape: Sequence[int]) -> TensorProxy:
    return x if tuple(x.shape) == tuple(shape) else prims.reshape(x, tuple(shape))


def total(x: TensorProxy, axes: Sequence[int]) -> TensorProxy:
    """The sum over `axes`, of which there may be none."""
    return prims.sum(x, tuple(axes)) if axes else x


def sum_to(x: TensorProxy, shape: Sequence[int]) -> TensorProxy:
    """Undoes a broadcast from `shape`, by summing."""
    sizes = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    return reshape(cast(total(wide(x), axes), x.dtype) if axes else x, shape)


def spread(x: TensorProxy, shape: Sequence[int], axes: Sequence[int]) -> TensorProxy:
    """Undoes a reduction of `shape` over `axes`, by broadcasting."""
    if not axes:
        return x
    return prims.broadcast_in_dim(x, tuple(shape), tuple(axis for axis in range(len(shape)) if axis not in axes))


def one_hot(index: TensorProxy, values: TensorProxy, axis: int) -> TensorProxy:
    """`values` where the position along `axis` is `index`, and zero elsewhere. Both have the result's shape."""
    count = index.shape[axis]
    dtype = dtypes.int32 if count < 2**31 else dtypes.int64
    positions = prims.iota(count, start=0, step=1, device=index.device, dtype=dtype)
    return where(prims.eq(prims.broadcast_in_dim(positions, index.shape, (axis,)), cast(index, dtype)), values, 0.0)
