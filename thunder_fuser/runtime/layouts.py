"""Checks a call's arguments against the graph, and describes how they lie in memory."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..indexing.strides import may_overlap_itself, overlapping, span
from ..ir.builder import convert_number
from ..ir.graph import Graph, GraphError, Node, Number
from ..scheduling.arguments import VECTOR_BYTES, ArgumentLayout
from .devices import indexed
from .errors import FusionError
from .unwrapping import PLAIN_TYPES, plain_arguments

Layouts = tuple[ArgumentLayout | None, ...]
# Once a storage is freed, as FSDP does, a tensor's address is just its offset. So a lower address needs a closer look.
LOWEST_USUAL_ADDRESS = 2**40


def argument_layouts(graph: Graph, args: Sequence[Any], device: torch.device) -> Layouts:
    """The layout of each argument, or None for a scalar that is passed by value. It raises if one does not fit."""
    if len(args) != len(graph.inputs):
        raise FusionError(f"the fusion takes {len(graph.inputs)} arguments but was given {len(args)}")
    device = indexed(device)
    tensors: dict[int, Tensor] = {}
    for position, (node, arg) in enumerate(zip(graph.inputs, plain_arguments(args), strict=True)):
        if node.op == "scalar" and scalar_value(arg, node.dtype, device) is not None:
            continue
        if complaint := _complaint(node, arg, device):
            raise FusionError(f"argument {position} {complaint}")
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


def scalar_value(arg: Any, dtype: torch.dtype, device: torch.device) -> Number | None:
    """The number to pass for a scalar argument, or None if `arg` cannot be passed by value."""
    if type(arg) in PLAIN_TYPES:
        is_on_device = device.type == "cpu" and arg.dtype == dtype  # In the emulator, the CPU is the device.
        if not arg.is_cpu or arg.ndim or is_on_device:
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


def misalignment_of(tensor: Tensor) -> int:
    """The bytes by which its first element lies past a vector boundary."""
    return tensor.data_ptr() % VECTOR_BYTES if tensor.numel() else 0


def updated_positions(graph: Graph) -> list[int]:
    targets = {target for target, _ in graph.updates}
    return [position for position, node in enumerate(graph.inputs) if node in targets]


def _complaint(node: Node, arg: Any, device: torch.device) -> str | None:
    if not isinstance(arg, Tensor):
        expected = "a real number or a tensor" if node.op == "scalar" else "a tensor"
        return f"must be {expected}, not a {type(arg).__name__}"
    if arg.device != device:
        return f"is on {arg.device}, but the fusion runs on {device}"
    if arg.shape != node.shape or arg.dtype != node.dtype:
        return f"is a {arg.dtype} tensor of shape {list(arg.shape)}; expected {node.dtype} of shape {list(node.shape)}"
    try:
        address, capacity = arg.data_ptr(), arg.untyped_storage().nbytes()
    except RuntimeError as error:
        if torch._C._functorch.is_batchedtensor(arg) or torch._C._functorch.is_legacy_batchedtensor(arg):
            return "has no memory of its own: it is batched by vmap, as with is_grads_batched or vectorize"
        return f"has no memory that a kernel could read: {error}"
    start, size = int(arg.storage_offset()) * arg.itemsize, span(node.shape, arg.stride()) * arg.itemsize
    if size and (address == start or start + size > capacity):
        return "has no memory behind it: its storage was freed or shrunk"
    return None


def _layout(tensor: Tensor, aliased: bool) -> ArgumentLayout:
    return ArgumentLayout(tensor.stride(), misalignment_of(tensor), aliased)
