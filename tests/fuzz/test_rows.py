"""Norms over rows of any length, forward and backward, on cards so small that few rows already fill them."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_as_accurate_as_eager
from thunder_fuser import why_unfused
from thunder_fuser.runtime import emulator
from thunder_fuser.scheduling.target import A100, H100

from .budget import shards

CONSUMER_CARD = replace(A100, arch=86, shared_per_block=101376, shared_per_sm=102400, threads_per_sm=1536)
MOST = 200_000  # Elements.
NORMS = {
    "layer": lambda x, y, w: F.layer_norm(x + y, w.shape, w, w * 2),
    "rms": lambda x, y, w: F.rms_norm(x * y, w.shape, w),
    "softmax": lambda x, y, w: (x * w + y).softmax(-1),
    "outer softmax": lambda x, y, w: (x + y).t().contiguous().log_softmax(0) * w[:, None],
    "bias": lambda x, y, w: F.gelu(x + w) * y,
    "divergence": lambda x, y, w: (y.softmax(-1) * (x * w).log_softmax(-1)).sum(),
}


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_ROWS", 6))
def test_norms_of_any_length_are_as_accurate_as_eager(shard, count, device):
    rng = random.Random(shard)
    for _ in range(count):
        multiple = rng.choice((1, 2, 8, 8, 128))
        length = multiple * max(round(2 ** rng.uniform(4, 16) / multiple), 1)
        rows = rng.randint(2, MOST // length)
        name = rng.choice(list(NORMS))
        # A divergence is one number. In 16 bits, chance would decide whose is closer.
        dtype = rng.choice((torch.float32, torch.float32 if name == "divergence" else torch.bfloat16))
        card = replace(rng.choice((H100, H100, A100, CONSUMER_CARD)), sms=rng.choice((1, 2, 3)))
        print(name, dtype, rows, length, card)
        args = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in [(rows, length)] * 2 + [(length,)]]
        with emulator.configured(target=card):
            assert not why_unfused(assert_as_accurate_as_eager(NORMS[name], *args))
