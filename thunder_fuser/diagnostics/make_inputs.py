"""Makes tensors with the layouts that a repro describes, and fills them with random or saved data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from ..ir.graph import Number, Shape
from ..scheduling.arguments import VECTOR_BYTES
from .arguments import Argument, CpuScalar, Input, bounds, without_broadcast

_UNKNOWN_VALUES = (range(1, 4),)  # These are likely to be valid both as indices and as divisors.


@dataclass(frozen=True)
class Draw:
    """How to draw random data."""

    interval: tuple[float, float] | None = None  # Floats are uniform in it, or normal if it is None.
    narrow: Callable[[list[tuple[int, int]]], list[tuple[int, int]]] = list  # It narrows the ranges of integers.
    # For integer inputs by position, the axis along which no value should repeat. None stands for the whole tensor.
    distinct: Mapping[int, int | None] = field(default_factory=dict)


def make_arguments(
    args: Sequence[Argument], device: torch.device, draw: Draw | None = None, data: Mapping[int, Tensor] | None = None
) -> list[Tensor | Number]:
    """Arguments as described, with the contents in `data` or else random ones, the same on every device."""
    draw, data = draw or Draw(), data or {}
    generator = torch.Generator().manual_seed(0)
    inputs = {position: arg for position, arg in enumerate(args) if isinstance(arg, Input)}
    groups: dict[object, dict[int, Input]] = {}
    for position, arg in inputs.items():
        groups.setdefault(("own", position) if arg.storage is None else arg.storage, {})[position] = arg

    tensors: dict[int, Tensor] = {}
    for group in groups.values():
        size = max((arg.offset + arg.span) * arg.dtype.itemsize for arg in group.values())
        # Gaps hold NaN or -1, so that a kernel which reads one shows it.
        memory = torch.full((size + VECTOR_BYTES - size % VECTOR_BYTES,), 0xFF, dtype=torch.uint8, device="cpu")
        # Where tensors share bytes the last write wins, so write the dtypes with the fewest valid values last.
        order = sorted(group, key=lambda p: (not group[p].dtype.is_floating_point, group[p].dtype == torch.bool))
        for position in order:
            arg = group[position]
            contents = without_broadcast(data[position]) if position in data else None
            if contents is None and position in draw.distinct:
                contents = _distinct(arg, draw, draw.distinct[position], generator)
            if contents is None:
                contents = _random(arg, draw, generator)
            _view(memory, arg, arg.distinct_shape).copy_(contents)
        if len(group) > 1 and not data:
            _reconcile(memory, [arg for arg in group.values() if arg.values], draw)
        memory = memory.to(device)
        tensors |= {position: _view(memory, arg, arg.shape) for position, arg in group.items()}
    return [tensors[p] if isinstance(arg, Input) else _scalar(arg) for p, arg in enumerate(args)]


def _scalar(arg: CpuScalar | Number) -> Tensor | Number:
    return torch.tensor(arg.value, dtype=arg.dtype, device="cpu") if isinstance(arg, CpuScalar) else arg


def _view(memory: Tensor, arg: Input, shape: Shape) -> Tensor:
    return memory.view(arg.dtype).as_strided(shape, arg.strides, arg.offset)


def _random(arg: Input, draw: Draw, generator: torch.Generator) -> Tensor:
    count = math.prod(arg.distinct_shape)
    overlaps = arg.span < count
    count = min(count, arg.span)
    if arg.dtype.is_floating_point:
        flat = torch.empty(count, dtype=torch.float64 if arg.dtype == torch.float64 else torch.float32, device="cpu")
        if draw.interval:
            flat.uniform_(*draw.interval, generator=generator)
        else:
            flat.normal_(generator=generator)
    else:
        unknown = (range(2),) if arg.dtype == torch.bool else _UNKNOWN_VALUES
        flat = _random_integers(count, draw.narrow(bounds(arg.values or unknown)), generator)
    return flat.as_strided(arg.distinct_shape, arg.strides) if overlaps else flat.view(arg.distinct_shape)


def _random_integers(count: int, runs: list[tuple[int, int]], generator: torch.Generator) -> Tensor:
    flat = torch.empty(count, dtype=torch.int64, device="cpu")
    total = 0.0
    for first, last in runs:
        # A range is weighted by the root of its length, so that a lone value beside a long range is still common.
        weight = math.sqrt(last - first + 1)
        total += weight
        values = torch.empty_like(flat).random_(first, last + 1 if last < 2**63 - 1 else None, generator=generator)
        flat = values.where(torch.rand(count, generator=generator, device="cpu") < weight / total, flat)
    # Faults tend to show at the extreme values, so both always occur.
    flat[-1:], flat[:1] = runs[-1][1], runs[0][0]
    return flat


def _distinct(arg: Input, draw: Draw, axis: int | None, generator: torch.Generator) -> Tensor | None:
    """Shuffles values that are evenly spread over all that `arg` may hold. None if there are too few of those."""
    shape, runs = arg.distinct_shape, draw.narrow(bounds(arg.values or _UNKNOWN_VALUES))
    count, available = math.prod(shape), sum(last - first + 1 for first, last in runs)
    length = count if axis is None else shape[axis]
    # Among so many values that the product below could overflow, a random one hardly repeats.
    if not 1 < length <= available < 2**31 or arg.span < count:
        return None
    order = torch.rand(count if axis is None else shape, generator=generator, device="cpu").argsort(axis or 0)
    values = (order * (available - 1) // (length - 1) + runs[0][0]).view(shape)
    for (_, last), (first, _) in pairwise(runs):
        values += (values > last) * (first - last - 1)
    return values


def _reconcile(memory: Tensor, args: list[Input], draw: Draw) -> None:
    """Moves each element that several integer inputs share to a value that all of them may hold."""
    for arg in [*args, *args]:  # Fixing a later input may spoil an earlier one, so there are two rounds.
        view = _view(memory, arg, arg.distinct_shape)
        values, runs = view.long(), draw.narrow(bounds(arg.values or ()))
        allowed = torch.stack([(values >= first) & (values <= last) for first, last in runs]).any(0)
        if not allowed.all():
            view.copy_(values.where(allowed, values.clamp(*max(runs, key=lambda run: run[1] - run[0]))))
