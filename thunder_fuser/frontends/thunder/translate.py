"""Thunder's prims as nodes of the graph IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy, pytype
from thunder.core.symbol import BoundSymbol

from ...ir import OPS, Graph, GraphBuilder, Kind, Node
from ...ir.graph import NARROW_FLOATS, Shape
from ...ir.rules import require
from .layouts import CONTIGUOUS, PRESERVED, lay_out
from .proxies import dtype_of, is_cpu_scalar, shape_of, tensors
from .random import philox

# Views whatever the operand's strides are. The others may have to copy.
ALWAYS_VIEWS = frozenset(
    {PrimIDs.BROADCAST_IN_DIM, PrimIDs.SHALLOW_COPY, PrimIDs.SLICE, PrimIDs.SQUEEZE, PrimIDs.TRANSPOSE}
)
REORDERINGS = frozenset({PrimIDs.STRIDE_ORDER, lay_out.id})
VIEWS = ALWAYS_VIEWS | REORDERINGS | {PrimIDs.RESHAPE}
REDUCTIONS = frozenset(
    PrimIDs[name] for name in ("SUM", "PROD", "AMAX", "AMIN", "ARGMAX", "ARGMIN", "VAR", "VAR_MEAN", "STD")
)
INDIRECT = frozenset({PrimIDs.TAKE, PrimIDs.TAKE_ALONG_AXIS, PrimIDs.GATHER, PrimIDs.EMBEDDING})
LIBRARY = frozenset({PrimIDs.MATMUL, PrimIDs.LINEAR})

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Translator:
    """Builds one graph. A proxy that none of its prims made becomes an input, and joins `arguments`."""

    def __init__(self, device: torch.device) -> None:
        self.g = GraphBuilder()
        self.arguments: list[Proxy] = []
        self._device = device
        self._values: dict[str, Node] = {}
        self._numbers: dict[tuple[str, torch.dtype], Node] = {}
        # After a copy_, arithmetic reads the new value, while an output must be the updated input or a view of it.
        self._aliases: dict[str, Node] = {}

    def add(self, bsym: BoundSymbol) -> None:
        translate = TRANSLATIONS[bsym.sym.id]
        made = translate(self, bsym.flat_outs[0], *bsym.args, **bsym.kwargs)
        for proxy, node in zip(tensors(bsym.flat_outs), made if isinstance(made, tuple) else (made,), strict=True):
            expected = shape_of(proxy), dtype_of(proxy)
            require((node.shape, node.dtype) == expected, f"Thunder expects {expected} where eager gives {node}")
            self._values[proxy.name] = node
        if bsym.sym.id in ALWAYS_VIEWS and (base := bsym.args[0].name) in self._aliases:
            view = translate(self, bsym.output, self._aliases[base], *bsym.args[1:], **bsym.kwargs)
            self._aliases[bsym.output.name] = view

    def build(self, outputs: Iterable[Proxy]) -> Graph:
        return self.g.build(*(self._aliases.get(output.name) or self._values[output.name] for output in outputs))

    def tensor(self, proxy: TensorProxy | Node) -> Node:
        if isinstance(proxy, Node):
            return proxy
        require(isinstance(proxy, TensorProxy), f"{proxy!r} is not a tensor")
        if proxy.name not in self._values:
            by_value = is_cpu_scalar(proxy) and self._device.type != "cpu"
            dtype = dtype_of(proxy)
            self._values[proxy.name] = self.g.scalar(dtype) if by_value else self.g.input(shape_of(proxy), dtype)
            self.arguments.append(proxy)
        return self._values[proxy.name]

    def operand(self, value: Any, dtype: torch.dtype) -> Node:
        """A tensor or a number, as a node of `dtype`."""
        if isinstance(value, TensorProxy):
            node = self.tensor(value)
            return node if node.dtype == dtype else self.g.cast(node, dtype=dtype)
        if not isinstance(value, NumberProxy):
            return self.g.constant(value, dtype)
        require(pytype(value) in _NUMBER_DTYPES, "complex numbers are not supported")
        if (value.name, dtype) not in self._numbers:
            self._numbers[value.name, dtype] = self.g.scalar(dtype)
            self.arguments.append(value)
        return self._numbers[value.name, dtype]

    def write(self, out: TensorProxy, source: TensorProxy, target: TensorProxy) -> Node:
        value, written = self.tensor(source), self._aliases.get(target.name) or self.tensor(target)
        self.g.update(written, value)
        self._aliases[out.name] = written
        # What is computed from the new value is laid out after the target, and not after the source.
        return self.g.clone_like(value, written, layout=PRESERVED) if out.ndim > 1 else value


def static(value: Any) -> Any:
    """An attribute as plain Python."""
    if isinstance(value, Iterable):
        return tuple(map(static, value))
    require(not isinstance(value, Proxy), "a size or an axis is known only at run time")
    return value if value is None or isinstance(value, float) else int(value)


def _axes(x: Node, dims: Any) -> Shape:
    return tuple(sorted(dim % len(x.shape) for dim in static(dims))) if x.shape else ()


def _elementwise(op: str) -> Callable[..., Node]:
    def translate(t: Translator, out: TensorProxy, *operands: Any) -> Node:
        given = tensors(operands)
        require(given, "it has no tensor operand")
        dtype = dtype_of(max(given, key=lambda tensor: not is_cpu_scalar(tensor)))
        return t.g.apply(op, *(t.operand(operand, dtype) for operand in operands))

    return translate


def _torch_function(op: str) -> Callable[..., Node]:
    """Unlike a prim's, its operands may still have to be promoted and broadcast."""

    def translate(t: Translator, out: TensorProxy, *operands: Any, **options: Any) -> Node:
        require(not options, "it has keyword arguments")
        nodes = (t.operand(operand, dtype_of(out)) for operand in operands)
        spread = (t.g.broadcast(x, shape=shape_of(out), axes=range(out.ndim - len(x.shape), out.ndim)) for x in nodes)
        return t.g.apply(op, *spread)

    return translate


