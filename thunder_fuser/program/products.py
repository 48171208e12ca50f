"""Which matrix products belong in a region."""

from __future__ import annotations

import math

from ..indexing.sizes import is_static
from ..ir.graph import Shape

_MAX_ROWS = 8
_MIN_INNER = 64
_MIN_OUTPUTS = 16

LEFT_TO_TORCH = "stays with torch unless it has few rows or THUNDER_FUSER_ENABLE=matmul is set"


def has_few_rows(x: Shape, weight: Shape) -> bool:
    """For `x @ weight`. It then costs what reading the weight does, and a kernel can do the work around it too."""
    if not x or len(weight) != 2 or not is_static(*x, *weight):
        return False
    inner, outputs = weight
    return 0 < math.prod(x[:-1]) <= _MAX_ROWS and inner >= _MIN_INNER and outputs >= _MIN_OUTPUTS
