"""The Philox key of each call, from torch's generator."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its multiples lie far apart modulo 2**64.
_lock = threading.Lock()
_as_tensors = ContextVar("keys_as_tensors", default=False)


@contextmanager
def keys_as_tensors() -> Iterator[None]:
    """Keys are drawn on the GPU, as they are while a CUDA graph is captured."""
    token = _as_tensors.set(True)
    try:
        yield
    finally:
        _as_tensors.reset(token)


def are_keys_tensors() -> bool:
    return _as_tensors.get() or torch.cuda.is_current_stream_capturing()


def next_key(device: torch.device) -> torch.Tensor | int:
    """A key that the generator gives again only once its state is set back."""
    if device.type != "cuda":
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    if are_keys_tensors():
        # No Python runs on replay, but torch gives a captured draw new numbers each time.
        return torch.randint(2**63 - 1, (), device=device)
    nothing = _empty_tensor(device)
    return advance(torch.cuda.default_generators[device.index], nothing)


@cache
def _empty_tensor(device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def advance(generator: torch.Generator, nothing: torch.Tensor) -> int:
    """Moves a CUDA generator on, and derives a key from its state. `nothing` is an empty tensor on its device.

    `set_offset` would undo a draw that another thread made meanwhile, and make cuDNN's RNNs rebuild their dropout
    state. So one of torch's own ops moves it, under torch's lock. Another thread's draw may get the offset that is read
    here, but it cannot get these numbers, since its key is the seed itself.
    """
    with _lock:
        before = generator.get_offset()
        # It reserves its offsets before it finds that there is no kernel to launch.
        torch.poisson(nothing, generator)
        if generator.get_offset() == before:  # Torch does not promise that, and masks must never repeat.
            nothing.new_empty(1).uniform_(generator=generator)
        offset = generator.get_offset()
    return ((generator.initial_seed() + 1) * _GOLDEN_RATIO + offset) % 2**64 - 2**63
