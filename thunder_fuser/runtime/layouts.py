"""Checks a call's arguments against the graph, and describes how they lie in memory."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import Buffer
from ..ir.builder import convert_number
from ..ir.graph import Graph, GraphError, Node, Number, Shape
from ..scheduling.arguments import VECTOR_BYTES, ArgumentLayout
from .errors import FusionError

Layouts = tuple[ArgumentLayout | None, ...]
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def argument_layouts(graph: Graph, args: Sequence[Any], device: torch.device) -> Layouts:
    """One for each argument, or None for a scalar that goes by value. An argument that does not fit is an error."""
    if len(args) != len(graph.inputs):
        raise FusionError(f"the fusion takes {len(graph.inputs)} arguments but was given {len(args)}")
    device = indexed(device)
    tensors: dict[int, Tensor] = {}
    for position, (node, arg) in enumerate(zip(graph.inputs, plain_arguments(args), strict=True)):
        if node.op == "scalar" and scalar_value(arg, node.dtype, device) is not None:
            continue
        if problem := _problem(node, arg, device):
            raise FusionError(f"argument {position} {problem}")
        tensors[position] = arg
    updated = updated_positions(graph)
    aliased = set()
    if updated:
        extents = [(t.data_ptr(), span(t.shape, t.stride()) * t.itemsize, position) for position, t in tensors.items()]
        aliased = overlapping(extents) & set(updated)
    for position in updated:
        tensor = tensors[position]
        if tensor.numel() and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise FusionError(f"argument {position} is updated in place, but it is expanded; clone() it first")
        if may_overlap_itself(tensor.shape, tensor.stride()):
            aliased.add(position)
    return tuple(
        _layout(tensors[position], position in aliased) if position in tensors else None
        for position in range(len(args))
    )


def plain_arguments(args: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor as one whose memory holds its values. Few need a copy for that."""
    return [_plain(position, arg) if isinstance(arg, Tensor) else arg for position, arg in enumerate(args)]


def scalar_value(arg: Any, dtype: torch.dtype, device: torch.device) -> Number | None:
    """The number to pass for a scalar argument, or None if `arg` is not one that goes by value."""
    if type(arg) in PLAIN_TYPES:
        is_in_place = device.type == "cpu" and arg.dtype == dtype  # In the emulator, the CPU is the device.
        if not arg.is_cpu or arg.ndim or is_in_place:
            return None
        arg = arg.item()
    if not isinstance(arg, int | float):
        if not isinstance(arg, numbers.Real):
            return None
        arg = int(arg) if isinstance(arg, numbers.Integral) else float(arg)
    try:
        return convert_number(arg, dtype)
    except GraphError as error:
        raise FusionError(f"a scalar argument does not fit: {error}") from None


def indexed(device: torch.device) -> torch.device:
    """The device as its tensors name it."""
    if device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    if device.type == "cpu":
        return torch.device("cpu")
    raise FusionError(f"fusions run on CUDA devices, or on the CPU in the emulator, but not on {device}")


def updated_positions(graph: Graph) -> list[int]:
    targets = {target for target, _ in graph.updates}
    return [position for position, node in enumerate(graph.inputs) if node in targets]


def span(shape: Shape, strides: Shape) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span_bytes(buffer: Buffer) -> int:
    return span(buffer.shape, buffer.strides) * buffer.dtype.itemsize


def overlapping(extents: Sequence[tuple[int, int, int]]) -> set[int]:
    """Given (address, bytes, label) for each extent, the labels of those that overlap another."""
    found: set[int] = set()
    reach, farthest = 0, -1
    for address, size, label in sorted(extents):
        if size and address < reach:
            found.update((label, farthest))
        if size and address + size > reach:
            reach, farthest = address + size, label
    return found


def may_overlap_itself(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def copy_in_same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    count = span(tensor.shape, tensor.stride())
    offset = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
    memory = torch.empty(offset + count, dtype=tensor.dtype, device=tensor.device)
    memory[offset:].copy_(tensor.detach().as_strided((count,), (1,)))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _plain(position: int, tensor: Any) -> Tensor:
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if type(tensor) not in PLAIN_TYPES:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise FusionError(
                f"argument {position} is a {type(tensor).__name__}, whose values a kernel cannot read from memory; "
                "pass an ordinary tensor"
            )
        tensor = Tensor.as_subclass(tensor, Tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise FusionError(f"argument {position} is a sparse or nested tensor; pass a dense one")
    if tensor._is_zerotensor():  # Autograd's zero gradient, which has no memory.
        zeros = torch.zeros(span(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
        return zeros.as_strided(tensor.shape, tensor.stride())
    return copy_in_same_layout(tensor) if needs_copy(tensor) else tensor


def needs_copy(arg: Any) -> bool:
    """Whether `arg` is lazily negated, or lies between two aligned addresses, as weights mapped from a file may."""
    if not isinstance(arg, Tensor):
        return False
    try:
        return arg.is_neg() or bool(arg.numel() and arg.data_ptr() % arg.itemsize)
    except RuntimeError:  # It has no memory, which `argument_layouts` reports.
        return False


def _problem(node: Node, arg: Any, device: torch.device) -> str | None:
    if not isinstance(arg, Tensor):
        return f"must be a {'real number or a ' * (node.op == 'scalar')}tensor, not a {type(arg).__name__}"
    if arg.device != device:
        return f"is on {arg.device}, but the fusion runs on {device}"
    if arg.shape != node.shape or arg.dtype != node.dtype:
        return f"is a {arg.dtype} tensor of shape {list(arg.shape)}; expected {node.dtype} of shape {list(node.shape)}"
    try:
        address, capacity = arg.data_ptr(), arg.untyped_storage().nbytes()
    except RuntimeError as error:
        return f"has no memory that a kernel could read: {error}"
    start, size = int(arg.storage_offset()) * arg.itemsize, span(node.shape, arg.stride()) * arg.itemsize
    if size and (address == start or start + size > capacity):
        return "has no memory behind it: its storage was freed or shrunk"
    return None


def _layout(tensor: Tensor, aliased: bool) -> ArgumentLayout:
    return ArgumentLayout(tensor.stride(), tensor.data_ptr() % VECTOR_BYTES if tensor.numel() else 0, aliased)
