"""Random numbers as a pure function of a seed and an offset, so that any kernel can draw them again."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from thunder.core import dtypes, prims
from thunder.core.devices import Device
from thunder.core.proxies import IntegerProxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from ..ir import aten
from ..ir.graph import Shape
from .operators import operator

_WORDS_PER_COUNTER = 4  # torch's offset counts Philox's 32-bit words.
_generator_lock = threading.Lock()


def _draw_seed(device: torch.device, count: int) -> tuple[torch.Tensor | int, ...]:
    """A seed and `count` offsets that torch's generator will not hand out again."""
    if device.type != "cuda":
        return (int(torch.randint(2**63 - 1, (), device="cpu")), *range(count))
    if torch.cuda.is_current_stream_capturing():
        # No Python runs on replay, but torch gives a captured draw new numbers each time.
        return (torch.randint(2**63 - 1, (), device=device), *range(count))
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    with _generator_lock:
        first = generator.get_offset() // _WORDS_PER_COUNTER
        generator.set_offset((first + count) * _WORDS_PER_COUNTER)
    seed = generator.initial_seed()
    return (seed - 2**64 if seed >= 2**63 else seed, *range(first, first + count))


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


@dataclass
class Draws:
    """The draws of one trace on one device. They share a seed and differ in their offsets."""

    device: torch.device
    seed: IntegerProxy = field(default_factory=_integer)
    offsets: dict[tuple[str, int], IntegerProxy] = field(default_factory=dict)

    def trace(self, bsym: BoundSymbol) -> TensorProxy:
        """Traces the random prim `bsym` in terms of `philox`."""
        # A checkpoint repeats a symbol in the backward under this prefix, and must see the same numbers there.
        name = bsym.output.name.removeprefix("bw_")
        sample = partial(self._sample, name, tuple(bsym.output.shape))
        return DISTRIBUTIONS[bsym.sym.id](sample, *bsym.args, **bsym.kwargs)

    def _sample(self, name: str, shape: Shape, index: int) -> TensorProxy:
        if (name, index) not in self.offsets:
            self.offsets[name, index] = _integer()
        return philox(self.seed, self.offsets[name, index], shape, self.device)

    def bind(self) -> BoundSymbol:
        return draw_seed.bind(self.device, len(self.offsets), output=(self.seed, *self.offsets.values()))
