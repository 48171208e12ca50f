"""A launch's parameters, laid out in memory as `cuLaunchKernel` reads them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from ..codegen.kernel_plan import Buffer, ByAddress, ByValue, Constant, Launch, Parameter
from ..indexing.strides import span
from ..ir.graph import Number

# `kernel(stream, *values)` makes one launch, given an address or a number for each parameter that is no constant.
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


class ParameterBlock:
    """The memory of one launch's parameters. Constants are written once, and `fill` writes those in `varying`.

    Only one thread may use it at a time.
    """

    def __init__(self, launch: Launch) -> None:
        parameters = launch.parameters
        # The constants come first, as they do in a table. So a table is these slots, and the first pointer is to it.
        order = sorted(range(len(parameters)), key=lambda position: not isinstance(parameters[position], Constant))
        slots = (ctypes.c_uint64 * len(parameters))()
        self._pointers = (ctypes.c_void_p * len(parameters))()
        for slot, position in enumerate(order):
            self._pointers[position] = ctypes.addressof(slots) + slot * _SLOT_BYTES
            if isinstance(constant := parameters[position], Constant):
                struct.pack_into(_letter(constant), slots, slot * _SLOT_BYTES, constant.value)
        self.varying = [parameter for parameter in parameters if not isinstance(parameter, Constant)]
        self.address = ctypes.addressof(self._pointers)
        start = (len(parameters) - len(self.varying)) * _SLOT_BYTES
        self.fill = functools.partial(struct.Struct("".join(map(_letter, self.varying))).pack_into, slots, start)

    def filled(self, *values: Number) -> int:
        self.fill(*values)
        return self.address


def _letter(parameter: Parameter) -> str:
    if isinstance(parameter, ByAddress):
        return "Q"
    if isinstance(parameter, ByValue):
        return "d" if parameter.buffer.dtype.is_floating_point else "q"
    return _CONSTANT_LETTERS[parameter.dtype]
