"""Random shapes, layouts and values, for both fuzzers."""

import math
from dataclasses import dataclass

import torch

from thunder_fuser.indexing.strides import dense_strides, span

SMALL_SIZES = (
    1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 33, 40, 64, 65, 96, 128, 257, 520, 1031,
)  # fmt: skip
LARGE_SIZES = (
    1, 2, 3, 7, 8, 12, 32, 56, 64, 80, 128, 197, 768, 1000, 1024, 2048, 4096, 4097, 11008, 50257, 131072, 10**6,
)  # fmt: skip
SPECIAL = (0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0)


def random_shape(rng, most, sizes=SMALL_SIZES):
    """Of at most `most` elements. One in thirty is empty."""
    shape = []
    for _ in range(rng.choice((0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5))):
        shape.append(rng.choice([size for size in sizes if size * math.prod(shape) <= most]))
    rng.shuffle(shape)
    if shape and rng.random() < 0.25:
        shape[rng.randrange(len(shape))] *= rng.randint(1, most // math.prod(shape))
    if shape and rng.random() < 1 / 30:
        shape[rng.randrange(len(shape))] = 0
    return tuple(shape)


def reshaped(rng, shape):
    """Another shape with as many elements: mostly one axis split or two joined, at times an unrelated one."""
    shape, kind = list(shape), rng.choice(("split", "split", "join", "join", "any", "one"))
    if kind == "one" or not shape or 0 in shape:
        shape.insert(rng.randint(0, len(shape)), 1)
        return tuple(shape)
    at = rng.randrange(len(shape))
    if kind != "split" or len(shape) > 4:
        at = 0 if kind == "any" else at
        stop = len(shape) if kind == "any" else at + 2
        shape[at:stop] = [math.prod(shape[at:stop])]
    for _ in range({"split": 1, "join": 0, "any": rng.randint(0, 2)}[kind]):
        factor = rng.choice([n for n in range(2, 130) if shape[at] % n == 0] or [1])
        shape[at : at + 1] = rng.sample([factor, shape[at] // factor], 2)
    return tuple(shape)


def some_axes(rng, rank):
    """Sorted, and not none of them unless the rank is 0."""
    if rank and rng.random() < 0.4:
        return (rank - 1,)
    return tuple(sorted(rng.sample(range(rank), rng.randint(min(rank, 1), rank))))


@dataclass(frozen=True)
class Layout:
    strides: tuple
    offset: int

    def elements(self, shape):
        return self.offset + span(shape, self.strides)


def random_layout(rng, shape, *, writable=False):
    order, padded, step = list(range(len(shape))), list(shape), 1
    if rng.random() < 0.5:
        return Layout(dense_strides(shape), rng.choice((0, 0, 0, 0, 0, 1, 2, 3, 4)))
    if rng.random() < 0.6:
        rng.shuffle(order)
    if rng.random() < 0.35:
        padded = [size + rng.choice((0, 0, 1, 3, 8, size)) for size in shape]
    if rng.random() < 0.15:
        step = rng.choice((2, 2, 3, 4))
    strides = [stride * step for stride in dense_strides(tuple(padded), order)]
    if not writable and rng.random() < 0.25:
        strides = [rng.choice((0, 0, 1, stride, stride, stride)) for stride in strides]
    return Layout(tuple(strides), rng.choice((0, 0, 0, 1, 2, 4, 7)))


def random_values(rng, count, dtype, *, limit=None, special=False):
    """A flat CPU tensor. `limit` makes it hold positions below that."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if limit is not None or dtype == torch.bool:
        return torch.randint(limit or 2, (count,), generator=generator).to(dtype)
    if not dtype.is_floating_point:
        values = torch.randint(-9, 10, (count,), generator=generator).to(dtype)
        extremes = (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    else:
        values, extremes = torch.randn(count, generator=generator, dtype=torch.float64), SPECIAL
        # Quarters make ties, and sums without rounding.
        values = ((values * 4).round() / 4 if rng.random() < 0.3 else values).to(dtype)
    for _ in range(rng.randint(1, 4) if special and count else 0):
        values[rng.randrange(count)] = rng.choice(extremes)
    return values
