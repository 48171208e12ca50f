"""Thunder's prims as ops of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from ...composites import Traced, distributions
from ...ir import OPS, Kind
from ...ir.graph import NARROW_FLOATS, Shape
from ...ir.infer import require
from ...program import Value
from ...program.ops import CONTIGUOUS
from .layouts import lay_out
from .proxies import device_of, dtype_of, is_cpu_scalar, shape_of, tensors
from .translator import Translator

# It takes the translator, the prim's first result, and the prim's arguments.
PrimTranslation = Callable[..., Value | tuple[Value, ...]]


def translate_prim(t: Translator, bsym: BoundSymbol) -> None:
    """Raises GraphError if the IR has no form for this call."""
    results = tensors(bsym.flat_outs)
    t.device = device_of(results[0])
    made = TRANSLATIONS[bsym.sym.id](t, results[0], *bsym.args, **bsym.kwargs)
    for proxy, value in zip(results, made if isinstance(made, tuple) else (made,), strict=True):
        expected = shape_of(proxy), dtype_of(proxy)
        require((value.shape, value.dtype) == expected, f"Thunder expects {expected} where eager gives {value}")
        t.define(proxy, value)


def static(value: Any) -> Any:
    """An attribute as plain Python."""
    if isinstance(value, Iterable):
        return tuple(map(static, value))
    require(not isinstance(value, Proxy), "a size or an axis is known only at run time")
    return value if value is None or isinstance(value, float) else int(value)


def sorted_axes(rank: int, dims: Any) -> Shape:
    return tuple(sorted(dim % rank for dim in static(dims))) if rank else ()


def _elementwise(op: str) -> Callable[..., Value]:
    def translate(t: Translator, out: TensorProxy, *operands: Any) -> Value:
        given = tensors(operands)
        require(given, "it has no tensor operand")
        dtype = dtype_of(max(given, key=lambda tensor: not is_cpu_scalar(tensor)))
        return t.op(op, *(t.operand(operand, dtype) for operand in operands))

    return translate


def _trailing_broadcast(t: Translator, x: Any, shape: Shape) -> Value:
    return t.op("broadcast", x, shape=shape, axes=tuple(range(len(shape) - len(x.shape), len(shape))))


def _where(t: Translator, out: TensorProxy, condition: Any, a: Any, b: Any) -> Value:
    return t.op("where", t.operand(condition, torch.bool), t.operand(a, dtype_of(out)), t.operand(b, dtype_of(out)))


def _pow(t: Translator, out: TensorProxy, base: Any, exponent: Any) -> Value:
    """Eager's power of a number is contiguous."""
    power = _elementwise("pow")(t, out, base, exponent)
    return power if isinstance(base, TensorProxy) or out.ndim < 2 else t.op("lay_out", power, layout=CONTIGUOUS)


def _div(t: Translator, out: TensorProxy, a: Any, b: Any) -> Value:
    """On a GPU, eager multiplies by the reciprocal of a number. A quantizer's codes depend on that last place."""
    if type(b) in (int, float) and b != 0 and dtype_of(out).is_floating_point and device_of(out).type == "cuda":
        return _elementwise("mul")(t, out, a, 1 / b)
    return _elementwise("div")(t, out, a, b)


def _full(t: Translator, out: TensorProxy, shape: Shape, fill_value: Any, **_: Any) -> Value:
    return t.op("full", t.operand(fill_value, dtype_of(out)), shape=shape_of(out))


def _iota(t: Translator, out: TensorProxy, length: int, *, start: int, step: int, **_: Any) -> Value:
    return t.op("iota", length=static(length), start=static(start), step=static(step), dtype=dtype_of(out))


def _slice(
    t: Translator, out: TensorProxy, a: TensorProxy, start_indices: Shape, end_indices: Shape, strides: Any = None
) -> Value:
    steps = (1,) * out.ndim if strides is None else static(strides)
    return t.op("slice", t.tensor(a), start=static(start_indices), stop=static(end_indices), step=steps)


def _unfold(t: Translator, out: TensorProxy, a: TensorProxy, dim: int, size: int, step: int) -> Value:
    require(a.ndim, "the operand has rank 0")
    return t.op("window", t.tensor(a), axis=static(dim) % a.ndim, size=static(size), step=static(step), dilation=1)


