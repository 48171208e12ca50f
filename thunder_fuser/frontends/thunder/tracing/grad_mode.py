"""Grad mode and autocast inside traced code. Thunder keeps them in its compile data, which torch does not see."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from thunder.core.compile_data import get_compile_data
from thunder.core.dtypes import to_torch_dtype

_inference_block: ContextVar[bool | None] = ContextVar("inference_block", default=None)


def is_grad_enabled() -> bool:
    """The mode at this point of the traced code. It is off where no function is being compiled.

    A `no_grad` block asks this for the mode to restore, so the end of an inner one must not turn gradients on.
    """
    data = get_compile_data()
    return data is not None and data.is_grad_enabled


def inference_block() -> bool | None:
    """The mode of the innermost `inference_mode` block of the traced code, if it is in one."""
    return _inference_block.get()


def _enter_inference_mode(block: Any) -> None:
    """Only its effect on gradients is kept. The results are ordinary tensors."""
    block.outer_grad_mode, get_compile_data().is_grad_enabled = is_grad_enabled(), not block.mode
    block.outer_block = _inference_block.set(block.mode)


def _exit_inference_mode(block: Any, *exception: object) -> None:
    get_compile_data().is_grad_enabled = block.outer_grad_mode
    _inference_block.reset(block.outer_block)


def _innermost_autocast(device_type: str) -> tuple[Any, bool] | None:
    """The caller's autocast is at the bottom of Thunder's stack."""
    states = reversed(get_compile_data().autocast_stack.stack)
    return next(((dtype, is_enabled) for device, dtype, is_enabled in states if device == device_type), None)


def _is_autocast_enabled(device_type: str = "cuda") -> bool:
    state = _innermost_autocast(device_type)
    return bool(state[1]) if state else torch.is_autocast_enabled(device_type)


def _autocast_dtype(device_type: str) -> torch.dtype:
    state = _innermost_autocast(device_type)
    return to_torch_dtype(state[0]) if state and state[0] is not None else torch.get_autocast_dtype(device_type)


LOOKASIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.is_grad_enabled: is_grad_enabled,
    torch.inference_mode: torch.inference_mode,  # Run, not interpreted, so that the object really gets its mode.
    torch.inference_mode.__enter__: _enter_inference_mode,
    torch.inference_mode.__exit__: _exit_inference_mode,
    torch.is_autocast_enabled: _is_autocast_enabled,
    torch.is_autocast_cpu_enabled: lambda: _is_autocast_enabled("cpu"),
    torch.get_autocast_dtype: _autocast_dtype,
    torch.get_autocast_gpu_dtype: lambda: _autocast_dtype("cuda"),
    torch.get_autocast_cpu_dtype: lambda: _autocast_dtype("cpu"),
}
