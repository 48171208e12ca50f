"""A kernel's parameters. Each is added when the lowering first asks for it."""

from __future__ import annotations

import torch

from ..ir import Node
from ..ir.graph import Number
from .kernel_ir.expressions import Variable
from .kernel_ir.names import Names
from .kernel_ir.types import DOUBLE, INDEX, INT64, Pointer, stored_type
from .kernel_plan import Buffer, ByAddress, ByValue, Constant, Parameter
from .memory import Memory


class Parameters:
    def __init__(self, memory: Memory, names: Names) -> None:
        self._memory, self._names = memory, names
        self._buffers: dict[Buffer, Variable] = {}
        self._written: set[Buffer] = set()
        self._constants: dict[Variable, tuple[Number, torch.dtype | None]] = {}  # A size has the index type.
        self._changing: dict[tuple[str, torch.dtype | None], Variable] = {}

    def input(self, node: Node) -> Variable:
        return self._pointer(self._memory.buffers[node], "in")

    def output(self, node: Node) -> Variable:
        self._written.add(self._memory.buffers[node])
        return self._pointer(self._memory.buffers[node], "out")

    def workspace(self, buffer: Buffer, *, written: bool) -> Variable:
        if written:
            self._written.add(buffer)
        return self._pointer(buffer, "partials")

    def _pointer(self, buffer: Buffer, stem: str) -> Variable:
        """An argument that is updated in place has one parameter, both for reading and for writing."""
        if buffer not in self._buffers:
            self._buffers[buffer] = Variable(Pointer(stored_type(buffer.dtype)), self._names.numbered(stem))
        return self._buffers[buffer]

    def scalar(self, node: Node) -> Variable:
        """An argument that is passed by value, as a double or as a 64-bit integer."""
        buffer = self._memory.buffers[node]
        if buffer not in self._buffers:
            type = DOUBLE if buffer.dtype.is_floating_point else INT64
            self._buffers[buffer] = Variable(type, self._names.numbered("scalar"))
        return self._buffers[buffer]

    def size(self, stem: str, value: int) -> Variable:
        variable = Variable(INDEX, self._names.exclusive(stem))
        self._constants[variable] = value, None
        return variable

    def changing(self, value: int, dtype: torch.dtype | None = None) -> Variable:
        """A size that changes between calls, or with `dtype` a reciprocal. All its uses share one parameter."""
        if (key := (str(value), dtype)) not in self._changing:
            type, stem = (stored_type(dtype), "reciprocal") if dtype else (INDEX, "size")
            self._changing[key] = variable = Variable(type, self._names.numbered(stem))
            self._constants[variable] = value, dtype
        return self._changing[key]

    def factor(self, value: Number, dtype: torch.dtype) -> Variable:
        variable = Variable(stored_type(dtype), self._names.numbered("factor"))
        self._constants[variable] = value, dtype
        return variable

    @property
    def written(self) -> frozenset[Variable]:
        return frozenset(self._buffers[buffer] for buffer in self._written)

    def in_order(self, index_dtype: torch.dtype) -> dict[Variable, Parameter]:
        """Each variable with what a launch passes for it: the inputs, then the outputs, and then the constants."""
        passed: dict[Variable, Parameter] = {}
        for buffer in sorted(self._buffers, key=self._written.__contains__):
            variable = self._buffers[buffer]
            if isinstance(variable.type, Pointer):
                passed[variable] = ByAddress(buffer, buffer in self._written)
            else:
                passed[variable] = ByValue(buffer)
        for variable, (value, dtype) in self._constants.items():
            passed[variable] = Constant(value, dtype or index_dtype)
        return passed
