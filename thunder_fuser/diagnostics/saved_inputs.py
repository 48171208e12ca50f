"""Writes the real tensors of a call to a `.npz` file beside its repro, and reads them back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from torch import Tensor

from ..ir.graph import Number
from ..runtime.atomic_files import atomically
from .arguments import Argument, Input, without_broadcast

_OR_RANDOM = "or delete the line `saved_inputs=` for random data."


class SavedInputsError(OSError):
    """The file of a repro's saved inputs cannot be used."""


def save_tensors(path: Path, args: Sequence[Tensor | Number]) -> None:
    """Writes the bytes of each tensor's own elements as a NumPy archive, which holds no pickle."""
    arrays = {
        f"in{position}": _bytes_of(without_broadcast(arg.detach()))
        for position, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    with atomically(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _bytes_of(tensor: Tensor) -> np.ndarray:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)


def load_tensors(path: Path, args: Sequence[Argument]) -> dict[int, Tensor]:
    """Reads the tensors that `save_tensors` wrote, by the position of their argument."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy it too, {_OR_RANDOM}")
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (BadZipFile, ValueError, EOFError):  # NumPy's own message would advise loading it as a pickle.
        raise SavedInputsError(f"{path} is damaged. Copy it again, {_OR_RANDOM}") from None
    tensors = {}
    for position, arg in enumerate(args):
        if isinstance(arg, Input) and arg.span:
            raw = arrays.get(f"in{position}")
            if raw is None or raw.nbytes != math.prod(arg.distinct_shape) * arg.dtype.itemsize:
                raise SavedInputsError(f"{path} holds no data that fits in{position}; it belongs to another repro")
            tensors[position] = torch.from_numpy(raw).view(arg.dtype).view(arg.distinct_shape)
    return tensors
