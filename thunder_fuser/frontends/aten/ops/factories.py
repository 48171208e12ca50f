"""Ops that make a tensor out of numbers: constants, ranges and random draws."""

from __future__ import annotations

from typing import Any

import torch

from ....composites import COMPOSITES, Traced, distributions
from ....composites.values import where
from ....indexing.sizes import is_integer
from ....ir.graph import FLOATS, INTEGERS, Number
from ....ir.infer import require
from .table import aten, prims, translates


def _filled(out: Traced, value: Number, *, pin_memory: bool | None = None, **options: Any) -> Traced:
    """The options name the dtype, the device and the layout, which `out` has."""
    require(not pin_memory, "its result is pinned")
    return out.full(value, out.shape)


translates(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(
    lambda out, *_, **kw: _filled(out, 0, **kw)
)
translates(aten.ones, aten.ones_like, aten.new_ones)(lambda out, *_, **kw: _filled(out, 1, **kw))
translates(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)(
    lambda out, *args, **options: _filled(out, args[-1], **options)
)


@translates(
    aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted
)
def _empty(out: Traced, *args: Any, **options: Any) -> Traced:
    """Where only fused ops read it, as a draw does for its shape, any values will do and these cost nothing."""
    return _filled(out, 0, **options)


@translates(aten.arange)
def _arange(out: Traced, *bounds: Any, **options: Any) -> Traced:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else options.get("step", 1)
    if out.dtype in INTEGERS:
        require(is_integer(start) and is_integer(step), "its bounds are not integers")
        return _iota(out, out.numel, start=start, step=step)
    # Eager computes each element in the device's accumulator type.
    is_wide = out.dtype == torch.float64 or (out.dtype, out.device.type) == (torch.float32, "cpu")
    positions = out.arange(out.numel, torch.int64).to(torch.float64 if is_wide else torch.float32)
    return (positions * step + start).to(out.dtype)


@translates(prims.iota)
def _iota(out: Traced, length: int, *, start: int, step: int, **options: Any) -> Traced:
    iota = out.builder.iota(length=length, start=start, step=step, dtype=out.dtype, device=out.device)
    return Traced(out.builder, iota)


def _require_floats(out: Traced) -> None:
    require(out.dtype in FLOATS, "it does not draw floats")


@translates(aten.rand, aten.rand_like)
def _rand(out: Traced, like: Any, *, generator: None = None, **options: Any) -> Traced:
    return _uniform(out, like)


@translates(aten.uniform)
def _uniform(out: Traced, like: Any, low: float = 0.0, high: float = 1.0, *, generator: None = None) -> Traced:
    _require_floats(out)
    return distributions.uniform(out, low, high)


@translates(aten.randn, aten.randn_like)
def _randn(out: Traced, like: Any, *, generator: None = None, **options: Any) -> Traced:
    _require_floats(out)
    return distributions.normal(out)


@translates(aten.normal_functional)
def _normal(out: Traced, like: Any, mean: float = 0.0, std: float = 1.0, *, generator: None = None) -> Traced:
    _require_floats(out)
    require(std >= 0, "its deviation is negative")
    return (distributions.normal(out.full(0, out.shape).widened()) * std + mean).to(out.dtype)


@translates(aten.bernoulli)
def _bernoulli(out: Traced, a: Traced, p: Traced | float | None = None, *, generator: None = None) -> Traced:
    require(p is None or isinstance(p, Traced) or 0 <= p <= 1, "its probability is out of range")
    chances = a if p is None else p.broadcast(a.shape) if isinstance(p, Traced) else a.full(p, a.shape, torch.float32)
    _require_floats(chances)
    return COMPOSITES[torch.bernoulli].define(chances)[0].to(out.dtype)


@translates(aten.exponential)
def _exponential(out: Traced, a: Traced, rate: float = 1.0, *, generator: None = None) -> Traced:
    _require_floats(out)
    require(rate > 0, "its rate is not positive")
    return COMPOSITES[aten.exponential.default].define(out, rate)[0]


@translates(aten.native_dropout)
def _native_dropout(outs: Any, a: Traced, p: float, train: bool | None) -> tuple[Traced, Traced]:
    _require_floats(a)
    require(train is not False and 0 < p < 1, "it drops nothing or everything")
    kept, x = a.draw() < 1.0 - p, a.widened()
    return (x * where(kept, 1 / (1 - p), 0.0, x.dtype)).to(a.dtype), kept
