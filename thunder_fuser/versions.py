"""The versions that a repro and `thunder-fuser doctor` state."""

from __future__ import annotations

from functools import cache
from importlib import metadata

import torch

from . import __version__
from .runtime import driver, nvrtc


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def versions() -> dict[str, str | None]:
    return {
        "thunder_fuser": __version__,
        "Thunder": installed("lightning-thunder"),
        "torch": str(torch.__version__),
        "NVRTC": nvrtc.version(),
        "driver": driver.version(),
    }
