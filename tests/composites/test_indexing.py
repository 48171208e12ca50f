"""Indexing by tensors, on random keys. FUZZ_KEYS sets the count."""

import random

import pytest
import torch

from thunder_fuser.composites import COMPOSITES

from ..fuzz.budget import SHARD_SIZE, shards
from .support import by_eager, by_program, takes

GETITEM = COMPOSITES[torch.Tensor.__getitem__]


def random_index(rng, size, shape):
    """It broadcasts to `shape`."""
    own = [length if rng.random() < 0.7 else 1 for length in shape[rng.randrange(len(shape)) :]]
    return torch.randint(-size, size, own, dtype=rng.choice((torch.int32, torch.int64)))


def random_slice(rng, size):
    start, stop = (rng.choice((None, rng.randint(-size - 2, size + 2))) for _ in range(2))
    return slice(start, stop, rng.choice((None, None, 1, 2, 3, 7)))


def random_entry(rng, size, index_shape):
    index = random_index(rng, size, index_shape)
    return rng.choice([index, index, slice(None), random_slice(rng, size), rng.randrange(-size, size)])


def random_indexing(seed):
    """A tensor, and a key with at least one index tensor."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 5))]
    index_shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    order = rng.sample(range(len(shape)), len(shape))
    x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_().requires_grad_()
    indexed = rng.randrange(len(shape))
    key = [
        random_index(rng, size, index_shape) if axis == indexed else random_entry(rng, size, index_shape)
        for axis, size in enumerate(shape)
    ]
    start, stop = sorted(rng.randint(0, len(key)) for _ in range(2))
    if not start <= indexed < stop and rng.random() < 0.6:
        key[start:stop] = [] if stop == len(key) and rng.random() < 0.5 else [...]
    for _ in range(rng.choice((0, 0, 1, 2))):
        key.insert(rng.randint(0, len(key)), None)
    return x, key[0] if len(key) == 1 else tuple(key)


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_KEYS", 600))
def test_values_shapes_and_gradients_are_eagers(shard, count):
    for seed in range(shard * SHARD_SIZE, shard * SHARD_SIZE + count):
        x, key = random_indexing(seed)
        assert takes(torch.Tensor.__getitem__, (x, key), {})
        result, _, (gradient, *_) = by_program(GETITEM.define, (x, key), {})
        expected, _, (expected_gradient, *_) = by_eager(torch.Tensor.__getitem__, (x, key), {})
        assert torch.equal(result, expected), f"seed {seed}: {x.shape}[{key}]"
        assert torch.equal(gradient, expected_gradient), f"seed {seed}: {x.shape}[{key}]"
        assert result.is_contiguous() or not expected.is_contiguous(), f"seed {seed}: {x.shape}[{key}]"


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("axes", [(0,), (2,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
def test_an_index_out_of_range_is_an_error_on_every_axis(axes, dtype):
    x, limits = torch.randn(3, 4, 2), torch.iinfo(dtype)
    for axis in axes:
        # Times the size of the later axes, the large ones wrap around to a position that exists.
        for bad in (x.shape[axis], -x.shape[axis] - 1, limits.max, limits.min, limits.max // 2 + 1):
            key = [torch.tensor([1, 1], dtype=dtype) if other in axes else slice(None) for other in range(3)]
            key[axis][1] = bad
            with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|out of DATA bounds"):
                by_program(GETITEM.define, (x, tuple(key)), {})


INDEX = torch.tensor([0, 1])


@pytest.mark.parametrize(
    "key",
    [
        0,
        slice(1),
        INDEX.bool(),
        INDEX.to(torch.uint8),
        INDEX[0],
        INDEX[:0],
        (INDEX, True),
        (INDEX, [0, 1]),
        (INDEX, slice(INDEX[1])),
    ],
    ids=str,
)
def test_other_keys_are_left_to_the_frontend(key):
    assert not takes(torch.Tensor.__getitem__, (torch.randn(2, 2), key), {})
