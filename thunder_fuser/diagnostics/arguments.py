"""Describes the arguments of a call by their layouts and shared memory, without their floating-point data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import count
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..indexing.strides import may_overlap_itself, overlapping, overlapping_runs, span
from ..ir.graph import Graph, Node, Number, Shape
from ..ir.printer import literal
from ..runtime.layouts import updated_positions
from ..scheduling.arguments import VECTOR_BYTES, ArgumentLayout

Values = Sequence[int | range]

# A view may begin far into a huge buffer. Beyond this many bytes, the unused start of it is left out.
_LONGEST_PREFIX = 2**20
_ALLOCATOR_ALIGNMENT = 512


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
    """Describes the argument for the input `node`. With `read` it synchronises to get an integer tensor's values."""
    if type(arg) in (int, float, bool):
        return arg
    if not isinstance(arg, Tensor):  # A script could not read the repr of a NumPy number, for instance.
        return int(arg) if isinstance(arg, Integral) else float(arg)
    if node.op == "scalar" and arg.is_cpu:
        return CpuScalar(arg.dtype, arg.item())
    values = read_values(arg) if read else None
    return Input(tuple(arg.shape), arg.stride(), arg.dtype, offset=int(arg.storage_offset()), values=values)


def describe_all(graph: Graph, args: Sequence[Any], *, read: bool) -> list[Argument]:
    """Describes every argument of a call, and which of them share memory."""
    described = [describe(node, arg, read=read) for node, arg in zip(graph.inputs, args, strict=True)]
    return locate(described, [arg.data_ptr() if isinstance(arg, Tensor) else 0 for arg in args])


def locate(args: Sequence[Argument], addresses: Sequence[int]) -> list[Argument]:
    """Works out which inputs share memory, given each one's address and its offset into its own storage.

    It goes by address, since tensors can overlap without sharing a storage object. An address of 0 is unknown.
    """
    tensors = {p: arg for p, arg in enumerate(args) if isinstance(arg, Input) and arg.span and addresses[p]}
    storage_starts = {position: addresses[position] - _start(arg) for position, arg in tensors.items()}
    # Each range begins where its storage does, so that disjoint views of one storage are grouped too.
    groups = overlapping_runs((storage_starts[p], _start(arg) + _bytes(arg), p) for p, arg in tensors.items())

    located = [replace(arg, offset=0) if isinstance(arg, Input) and not arg.span else arg for arg in args]
    storage_numbers = count()
    for group in sorted(groups, key=min):
        start = storage_starts[group[0]] // VECTOR_BYTES * VECTOR_BYTES
        prefix = min(addresses[position] for position in group) - start
        if prefix > _LONGEST_PREFIX:
            start += prefix // _ALLOCATOR_ALIGNMENT * _ALLOCATOR_ALIGNMENT
        storage = next(storage_numbers) if len(group) > 1 else None
        for position in group:
            offset = (addresses[position] - start) // tensors[position].dtype.itemsize
            located[position] = replace(tensors[position], offset=offset, storage=storage)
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
            is_on_device = isinstance(arg, CpuScalar) and device == "cpu" and arg.dtype == node.dtype
            layouts.append(ArgumentLayout(()) if is_on_device else None)
    return layouts


def _start(arg: Input) -> int:
    return arg.offset * arg.dtype.itemsize


def _bytes(arg: Input) -> int:
    return arg.span * arg.dtype.itemsize


def read_values(tensor: Tensor) -> Values | None:
    """A few ranges that hold every value of an integer tensor. It synchronises.

    One range would not do: between an ignored label of -100 and the real labels lie invalid indices, and between
    divisors of both signs lies zero. So each extreme gets a range of its own, and so does each sign.
    """
    if tensor.is_floating_point() or not tensor.numel():
        return None
    tensor = without_broadcast(tensor.detach())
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
    return values_within(merged)


def values_within(runs: Sequence[tuple[int, int]]) -> Values:
    """The inverse of `bounds`."""
    return [first if first == last else range(first, last + 1) for first, last in runs]


def bounds(values: Values) -> list[tuple[int, int]]:
    """The first and last value of each range in `values`, in ascending order."""
    return sorted((part, part) if isinstance(part, int) else (part.start, part.stop - 1) for part in values)


def without_broadcast(tensor: Tensor) -> Tensor:
    """A view with each expanded axis cut to one element."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
