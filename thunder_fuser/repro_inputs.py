"""Describes the arguments of a call without their floating-point data, and makes arguments that fit a description."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from .ir.graph import Graph, Node, Number, Shape
from .ir.printer import literal
from .repro_text import atomically
from .runtime.layouts import may_overlap_itself, overlapping, span, updated_positions
from .scheduling.arguments import VECTOR_BYTES, ArgumentLayout

Values = Sequence[int | range]

# A view may begin far into a huge buffer. Beyond this many bytes, the unused start of it is left out.
_LONGEST_PREFIX = 2**20
_ALLOCATOR_ALIGNMENT = 512
_UNKNOWN_VALUES = (range(1, 4),)  # Likely to be valid both as indices and as divisors.
_OR_RANDOM = "or delete the line `saved_inputs=` for random data."


class SavedInputsError(OSError):
    """The file of a repro's saved inputs cannot be used."""


@dataclass(frozen=True)
class Input:
    """A tensor argument. Inputs with the same `storage` share memory, and `offset` counts elements from its start.

    `values` holds all values of an integer tensor, if they could be read. Floating-point data is random.
    """

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    _: KW_ONLY
    offset: int = 0
    storage: int | None = None
    values: Values | None = None

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        return span(self.shape, self.strides)

    @property
    def distinct_shape(self) -> Shape:
        """The shape with expanded axes cut to one element."""
        return tuple(min(n, 1) if s == 0 else n for n, s in zip(self.shape, self.strides, strict=True))

    def __repr__(self) -> str:
        parts = [str(tuple(self.shape)), f"strides={tuple(self.strides)}", f"dtype={self.dtype}"]
        parts += [f"offset={self.offset}"] if self.offset else []
        parts += [f"storage={self.storage}"] if self.storage is not None else []
        parts += [f"values={list(self.values)}"] if self.values is not None else []
        return f"Input({', '.join(parts)})"


@dataclass(frozen=True)
class CpuScalar:
    """A 0-dim tensor on the CPU, which a kernel takes by value."""

    dtype: torch.dtype
    value: Number

    def __repr__(self) -> str:
        return f"CpuScalar({self.dtype}, value={literal(self.value)})"


Argument = Input | CpuScalar | Number


def describe(node: Node, arg: Any, *, read: bool) -> Argument:
    """The argument for the input `node`. Only with `read` is the data of an integer tensor on the device looked at."""
    if type(arg) in (int, float, bool):
        return arg
    if not isinstance(arg, Tensor):  # NumPy's numbers, for instance, whose repr a script could not read.
        return int(arg) if isinstance(arg, Integral) else float(arg)
    if node.op == "scalar" and arg.is_cpu:
        return CpuScalar(arg.dtype, arg.item())
    values = read_values(arg) if read else None
    return Input(tuple(arg.shape), arg.stride(), arg.dtype, offset=int(arg.storage_offset()), values=values)


def locate(args: Sequence[Argument], addresses: Sequence[int]) -> list[Argument]:
    """Works out which inputs share memory, given each one's address and its offset into its own storage.

    It goes by address, since tensors can overlap without sharing a storage object. An address of 0 is unknown.
    """
    extents = sorted(
        (address - arg.offset * arg.dtype.itemsize, address, position, arg)
        for position, (arg, address) in enumerate(zip(args, addresses, strict=True))
        if isinstance(arg, Input) and arg.span and address
    )
    groups: list[list[tuple[int, int, int, Input]]] = []
    end = -1
    for extent in extents:
        base, address, _, arg = extent
        if base >= end:
            groups.append([])
        groups[-1].append(extent)
        end = max(end, address + arg.span * arg.dtype.itemsize)

    located = [replace(arg, offset=0) if isinstance(arg, Input) and not arg.span else arg for arg in args]
    shared = 0
    for group in sorted(groups, key=lambda group: min(position for _, _, position, _ in group)):
        start = group[0][0] // VECTOR_BYTES * VECTOR_BYTES
        prefix = min(address for _, address, _, _ in group) - start
        if prefix > _LONGEST_PREFIX:
            start += prefix // _ALLOCATOR_ALIGNMENT * _ALLOCATOR_ALIGNMENT
        for _, address, position, arg in group:
            offset = (address - start) // arg.dtype.itemsize
            located[position] = replace(arg, offset=offset, storage=shared if len(group) > 1 else None)
        shared += len(group) > 1
    return located


def layouts_of(graph: Graph, args: Sequence[Argument], device: str) -> list[ArgumentLayout | None]:
    """The layouts that the runtime would find in the arguments that these describe."""
    tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, Input)}
    aliased = {position for position, arg in tensors.items() if may_overlap_itself(arg.shape, arg.strides)}
    for storage in {arg.storage for arg in tensors.values()} - {None}:
        aliased |= overlapping([(_start(arg), _bytes(arg), p) for p, arg in tensors.items() if arg.storage == storage])
    aliased &= set(updated_positions(graph))
    layouts: list[ArgumentLayout | None] = []
    for position, (node, arg) in enumerate(zip(graph.inputs, args, strict=True)):
        if isinstance(arg, Input):
            misalignment = _start(arg) % VECTOR_BYTES if arg.span else 0
            layouts.append(ArgumentLayout(arg.strides, misalignment, position in aliased))
        else:
            in_place = isinstance(arg, CpuScalar) and device == "cpu" and arg.dtype == node.dtype
            layouts.append(ArgumentLayout(()) if in_place else None)
    return layouts


