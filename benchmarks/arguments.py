"""Describes the tensors that a workload takes, so that one description serves every device and size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


def uniform(count, below, device):
    return torch.randint(below, (count,), device=device)


def zipf(count, below, device):
    """Like the tokens of a text: the chance of an index falls as its reciprocal."""
    return ((below + 1) ** torch.rand(count, device=device)).long().clamp(max=below) - 1


def consecutive(count, below, device):
    return torch.arange(count, device=device) + (below - count) // 2


@dataclass(frozen=True)
class Argument:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    requires_grad: bool = False
    values: Callable[[torch.Tensor], torch.Tensor] | None = None  # Applied to normal noise.
    below: int = 0  # For an integer tensor.
    draw: Callable[[int, int, str], torch.Tensor] = uniform  # Gives an integer tensor's elements.
    memory_format: torch.memory_format = torch.contiguous_format

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device):
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format)
        return tensor.requires_grad_(self.requires_grad)

    def make(self, device):
        tensor = self.empty(device)
        with torch.no_grad():
            if not self.dtype.is_floating_point:
                return tensor.copy_(self.draw(tensor.numel(), self.below, device).view(self.shape))
            tensor.normal_()
            return tensor.copy_(self.values(tensor)) if self.values else tensor

    def shrunk(self):
        """Small enough for the emulator. Equal sizes stay equal, and odd ones odd."""

        def small(size):
            return size if size <= 4 else 8 + size % 2

        return replace(self, shape=tuple(map(small, self.shape)), below=small(self.below))


def act(*shape, **details):
    return Argument(shape, requires_grad=True, **details)


def const(*shape, **details):
    return Argument(shape, **details)


def weight(*shape):
    """A linear layer's, small enough that its results stay near 1."""
    return const(*shape, values=lambda noise: noise / 64)


def indices(*shape, below, **details):
    return Argument(shape, torch.int64, below=below, **details)


def norm_args(rows, width, tensors=1, params=2, **details):
    return (act(rows, width, **details),) * tensors + (act(width, **details),) * params


def loss_args(rows, vocab, **details):
    return act(rows, vocab, **details), indices(rows, below=vocab)


def rope_args(batch, seq, q_heads, k_heads, dim, normed=False):
    def table(function):
        return const(1, seq, dim, values=lambda angles: function(angles.chunk(2, -1)[0].repeat(1, 1, 2)))

    weights = (act(dim), act(dim)) if normed else ()
    q, k = act(batch, seq, q_heads, dim), act(batch, seq, k_heads, dim)
    return q, k, *weights, table(torch.cos), table(torch.sin)
