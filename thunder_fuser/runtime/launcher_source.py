"""What both kinds of generated launcher are written with: their globals, and the lines that they have in common.

`launcher.py` writes the launcher of one plan, and `host/writer.py` that of a whole forward or backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..codegen.kernel_plan import Buffer
from . import torch_calls
from .flight import recorder


class Namespace:
    """The globals of one generated function: those that every launcher has, `names`, and what its lines ask for."""

    def __init__(self, device: torch.device, **names: Any) -> None:
        self._names: dict[str, Any] = {
            "allocate": torch_calls.allocator(device),
            "current_stream": torch_calls.stream_getter(),
            "device": device,
            "finish": recorder.finish,
            "increment_version": torch_calls.version_bumper(),
            **names,
        }

    def constant(self, value: object) -> str:
        """The name of a new global that holds `value`."""
        name = f"constant{len(self._names)}"
        self._names[name] = value
        return name

    def dtype(self, dtype: torch.dtype) -> str:
        name = str(dtype).replace(".", "_")
        self._names[name] = dtype
        return name

    def function(self, name: str, lines: Iterable[str], file_name: str) -> Callable[..., Any]:
        """Runs the `lines` that define the function `name`, and returns it. Tracebacks show `file_name`."""
        exec(compile("\n".join(lines), file_name, "exec"), self._names)
        return self._names.pop(name)  # Left among its own globals, it would be freed only by the garbage collector.

    def scalar_line(self, buffer: Buffer, given: str, convert: str) -> str:
        """The line that gives a scalar argument's variable its value. A Python float skips the call of `convert`."""
        converted = f"{convert}({given}, {self.dtype(buffer.dtype)}, device)"
        if buffer.dtype.is_floating_point:
            converted = f"{given} if type({given}) is float else {converted}"
        return f"{value_name(buffer)} = {converted}"


def stream_line(device: torch.device) -> str:
    return f"stream = current_stream({device.index})" if device.type == "cuda" else "stream = 0"


def tensor_name(buffer: Buffer) -> str:
    return f"tensor_{buffer.name}"


def value_name(buffer: Buffer) -> str:
    return f"value_{buffer.name}"


def listed(items: Iterable[str]) -> str:
    """Each item with a comma after it, so that in parentheses even one makes a tuple."""
    return "".join(f"{item}, " for item in items)
