"""The fake tensors in a graph's metadata, as the values of a program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import debug_options
from ...composites import Traced
from ...ir.graph import DTYPES, Number
from ...program import ProgramBuilder, Scalar, Value
from ...program.statements import UNKNOWN_SIZE
from ..tensor_support import device_refusal, dtype_refusal
from .sizes import Sizes, is_strided


@dataclass(frozen=True)
class Claims:
    """What the options let us take. They are read once, when a graph is compiled."""

    cpu: bool
    matmul: bool

    @staticmethod
    def current() -> Claims:
        enabled = debug_options.current().enable
        return Claims(cpu="emulator" in enabled, matmul="matmul" in enabled)

    def refusal(self, example: Tensor) -> str | None:
        """Why our kernels cannot read and write such a tensor, whatever its sizes, or None if they can."""
        if not is_strided(example):
            return "sparse and nested tensors are not supported"
        return self.type_refusal(example.dtype, example.device)

    def type_refusal(self, dtype: torch.dtype, device: torch.device) -> str | None:
        return dtype_refusal(dtype) or device_refusal(device, has_emulator=self.cpu)

    def new_value(self, example: Any, sizes: Sizes, *, requires_grad: bool = False) -> Value:
        if not isinstance(example, Tensor):
            return Value(fusible=False)
        shape = sizes.all(example.shape) if is_strided(example) else (UNKNOWN_SIZE,) * example.ndim
        fusible = self.refusal(example) is None and UNKNOWN_SIZE not in shape
        return Value(shape, example.dtype, example.device, requires_grad, fusible)


def is_cpu_scalar(example: Tensor) -> bool:
    return example.ndim == 0 and example.device.type == "cpu" and example.dtype in DTYPES


class HostScalar(Traced):
    """A number that is given at run time, or a CPU tensor of rank 0 beside a GPU's. Kernels get it by value.

    A literal `source` stands for such a tensor that always holds it.
    """

    def __init__(
        self, builder: ProgramBuilder, source: Value | Number, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(builder, builder.full(Scalar(source, dtype), shape=(), device=device))
        self.is_number = isinstance(source, Value) and not source.is_tensor
