"""The versions that a repro and `thunder-fuser doctor` state, and the warning about a torch that is too new."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import metadata

import torch

from .. import __version__

NEWEST_TESTED_TORCH = (2, 16)


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def versions() -> dict[str, str | None]:
    from ..runtime.cuda import driver, nvrtc  # Importing the executor need not wait for these.

    return {
        "thunder_fuser": __version__,
        "Thunder": installed("lightning-thunder"),
        "torch": str(torch.__version__),
        "NVRTC": nvrtc.version(),
        "driver": driver.version(),
    }


@cache
def warn_of_untested_torch() -> None:
    """Warns at most once. A nightly build counts as the release that it leads to."""
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED_TORCH:
        warnings.warn(
            f"thunder_fuser {__version__} was tested with torch up to {'.'.join(map(str, NEWEST_TESTED_TORCH))}, and "
            f"this is torch {torch.__version__}. Check your results and gradients against eager's.",
            stacklevel=2,
        )
