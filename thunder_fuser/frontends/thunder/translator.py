"""Keeps the values that stand for a trace's proxies, while its symbols are translated."""

from __future__ import annotations

from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy, pytype

from ...composites import Traced
from ...ir.builder import convert_number
from ...ir.infer import require
from ...program import ProgramBuilder, Scalar, Value
from ...program.statements import Operand
from .proxies import new_value


class Translator:
    """A proxy that nothing has defined becomes an argument of the program."""

    def __init__(self) -> None:
        self.builder = ProgramBuilder()
        self.proxies: dict[Value, Proxy] = {}  # For each value, the first proxy that it stood for.
        self.device: torch.device | None = None  # The device of the prim that is being translated.
        self._values: dict[str, Value] = {}

    def define(self, proxy: Proxy, value: Value) -> Value:
        self._values[proxy.name] = value
        self.proxies.setdefault(value, proxy)
        return value

    def value(self, proxy: Proxy) -> Value:
        return self._values.get(proxy.name) or self.define(proxy, self.builder.argument(new_value(proxy)))

    def tensor(self, proxy: object) -> Value:
        require(isinstance(proxy, TensorProxy), f"{proxy!r} is not a tensor")
        return self.value(proxy)

    def operand(self, x: Any, dtype: torch.dtype) -> Operand:
        """A tensor or a number, as an operand of `dtype`."""
        if isinstance(x, TensorProxy):
            value = self.value(x)
            return Scalar(value, dtype) if not value.shape and value.dtype != dtype else self.cast(value, dtype)
        if isinstance(x, NumberProxy):
            require(pytype(x) is not complex, "complex numbers are not supported")
            return Scalar(self.value(x), dtype)
        return Scalar(convert_number(x, dtype), dtype)

    def op(self, name: str, *operands: Any, **attrs: Any) -> Value:
        return self.builder.apply(name, *operands, device=self.device, **attrs)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.op("cast", value, dtype=dtype)

    def traced(self, argument: Any) -> Any:
        """An argument of a symbol as a composite takes it: with a `Traced` for each tensor, and torch's dtypes."""
        if isinstance(argument, TensorProxy):
            return Traced(self.builder, self.value(argument))
        if isinstance(argument, tuple):
            return tuple(map(self.traced, argument))
        if isinstance(argument, list):
            return list(map(self.traced, argument))
        if isinstance(argument, dict):
            return {name: self.traced(value) for name, value in argument.items()}
        return dtypes.to_torch_dtype(argument) if isinstance(argument, dtypes.dtype) else argument
