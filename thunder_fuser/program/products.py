"""Which matrix products belong in a region, and which of the others the passes may look into."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..indexing.sizes import is_count, is_static, known_equal
from ..ir.graph import FLOATS, Shape
from .statements import UNKNOWN_SIZE, Call, Product, Value

_MAX_ROWS = 8
# With more rows than this, our arithmetic takes longer than reading the weight does on an H200. cuBLAS's does not.
_MAX_ROWS_OF_ANY_WEIGHT = 4
_MAX_SMALL_WEIGHT = 2**23  # Up to this many elements, that excess is less than the launches that fusing saves.
_MIN_INNER = 64
_MIN_OUTPUTS = 16

LEFT_TO_TORCH = "stays with torch unless it has few rows or THUNDER_FUSER_ENABLE=matmul is set"


def has_few_rows(x: Shape, weight: Shape) -> bool:
    """For `x @ weight`. It then costs what reading the weight does, and a kernel can do the work around it too."""
    if not x or len(weight) != 2 or not is_static(*x, *weight):
        return False
    inner, outputs = weight
    most_rows = _MAX_ROWS if inner * outputs <= _MAX_SMALL_WEIGHT else _MAX_ROWS_OF_ANY_WEIGHT
    return 0 < math.prod(x[:-1]) <= most_rows and inner >= _MIN_INNER and outputs >= _MIN_OUTPUTS


def product_maker(name: str, operands: Sequence[Value], results: Sequence[Value]) -> Callable[..., Call]:
    """The kind of call for torch's `mm`, `matmul`, `linear` or `addmm` on these operands, with no other arguments."""
    left, right, *biases = (*operands[1:], operands[0]) if name == "addmm" else operands
    (result,) = results
    has_one_dtype = result.dtype in FLOATS and all(operand.dtype == result.dtype for operand in operands)
    has_matrices = len(left.shape) >= 2 and len(right.shape) == 2
    has_plain_bias = all(known_equal(bias.shape, result.shape[-1:]) for bias in biases)
    if not (has_one_dtype and has_matrices and has_plain_bias):
        return Call
    return partial(Product, has_bias_first=name == "addmm", is_transposed=name == "linear")


def can_be_rewritten(product: Product) -> bool:
    """Whether our kernels can take all its tensors, and no size of theirs depends on data."""
    values = (*product.inputs, *product.results)
    is_known = not any(is_count(n) or (type(n) is int and n == UNKNOWN_SIZE) for x in values for n in x.shape)
    return is_known and all(x.fusible for x in values)


def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Tensor]:
    """The function of a product that a pass makes."""
    return (torch.mm(a, b) if bias is None else torch.addmm(bias, a, b),)
