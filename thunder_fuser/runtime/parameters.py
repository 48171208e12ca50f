"""A launch's parameters, laid out in memory as `cuLaunchKernel` reads them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from ..codegen.kernel_plan import Buffer, ByAddress, ByValue, Constant, Launch, Parameter
from ..indexing.sizes import is_static
from ..indexing.strides import span
from ..ir.graph import Number

# `kernel(stream, *values)` makes one launch, given an address or a number for each of `varying_parameters`.
# If the number of blocks changes between calls, it is the first of the values.
BoundKernel = Callable[..., None]

_SLOT_BYTES = 8
_CONSTANT_LETTERS = {torch.int32: "i", torch.int64: "q", torch.float32: "f", torch.float64: "d"}


def signature(launch: Launch) -> str:
    """The parameters' types, in the letters of the `struct` module, or T for a table."""
    return "T" if launch.is_table else "".join(map(_letter, launch.parameters))


def parameter_bytes(launch: Launch) -> int:
    return len(launch.parameters) * _SLOT_BYTES if launch.is_table else struct.calcsize(signature(launch))


def span_bytes(buffer: Buffer) -> int:
    """How many bytes a kernel may reach through a pointer to `buffer`."""
    return span(buffer.shape, buffer.strides) * buffer.dtype.itemsize


def varying_parameters(launch: Launch) -> list[Parameter]:
    """Those that each call has to give, in the order of their slots."""
    order, fixed = _slots(launch)
    return [launch.parameters[position] for position in order[fixed:]]


def _slots(launch: Launch) -> tuple[list[int], int]:
    """The position of each slot's parameter, and how many of the first slots are the same in every call."""
    is_fixed = [isinstance(parameter, Constant) and is_static(parameter.value) for parameter in launch.parameters]
    positions = list(range(len(is_fixed)))
    if launch.is_table:  # A table is these slots, and the first pointer is to it.
        return positions, [*is_fixed, False].index(False)
    return sorted(positions, key=lambda position: not is_fixed[position]), sum(is_fixed)


class ParameterBlock:
    """The memory of one launch's parameters. Constants are written once, and `fill` writes those in `varying`.

    Only one thread may use it at a time.
    """

    def __init__(self, launch: Launch) -> None:
        parameters, (order, fixed) = launch.parameters, _slots(launch)
        slots = (ctypes.c_uint64 * len(parameters))()
        self._pointers = (ctypes.c_void_p * len(parameters))()
        for slot, position in enumerate(order):
            self._pointers[position] = ctypes.addressof(slots) + slot * _SLOT_BYTES
            if slot < fixed and isinstance(constant := parameters[position], Constant):
                struct.pack_into(_letter(constant), slots, slot * _SLOT_BYTES, constant.value)
        self.varying = varying_parameters(launch)
        self.address = ctypes.addressof(self._pointers)
        # A value of 4 bytes is padded to fill its slot.
        letters = (f"{letter}4x" if letter in "if" else letter for letter in map(_letter, self.varying))
        self.fill = functools.partial(struct.Struct("".join(letters)).pack_into, slots, fixed * _SLOT_BYTES)

    def filled(self, *values: Number) -> int:
        self.fill(*values)
        return self.address


def _letter(parameter: Parameter) -> str:
    if isinstance(parameter, ByAddress):
        return "Q"
    if isinstance(parameter, ByValue):
        return "d" if parameter.buffer.dtype.is_floating_point else "q"
    return _CONSTANT_LETTERS[parameter.dtype]
