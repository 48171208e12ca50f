"""Finds the programs of the CUDA toolkit, which are often not on PATH."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Iterator


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(_folders()))


def _folders() -> Iterator[str]:
    yield from os.get_exec_path()
    yield os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    for package, folder in (("nvidia", "cu13/bin"), ("triton", "backends/nvidia/bin")):
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            yield os.path.join(root, folder)
