"""How eager lays out the result of each torch function that is no composite, where the prims would not do the same."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core.proxies import TensorProxy
from thunder.core.trace import get_tracectx
from thunder.extend import FusionExecutor

from ....composites.table import fits
from ....program.ops import PRESERVED
from ..aliases import written_by
from ..claims import refusal, runs_on_host
from ..executor_list import earlier_executors
from ..internals import TRACED_AS
from ..layouts import changes_format, empty_like, laid_out
from ..proxies import are_fusible, device_of, dtype_of, numel, shape_of, tensors

Trace = Callable[..., Any]
Arrange = Callable[..., TensorProxy]  # Takes the result, and then the function's own arguments.


def _can_lay_out(*values: TensorProxy) -> bool:
    """A fusion executor that is listed before ours would have to end its region at each `lay_out`."""
    is_first = not any(isinstance(executor, FusionExecutor) for executor in earlier_executors())
    return is_first and are_fusible(values) and len(set(map(device_of, values))) == 1 and all(map(numel, values))


def _contiguous(result: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    return laid_out(result)


def _elementwise(result: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    operands = [x for x in tensors((*args, *kwargs.values())) if x.ndim]
    if not operands or not _can_lay_out(result, *operands):
        return result
    return laid_out(result, PRESERVED, *(_expanded(x, result) for x in operands))


def _expanded(x: TensorProxy, like: TensorProxy) -> TensorProxy:
    return x if shape_of(x) == shape_of(like) else clang.expand(x, like.shape)


def _binary(result: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    """With several tensors, the order in which the decomposition reads them would decide."""
    is_plain = sum(x.ndim > 0 for x in tensors((*args, *kwargs.values()))) < 2
    return result if is_plain else _elementwise(result, *args, **kwargs)


def _divide(result: TensorProxy, *args: Any, rounding_mode: str | None = None, **kwargs: Any) -> TensorProxy:
    return _binary(result, *args, **kwargs) if rounding_mode else result


def _dropout(result: TensorProxy, input: TensorProxy, p: float = 0.5, training: bool = True, *_: Any, **__: Any) -> Any:
    return _elementwise(result, input) if training and p == 1 else result


def _logsigmoid(result: TensorProxy, *args: Any, **kwargs: Any) -> TensorProxy:
    return laid_out(result) if device_of(result).type == "cpu" else result


def _arranged(trace: Trace, arrange: Arrange) -> Trace:
    @wraps(trace, assigned=())
    def arranged(*args: Any, **kwargs: Any) -> Any:
        scope = get_tracectx().peek_scope()
        first = len(scope)
        result = trace(*args, **kwargs)
        is_fused = all(runs_on_host(b) or (refusal(b) is None and not written_by(b)) for b in scope[first:])
        if is_fused and _can_lay_out(result) and fits(arrange, (result, *args), kwargs):
            return arrange(result, *args, **kwargs)
        return result

    return arranged


def _in_format(result: TensorProxy, a: TensorProxy, memory_format: torch.memory_format | None) -> TensorProxy:
    if changes_format(memory_format=memory_format):
        return ltorch.contiguous(result, memory_format=memory_format)
    return laid_out(result, PRESERVED, a) if _can_lay_out(result, a) else result


def _like(function: Callable[..., Any]) -> Trace:
    def trace(
        input: TensorProxy, *args: Any, memory_format: Any = None, dtype: Any = None, device: Any = None, **options: Any
    ) -> TensorProxy:
        # Thunder takes these arguments for only some of the functions, and there only their defaults.
        defaults = {"layout": (None, torch.strided), "requires_grad": (False,), "pin_memory": (None, False)}
        options = {name: value for name, value in options.items() if value not in defaults.get(name, ())}
        result = TRACED_AS[function](input, *args, dtype=dtype, device=device, **options)
        if function is torch.empty_like and _can_lay_out(result, input):  # To lay it out would take a kernel.
            return empty_like(input, dtype_of(result), memory_format or torch.preserve_format)
        return _in_format(result, input, memory_format)

    return trace


def _clone(input: TensorProxy, *, memory_format: torch.memory_format = torch.preserve_format) -> TensorProxy:
    result = ltorch.clone(input)
    return result if memory_format is torch.preserve_format else _in_format(result, input, memory_format)


def _in_place(write: Trace) -> Trace:
    """A write that nobody can observe becomes its pure form, whose result must still have the target's strides."""

    def trace(a: TensorProxy, /, *args: Any, **kwargs: Any) -> TensorProxy:
        def like_target(x: Any) -> Any:
            is_tensor = isinstance(x, TensorProxy) and 0 < x.ndim <= a.ndim and _can_lay_out(a, x)
            return laid_out(_expanded(x, a), PRESERVED, a) if is_tensor else x

        return write(a, *map(like_target, args), **{name: like_target(value) for name, value in kwargs.items()})

    return trace


def spellings(name: str) -> list[Callable[..., Any]]:
    """The functions and the method of that name which Thunder traces."""
    return [getattr(owner, name) for owner in (torch, torch.Tensor, F) if getattr(owner, name, None) in TRACED_AS]


_ARRANGEMENTS: dict[str, Arrange] = {
    **dict.fromkeys(("tril", "triu", "masked_fill", "rrelu", "bernoulli"), _contiguous),
    **dict.fromkeys(("floor_divide", "clamp", "clip", "clamp_min", "clamp_max"), _binary),
    "div": _divide,
    "dropout": _dropout,
    "logsigmoid": _logsigmoid,
}
_LIKES = ("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like")


def with_layouts(rewrites: dict[Callable[..., Any], Trace]) -> dict[Callable[..., Any], Trace]:
    """`rewrites`, extended so that each function's result has eager's strides."""
    table = dict(rewrites)
    for name, arrange in _ARRANGEMENTS.items():
        table |= {f: _arranged(table.get(f, TRACED_AS[f]), arrange) for f in spellings(name)}
    table |= {f: _like(f) for name in _LIKES for f in spellings(name)}
    table |= dict.fromkeys(spellings("clone"), _clone)
    table |= {f: _in_place(TRACED_AS[f]) for f in spellings("masked_fill_")}
    return table
