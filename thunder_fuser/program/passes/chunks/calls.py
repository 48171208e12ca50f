"""What torch does for each chunk, between our kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ....ir.graph import NARROW_FLOATS

# Older releases may refuse to add a product of 16-bit operands to a float32 tensor.
_ADDS_IN_FLOAT32 = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 11)


def chunk_inputs(*tensors: Tensor, sliced: int, start: int, stop: int) -> tuple[Tensor, ...]:
    """Views of the first `sliced` tensors, and the others whole. A slice inside a kernel would need a plan each."""
    return *(x[start:stop] for x in tensors[:sliced]), *tensors[sliced:]


def chunk_results(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As a call it ends a region, which would otherwise be put off until the logits of all chunks exist."""
    return tensors


def join_chunks(*parts: Tensor) -> tuple[Tensor]:
    return (torch.cat(parts),)


def unrounded_product(a: Tensor, b: Tensor) -> tuple[Tensor]:
    """The result has at least 32 bits."""
    if a.dtype not in NARROW_FLOATS:
        return (torch.mm(a, b),)
    return (torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.mm(a.float(), b.float()),)


def sum_over_rows(a: Tensor, b: Tensor, total: Tensor | None = None) -> tuple[Tensor]:
    """`a.T @ b` in at least 32 bits. It is added to `total` in place, if there is one."""
    if total is None:
        return unrounded_product(a.T, b)
    if a.dtype == total.dtype:
        return (total.addmm_(a.T, b),)
    if a.is_cuda and _ADDS_IN_FLOAT32:
        return (torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total),)
    return (total.add_(*unrounded_product(a.T, b)),)


# A program in the disk cache may call only the functions that are listed for it.
FUNCTIONS = chunk_inputs, chunk_results, join_chunks, unrounded_product, sum_over_rows
