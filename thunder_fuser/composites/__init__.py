"""The torch functions that eager runs as one kernel, each with its gradient, in terms of IR ops.

A composite computes in float32 and rounds once, as eager's kernel does. It knows nothing of any frontend.
"""

from . import (  # noqa: F401 (they fill the table)
    activations,
    arithmetic,
    arrangements,
    clamp,
    distances,
    distributions,
    indexing,
    losses,
    normalization,
)
from .primitives import GRADIENTS
from .table import COMPOSITES, Composite
from .values import Traced

__all__ = ["COMPOSITES", "GRADIENTS", "Composite", "Traced"]