def _start(arg: Input) -> int:
    return arg.offset * arg.dtype.itemsize


def _bytes(arg: Input) -> int:
    return arg.span * arg.dtype.itemsize


def read_values(tensor: Tensor) -> Values | None:
    """A few ranges that hold every value of an integer tensor. It synchronises.

    One range would not do: between an ignored label of -100 and the real labels lie invalid indices, and between
    divisors of both signs lies zero. So the two extremes stand apart from the rest, and so do the signs.
    """
    if tensor.is_floating_point() or not tensor.numel():
        return None
    tensor = _distinct(tensor.detach())
    if tensor.dtype == torch.bool:
        return [1] if tensor.all() else None if tensor.any() else [0]
    low, high = map(int, torch.aminmax(tensor))
    runs = [(low, low), (high, high)]
    inner = (tensor > low) & (tensor < high)
    for part in (tensor < 0, tensor == 0, tensor > 0):
        if (chosen := inner & part).any():
            runs.append((int(tensor.where(chosen, high).amin()), int(tensor.where(chosen, low).amax())))
    merged: list[tuple[int, int]] = []
    for first, last in sorted(runs):
        if merged and first <= merged[-1][1] + 1:
            first = merged.pop()[0]
        merged.append((first, last))
    return [first if first == last else range(first, last + 1) for first, last in merged]


def bounds(values: Values) -> list[tuple[int, int]]:
    """The first and last of each part of `values`, in rising order."""
    return sorted((part, part) if isinstance(part, int) else (part.start, part.stop - 1) for part in values)


def _distinct(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def save_tensors(path: Path, args: Sequence[Tensor | Number]) -> None:
    """Writes the bytes of each tensor's own elements as a NumPy archive, which holds no pickle."""
    arrays = {
        f"in{position}": _bytes_of(_distinct(arg.detach()))
        for position, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    with atomically(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)


def load_tensors(path: Path, args: Sequence[Argument]) -> dict[int, Tensor]:
    """What `save_tensors` wrote, by the argument's position."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy it too, {_OR_RANDOM}")
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (BadZipFile, ValueError, EOFError):  # NumPy's own message would advise loading it as a pickle.
        raise SavedInputsError(f"{path} is damaged. Copy it again, {_OR_RANDOM}") from None
    tensors = {}
    for position, arg in enumerate(args):
        if isinstance(arg, Input) and arg.span:
            raw = arrays.get(f"in{position}")
            if raw is None or raw.nbytes != math.prod(arg.distinct_shape) * arg.dtype.itemsize:
                raise SavedInputsError(f"{path} holds no data that fits in{position}; it belongs to another repro")
            tensors[position] = torch.from_numpy(raw).view(arg.dtype).view(arg.distinct_shape)
    return tensors


@dataclass(frozen=True)
class Draw:
    """How to make up data."""

    interval: tuple[float, float] | None = None  # Of floating-point values; None for a normal distribution.
    narrow: Callable[[list[tuple[int, int]]], list[tuple[int, int]]] = list  # Of the values of integers.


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
        # Where dtypes share bytes, those with the fewest valid values come last.
        order = sorted(group, key=lambda p: (not group[p].dtype.is_floating_point, group[p].dtype == torch.bool))
        for position in order:
            arg = group[position]
            contents = _distinct(data[position]) if position in data else _random(arg, draw, generator)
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
        flat = torch.empty(count, dtype=torch.promote_types(arg.dtype, torch.float32), device="cpu")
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
        # By the root of its length, so that a lone value beside a long run is still common.
        weight = math.sqrt(last - first + 1)
        total += weight
        values = torch.empty_like(flat).random_(first, last + 1 if last < 2**63 - 1 else None, generator=generator)
        flat = values.where(torch.rand(count, generator=generator, device="cpu") < weight / total, flat)
    # Faults tend to sit at the extremes.
    flat[-1:], flat[:1] = runs[-1][1], runs[0][0]
    return flat


def _reconcile(memory: Tensor, args: list[Input], draw: Draw) -> None:
    """Moves each element that several integer inputs share to a value that all of them may hold."""
    for arg in args * 2:
        view = _view(memory, arg, arg.distinct_shape)
        values, runs = view.long(), draw.narrow(bounds(arg.values or ()))
        allowed = torch.stack([(values >= first) & (values <= last) for first, last in runs]).any(0)
        if not allowed.all():
            view.copy_(values.where(allowed, values.clamp(*max(runs, key=lambda run: run[1] - run[0]))))