def _stride_order(t: Translator, out: TensorProxy, a: TensorProxy, order: Shape) -> Value:
    ranks = static(order)
    return t.op("contiguous", t.tensor(a), order=sorted(range(a.ndim), key=lambda axis: -ranks[axis]))


def _lay_out(t: Translator, out: TensorProxy, a: TensorProxy, layout: str, like: Sequence[TensorProxy]) -> Value:
    return t.op("lay_out", t.tensor(a), *map(t.tensor, like), layout=layout)


def _reshape(t: Translator, out: TensorProxy, a: TensorProxy, *_: Any, **__: Any) -> Value:
    return t.op("reshape", t.tensor(a), shape=shape_of(out))


def _broadcast(t: Translator, out: TensorProxy, a: TensorProxy, shape: Shape, broadcast_dimensions: Shape) -> Value:
    return t.op("broadcast", t.tensor(a), shape=shape_of(out), axes=static(broadcast_dimensions))


def _cat(t: Translator, out: TensorProxy, pieces: Sequence[TensorProxy], dim: int) -> Value:
    return t.op("cat", *map(t.tensor, pieces), axis=static(dim) % out.ndim)


def _pad(t: Translator, out: TensorProxy, a: TensorProxy, padding_value: Any, padding_config: Any) -> Value:
    return t.op("pad", t.tensor(a), t.operand(padding_value, dtype_of(out)), widths=static(padding_config))


def _indexed_axis(a: TensorProxy, dim: int) -> int:
    require(a.ndim, "the operand has rank 0")
    return static(dim) % a.ndim