def _same_name(op: str) -> tuple[object, Callable[..., Node]]:
    prim = PrimIDs.__members__.get(op.upper())
    return (f"torch.{op}", _torch_function(op)) if prim is None else (prim, _elementwise(op))


def _where(t: Translator, out: TensorProxy, condition: Any, a: Any, b: Any) -> Node:
    return t.g.where(t.operand(condition, torch.bool), t.operand(a, dtype_of(out)), t.operand(b, dtype_of(out)))


def _pow(t: Translator, out: TensorProxy, base: Any, exponent: Any) -> Node:
    """Eager's power of a number is contiguous."""
    power = _elementwise("pow")(t, out, base, exponent)
    return power if isinstance(base, TensorProxy) or out.ndim < 2 else _lay_out(t, out, power, CONTIGUOUS, ())


def _iota(t: Translator, out: TensorProxy, length: int, *, start: int, step: int, **_: Any) -> Node:
    return t.g.iota(length=static(length), start=static(start), step=static(step), dtype=dtype_of(out))


def _slice(
    t: Translator, out: TensorProxy, a: TensorProxy, start_indices: Shape, end_indices: Shape, strides: Any = None
) -> Node:
    steps = (1,) * out.ndim if strides is None else static(strides)
    return t.g.slice(t.tensor(a), start=static(start_indices), stop=static(end_indices), step=steps)


def _stride_order(t: Translator, out: TensorProxy, a: TensorProxy, order: Shape) -> Node:
    ranks = static(order)
    return t.g.contiguous(t.tensor(a), order=sorted(range(a.ndim), key=lambda axis: -ranks[axis]))


def _lay_out(t: Translator, out: TensorProxy, a: Any, layout: str, like: Sequence[TensorProxy]) -> Node:
    if layout == CONTIGUOUS:
        return t.g.contiguous(t.tensor(a), order=tuple(range(out.ndim)))
    return t.g.clone_like(t.tensor(a), *map(t.tensor, like), layout=layout) if like else t.tensor(a)


def _reshape(t: Translator, out: TensorProxy, a: TensorProxy, *_: Any, **__: Any) -> Node:
    return t.g.reshape(t.tensor(a), shape=shape_of(out))


def _broadcast(t: Translator, out: TensorProxy, a: TensorProxy, shape: Shape, broadcast_dimensions: Shape) -> Node:
    return t.g.broadcast(t.tensor(a), shape=shape_of(out), axes=static(broadcast_dimensions))


def _cat(t: Translator, out: TensorProxy, pieces: Sequence[TensorProxy], dim: int) -> Node:
    return t.g.cat(*map(t.tensor, pieces), axis=static(dim) % out.ndim)


def _pad(t: Translator, out: TensorProxy, a: TensorProxy, padding_value: Any, padding_config: Any) -> Node:
    return t.g.pad(t.tensor(a), t.operand(padding_value, dtype_of(out)), widths=static(padding_config))


