"""Grad mode inside traced code. Thunder keeps it in its compile data, which torch's own functions do not see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder.core.compile_data import get_compile_data


def _is_grad_enabled() -> bool:
    """A `no_grad` block asks this for the mode to restore, so the end of an inner one must not turn gradients on."""
    return get_compile_data().is_grad_enabled


def _enter_inference_mode(block: Any) -> None:
    """Only its effect on gradients is kept. The results are ordinary tensors."""
    block.outer_grad_mode, get_compile_data().is_grad_enabled = _is_grad_enabled(), not block.mode


def _exit_inference_mode(block: Any, *exception: object) -> None:
    get_compile_data().is_grad_enabled = block.outer_grad_mode


LOOKASIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.is_grad_enabled: _is_grad_enabled,
    torch.inference_mode: torch.inference_mode,  # Run, not interpreted, so that the object really gets its mode.
    torch.inference_mode.__enter__: _enter_inference_mode,
    torch.inference_mode.__exit__: _exit_inference_mode,
}