def _take(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Value:
    taken = t.op("take", t.tensor(a), t.tensor(index), axis=_indexed_axis(a, dim))
    return taken if index.ndim else t.op("reshape", taken, shape=shape_of(out))


def _gather(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Value:
    return t.op("gather", t.tensor(a), t.tensor(index), axis=_indexed_axis(a, dim))


def _take_along_axis(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Value:
    """Unlike `gather`, it broadcasts its operand, and counts negative positions from the end."""
    axis, x, positions = _indexed_axis(a, dim), t.tensor(a), t.tensor(index)
    shape = (*positions.shape[:axis], x.shape[axis], *positions.shape[axis + 1 :])
    x = x if shape == x.shape else _trailing_broadcast(t, x, shape)
    wrapped = t.op("where", t.op("lt", positions, 0), t.op("add", positions, x.shape[axis]), positions)
    return t.op("gather", x, wrapped, axis=axis)


def _embedding(t: Translator, out: TensorProxy, index: TensorProxy, weight: TensorProxy, **options: Any) -> Value:
    require(options.get("max_norm") is None, "max_norm changes the weight")
    return t.op("take", t.tensor(weight), t.tensor(index), axis=0)


def _widened(t: Translator, a: TensorProxy) -> Value:
    return t.cast(t.tensor(a), torch.float32 if dtype_of(a) in NARROW_FLOATS else dtype_of(a))


def _reduction(op: str) -> PrimTranslation:
    def translate(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape) -> Value:
        return t.cast(t.op(op, _widened(t, a), axes=sorted_axes(a.ndim, dims)), dtype_of(out))

    return translate


def _position(op: str) -> PrimTranslation:
    def translate(t: Translator, out: TensorProxy, a: TensorProxy, dim: int | None) -> Value:
        return t.op(op, t.tensor(a), axes=sorted_axes(a.ndim, range(a.ndim) if dim is None else (dim,)))

    return translate


def _variance(t: Translator, x: Value, dims: Shape, correction: float) -> Value:
    return t.op("var", x, axes=sorted_axes(len(x.shape), dims), correction=static(correction))


def _var(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape, correction: float) -> Value:
    return t.cast(_variance(t, _widened(t, a), dims, correction), dtype_of(out))


def _std(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape, correction: float) -> Value:
    return t.cast(t.op("sqrt", _variance(t, _widened(t, a), dims, correction)), dtype_of(out))


def _var_mean(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape, *, correction: float) -> tuple[Value, ...]:
    x = _widened(t, a)
    moments = _variance(t, x, dims, correction), t.op("mean", x, axes=sorted_axes(a.ndim, dims))
    return tuple(t.cast(moment, dtype_of(out)) for moment in moments)


def _copy(t: Translator, out: TensorProxy, source: TensorProxy, target: TensorProxy, *, grad_enabled: bool) -> Value:
    require(not (grad_enabled and target.requires_grad), "its target may be a leaf that requires grad")
    return t.builder.write(t.tensor(source), t.tensor(target), differentiable=grad_enabled)


def _like(t: Translator, out: TensorProxy) -> Traced:
    """A tensor that is only there for its type."""
    return Traced(t.builder, Value(shape_of(out), dtype_of(out), t.device))


def _uniform(t: Translator, out: TensorProxy, shape: Shape, minval: Any, maxval: Any, **_: Any) -> Value:
    dtype = torch.promote_types(dtype_of(out), torch.float32)
    low, high = (number_as_tensor(t, x, dtype) if isinstance(x, NumberProxy) else x for x in (minval, maxval))
    return distributions.uniform(_like(t, out), low, high).value


def number_as_tensor(t: Translator, number: NumberProxy, dtype: torch.dtype) -> Traced:
    return Traced(t.builder, t.op("full", t.operand(number, dtype), shape=()))


TRANSLATIONS: dict[object, PrimTranslation] = {
    **{
        PrimIDs[name.upper()]: _elementwise(name)
        for name, op in OPS.items()
        if op.kind is Kind.ELEMENTWISE and name.upper() in PrimIDs.__members__
    },
    **{PrimIDs[op.upper()]: _reduction(op) for op in ("sum", "prod", "amax", "amin")},
    PrimIDs.DIV: _div,
    PrimIDs.POW: _pow,
    PrimIDs.WHERE: _where,
    PrimIDs.CLONE: lambda t, out, a, **_: t.op("clone", t.tensor(a)),
    PrimIDs.CONVERT_ELEMENT_TYPE: lambda t, out, a, dtype: t.op("cast", t.tensor(a), dtype=dtype_of(out)),
    PrimIDs.FREXP: lambda t, out, a: (t.op("mantissa", t.tensor(a)), t.op("exponent", t.tensor(a))),
    PrimIDs.FULL: _full,
    PrimIDs.IOTA: _iota,
    PrimIDs.UNIFORM: _uniform,
    PrimIDs.RANDN: lambda t, out, *_, **__: distributions.normal(_like(t, out)).value,
    PrimIDs.SHALLOW_COPY: lambda t, out, a: t.builder.alias(t.tensor(a)),
    PrimIDs.BROADCAST_IN_DIM: _broadcast,
    PrimIDs.RESHAPE: _reshape,
    PrimIDs.SQUEEZE: _reshape,
    PrimIDs.TRANSPOSE: lambda t, out, a, permutation: t.op("permute", t.tensor(a), order=static(permutation)),
    PrimIDs.SLICE: _slice,
    PrimIDs.FLIP: lambda t, out, a, dims: t.op("flip", t.tensor(a), axes=sorted_axes(a.ndim, dims)),
    PrimIDs.UNFOLD: _unfold,
    PrimIDs.STRIDE_ORDER: _stride_order,
    PrimIDs.CAT: _cat,
    PrimIDs.PAD: _pad,
    PrimIDs.TAKE: _take,
    PrimIDs.GATHER: _gather,
    PrimIDs.TAKE_ALONG_AXIS: _take_along_axis,
    PrimIDs.EMBEDDING: _embedding,
    PrimIDs.ARGMAX: _position("argmax"),
    PrimIDs.ARGMIN: _position("argmin"),
    PrimIDs.VAR: _var,
    PrimIDs.STD: _std,
    PrimIDs.VAR_MEAN: _var_mean,
    PrimIDs.COPY_: _copy,
    PrimIDs.MATMUL: lambda t, out, a, b: t.op("matmul", t.tensor(a), t.tensor(b)),
    PrimIDs.LINEAR: lambda t, out, a, w, bias: t.op("linear", *map(t.tensor, tensors((a, w, bias)))),
    lay_out.id: _lay_out,
    # Autodiff gives an unused result such a cotangent. It has no decomposition there, and torch rejects it at rank 0.
    "torch.zeros": lambda t, out, *_, **__: _full(t, out, (), False),
}