def _take(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Node:
    require(a.ndim, "the operand has rank 0")
    taken = t.g.take(t.tensor(a), t.tensor(index), axis=static(dim) % a.ndim)
    return taken if index.ndim else t.g.reshape(taken, shape=shape_of(out))


def _gather(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Node:
    require(a.ndim, "the operand has rank 0")
    return t.g.gather(t.tensor(a), t.tensor(index), axis=static(dim) % a.ndim)


def _take_along_axis(t: Translator, out: TensorProxy, a: TensorProxy, index: TensorProxy, dim: int) -> Node:
    require(a.ndim, "the operand has rank 0")
    axis, positions = static(dim) % a.ndim, t.tensor(index)
    size = shape_of(a)[axis]
    shape = tuple(size if i == axis else n for i, n in enumerate(positions.shape))
    x = t.tensor(a) if shape == shape_of(a) else t.g.broadcast(t.tensor(a), shape=shape, axes=tuple(range(a.ndim)))
    # take_along_dim counts negative positions from the end.
    return t.g.gather(x, t.g.where(t.g.lt(positions, 0), t.g.add(positions, size), positions), axis=axis)


def _embedding(t: Translator, out: TensorProxy, index: TensorProxy, weight: TensorProxy, **options: Any) -> Node:
    require(options.get("max_norm") is None, "max_norm changes the weight")
    return t.g.take(t.tensor(weight), t.tensor(index), axis=0)


def _widened(t: Translator, a: TensorProxy) -> Node:
    return t.operand(a, torch.float32 if dtype_of(a) in NARROW_FLOATS else dtype_of(a))


def _like(t: Translator, node: Node, out: TensorProxy) -> Node:
    return node if node.dtype == dtype_of(out) else t.g.cast(node, dtype=dtype_of(out))


def _reduction(op: str) -> Callable[..., Node]:
    def translate(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape) -> Node:
        x = _widened(t, a)
        return _like(t, t.g.apply(op, x, axes=_axes(x, dims)), out)

    return translate


def _position(op: str) -> Callable[..., Node]:
    def translate(t: Translator, out: TensorProxy, a: TensorProxy, dim: int | None) -> Node:
        x = t.tensor(a)
        return t.g.apply(op, x, axes=_axes(x, range(a.ndim) if dim is None else (dim,)))

    return translate


def _variance(t: Translator, a: TensorProxy, dims: Shape, correction: float) -> Node:
    x = _widened(t, a)
    return t.g.var(x, axes=_axes(x, dims), correction=static(correction))


def _var_mean(t: Translator, out: TensorProxy, a: TensorProxy, dims: Shape, *, correction: float) -> tuple[Node, Node]:
    variance = _variance(t, a, dims, correction)
    return _like(t, variance, out), _like(t, t.g.mean(*variance.args, axes=variance.attrs["axes"]), out)


def _copy(t: Translator, out: TensorProxy, source: TensorProxy, target: TensorProxy, *, grad_enabled: bool) -> Node:
    require(not (grad_enabled and target.requires_grad), "its target may be a leaf that requires grad")
    return t.write(out, source, target)


def _philox(t: Translator, out: TensorProxy, seed: Any, offset: Any, *_: Any) -> Node:
    return t.g.uniform(t.operand(seed, torch.int64), t.operand(offset, torch.int64), shape=shape_of(out))


# Each takes the translator, the prim's first output, and the prim's arguments.
TRANSLATIONS: dict[object, Callable[..., Any]] = {
    **dict(_same_name(name) for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE),
    **{PrimIDs[op.upper()]: _reduction(op) for op in ("sum", "prod", "amax", "amin")},
    PrimIDs.POW: _pow,
    PrimIDs.WHERE: _where,
    PrimIDs.CLONE: lambda t, out, a, **_: t.g.clone(t.tensor(a)),
    PrimIDs.CONVERT_ELEMENT_TYPE: lambda t, out, a, dtype: t.g.cast(t.tensor(a), dtype=dtype_of(out)),
    PrimIDs.FREXP: lambda t, out, a: (t.g.mantissa(t.tensor(a)), t.g.exponent(t.tensor(a))),
    PrimIDs.FULL: lambda t, out, shape, fill_value, **_: t.g.full(
        t.operand(fill_value, dtype_of(out)), shape=shape_of(out)
    ),
    PrimIDs.IOTA: _iota,
    PrimIDs.SHALLOW_COPY: lambda t, out, a: t.tensor(a),
    PrimIDs.BROADCAST_IN_DIM: _broadcast,
    PrimIDs.RESHAPE: _reshape,
    PrimIDs.SQUEEZE: _reshape,
    PrimIDs.TRANSPOSE: lambda t, out, a, permutation: t.g.permute(t.tensor(a), order=static(permutation)),
    PrimIDs.SLICE: _slice,
    PrimIDs.FLIP: lambda t, out, a, dims: t.g.flip(t.tensor(a), axes=_axes(t.tensor(a), dims)),
    PrimIDs.STRIDE_ORDER: _stride_order,
    PrimIDs.CAT: _cat,
    PrimIDs.PAD: _pad,
    PrimIDs.TAKE: _take,
    PrimIDs.GATHER: _gather,
    PrimIDs.TAKE_ALONG_AXIS: _take_along_axis,
    PrimIDs.EMBEDDING: _embedding,
    PrimIDs.ARGMAX: _position("argmax"),
    PrimIDs.ARGMIN: _position("argmin"),
    PrimIDs.VAR: lambda t, out, a, dims, correction: _like(t, _variance(t, a, dims, correction), out),
    PrimIDs.STD: lambda t, out, a, dims, correction: _like(t, t.g.sqrt(_variance(t, a, dims, correction)), out),
    PrimIDs.VAR_MEAN: _var_mean,
    PrimIDs.COPY_: _copy,
    PrimIDs.MATMUL: lambda t, out, a, b: t.g.matmul(t.tensor(a), t.tensor(b)),
    PrimIDs.LINEAR: lambda t, out, a, w, bias: t.g.linear(*map(t.tensor, tensors((a, w, bias)))),
    lay_out.id: _lay_out,
    philox.id: _philox,
}
