"""Describes a live device to the schedulers."""

from __future__ import annotations

from typing import Any

import torch

from ..scheduling.target import Target
from . import driver, emulator
from .errors import FusionError
from .layouts import indexed

OLDEST_ARCH = 80


def describe(device: torch.device | str) -> Target:
    """For the CPU, the card that the emulator stands for."""
    device = torch.device(device)
    if device.type != "cuda":
        indexed(device)
        return emulator.configuration.target
    driver.start()
    if not torch.cuda.is_available():
        raise FusionError("torch cannot use the GPU. Install a CUDA build of torch that the NVIDIA driver supports.")
    card: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks some of its fields.
    arch = 10 * card.major + card.minor
    if arch < OLDEST_ARCH:
        raise FusionError(
            f"the {card.name} is too old: it is sm_{arch}, and thunder_fuser needs sm_{OLDEST_ARCH} (Ampere) or newer. "
            "Use a newer card, or leave fuser_ex out of the executors."
        )
    return Target(
        card.name,
        arch,
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        card.shared_memory_per_multiprocessor,
        card.L2_cache_size,
        card.max_threads_per_multi_processor,
        card.regs_per_multiprocessor,
    )
