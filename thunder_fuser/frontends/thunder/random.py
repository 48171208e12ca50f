"""Random numbers as a pure function of a seed and an offset, so that any kernel can draw them again."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from thunder.core import dtypes, prims
from thunder.core.devices import Device
from thunder.core.proxies import IntegerProxy, ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol, BoundSymbolTag

from ...ir import aten
from ...ir.graph import Shape
from .operators import operator
from .seeds import next_key


def _draw_seed(device: torch.device, count: int) -> tuple[torch.Tensor | int, ...]:
    """A new seed, and `count` offsets. These are arguments, so that draws can share a kernel."""
    return (next_key(device), *range(count))


def _philox(seed: torch.Tensor | int, offset: int, shape: Shape, device: torch.device) -> torch.Tensor:
    return aten.uniform(torch.as_tensor(seed, device=device), torch.as_tensor(offset, device=device), shape=shape)


def _philox_meta(seed: IntegerProxy, offset: IntegerProxy, shape: Shape, device: torch.device) -> TensorProxy:
    return TensorProxy(shape=shape, device=Device(str(device)), dtype=dtypes.float32)


def _integer() -> IntegerProxy:
    return IntegerProxy(value=None)


draw_seed = operator("draw_seed", lambda device, count: tuple(_integer() for _ in range(count + 1)), _draw_seed)
philox = operator("philox_uniform", _philox_meta, _philox)

Sampler = Callable[[int], TensorProxy]  # Its n-th independent tensor of float32 in [0, 1).


def _unit(sample: Sampler, first: int, dtype: dtypes.dtype) -> TensorProxy:
    if dtypes.to_torch_dtype(dtype) != torch.float64:
        return sample(first)
    high, low = (prims.convert_element_type(sample(first + n), dtypes.float64) for n in range(2))
    return high + low * 2.0**-24


def _uniform(
    sample: Sampler, shape: Shape, minval: float, maxval: float, *, device: Device, dtype: dtypes.dtype
) -> TensorProxy:
    value = _unit(sample, 0, dtype)
    is_unit = isinstance(minval, int | float) and isinstance(maxval, int | float) and (minval, maxval) == (0, 1)
    if is_unit and value.dtype == dtypes.to_strong_dtype(dtype):
        return value
    value = prims.convert_element_type(value if is_unit else value * (maxval - minval) + minval, dtype)
    # Rounding may reach the upper bound, which is excluded.
    return prims.where(prims.eq(value, maxval * 1.0), minval * 1.0, value)


def _normal(sample: Sampler, shape: Shape, *, device: Device, dtype: dtypes.dtype) -> TensorProxy:
    radius = prims.sqrt(prims.log(1.0 - _unit(sample, 0, dtype)) * -2.0)
    return prims.convert_element_type(radius * prims.cos(_unit(sample, 2, dtype) * math.tau), dtype)


DISTRIBUTIONS: dict[object, Callable[..., TensorProxy]] = {
    prims.PrimIDs.UNIFORM: _uniform,
    prims.PrimIDs.RANDN: _normal,
}


def original_name(bsym: BoundSymbol) -> str:
    """That of the first result, or of the forward's if `bsym` is a checkpoint's recomputation.

    Thunder gives recomputed results a prefix, which a user's variable may have too.
    """
    result = bsym.flat_proxy_outs[0]
    is_checkpointed = BoundSymbolTag.RECOMPUTE_IN_BACKWARD in bsym.tags or ProxyTag.RECOMPUTE_IN_BACKWARD in result.tags
    return result.name.removeprefix("bw_") if is_checkpointed and BoundSymbolTag.BACKWARD in bsym.tags else result.name


@dataclass
class Draws:
    """The draws of one trace on one device. They share a seed and differ in their offsets."""

    device: torch.device
    seed: IntegerProxy = field(default_factory=_integer)
    offsets: dict[tuple[Hashable, int], IntegerProxy] = field(default_factory=dict)

    def trace(self, identity: Hashable, bsym: BoundSymbol) -> TensorProxy:
        """Traces the random prim `bsym` in terms of `philox`. Draws with the same identity get the same numbers."""
        sample = partial(self._sample, identity, tuple(bsym.output.shape))
        return DISTRIBUTIONS[bsym.sym.id](sample, *bsym.args, **bsym.kwargs)

    def _sample(self, identity: Hashable, shape: Shape, index: int) -> TensorProxy:
        if (identity, index) not in self.offsets:
            self.offsets[identity, index] = _integer()
        return philox(self.seed, self.offsets[identity, index], shape, self.device)

    def bind(self) -> BoundSymbol:
        return draw_seed.bind(self.device, len(self.offsets), output=(self.seed, *self.offsets.values()))
