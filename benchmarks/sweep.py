"""Row lengths and row counts over their whole range, to find cliffs between the sizes that were tuned."""

import torch

from .arguments import norm_args
from .workloads import Workload, layer_norm, rms_norm, softmax

LENGTHS = (64, 129, 384, 1023, 2048, 4099, 8192, 12288, 16385, 32768, 65536, 100003, 196608, 262144)
ROW_COUNTS = {4096: (1, 3, 16, 100, 1000, 4097), 131072: (1, 8, 64)}  # By row length.
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
TENSOR_BYTES = 2**27  # For the sweep of lengths.


def _sweep():
    """Each shape runs softmax and a norm in both passes: one pass in bf16 and the other in fp32, taking turns."""
    for flip, (label, dtype) in enumerate(DTYPES.items()):
        shapes = [(TENSOR_BYTES // dtype.itemsize // length, length) for length in LENGTHS]
        shapes += [(rows, length) for length, counts in ROW_COUNTS.items() for rows in counts]
        for position, (rows, length) in enumerate(shapes):
            modes = ("train", "infer") if (position + flip) % 2 else ("infer", "train")
            norm = (layer_norm, 2) if position // 2 % 2 else (rms_norm, 1)
            for (fn, params), mode in zip(((softmax, 0), norm), modes, strict=True):
                args = norm_args(rows, length, params=params, dtype=dtype)
                yield f"{fn.__name__}_{rows}x{length}_{label}", Workload(fn, args, only_mode=mode)


SWEEP = dict(_sweep())
