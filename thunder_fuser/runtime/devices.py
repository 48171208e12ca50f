"""Says which card a torch device is: an installed GPU, or the one that the emulator imitates on the CPU."""

from __future__ import annotations

import torch

from ..scheduling.target import Target
from . import emulator
from .cuda import cards
from .errors import FusionError


def describe(device: torch.device | str) -> Target:
    """The card to schedule for, unless the caller names another."""
    device = torch.device(device)
    if device.type == "cuda":
        return cards.describe(device)
    indexed(device)  # It raises for any device but the CPU.
    return emulator.configuration.target


def machine(device: torch.device, target: Target) -> Target:
    """The card to compile for. A GPU needs code for its own architecture, even if the schedule is another card's."""
    return describe(device) if device.type == "cuda" else target


def indexed(device: torch.device) -> torch.device:
    """The device as a tensor on it would report it: `cuda:0` for `cuda`, and `cpu` for `cpu:0`."""
    if device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    if device.type == "cpu":
        return torch.device("cpu")
    raise FusionError(f"fusions run on CUDA devices, or on the CPU in the emulator, but not on {device}")
