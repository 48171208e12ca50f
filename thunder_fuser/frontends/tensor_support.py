"""The dtypes and devices that our kernels take, in the words of `why_unfused`. Each function gives None if they do."""

from __future__ import annotations

import torch

from ..ir.graph import STORABLE


def dtype_refusal(dtype: torch.dtype) -> str | None:
    return None if dtype in STORABLE else f"{dtype} is not supported"


def device_refusal(device: torch.device, *, has_emulator: bool) -> str | None:
    if device.type == "cpu" and not has_emulator:
        return "the tensors are on the CPU, and THUNDER_FUSER_ENABLE=emulator is not set"
    return None if device.type in ("cpu", "cuda") else f"the tensors are on {device.type}"
