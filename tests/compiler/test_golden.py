"""Schedules and kernels for a few patterns, kept as files so that a change to them shows in review.

After a deliberate change, run `UPDATE_GOLDEN=1 pytest tests/compiler/test_golden.py` and read the diff.
"""

import os
from pathlib import Path

import pytest
import torch

from . import patterns as p
from .support import f32, plan

FOLDER = Path(__file__).parent / "golden"
STATISTIC = torch.empty(16384, dtype=f32, device="meta")
CASES = {
    "bias_tanh": (p.bias_tanh, (16384, 4096), (4096,)),
    "rope": (p.rope, (2, 4096, 32, 128), (4096, 128), (4096, 128)),
    "rms_norm": (p.rms_norm, (16384, 4096), (4096,)),
    "odd_softmax": (p.softmax(1), (4096, 50257)),
    "layer_norm_backward": (p.layer_norm_backward, (16384, 4096), (16384, 4096), STATISTIC, STATISTIC, (4096,)),
    "column_sum": (p.reduce("sum", [0]), (32768, 4096)),
    "transpose_add": (p.transpose_add, (8192, 8192), (8192, 8192)),
}


@pytest.mark.parametrize("name", CASES)
def test_golden(name):
    (segment,) = plan(*CASES[name]).segments
    text = "".join(f"// {line}\n" for line in segment.fusion_ir().splitlines()) + segment.cuda_source
    path = FOLDER / f"{name}.cu"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()
