"""Torch functions defined by IR ops, each with its gradient.

A composite computes in float32 and rounds once, as eager's kernels do. It knows nothing of any frontend.
"""

from . import (  # noqa: F401 (they fill the table)
    activations,
    adaptive_pooling,
    arithmetic,
    arrangements,
    clamp,
    depthwise,
    distances,
    distributions,
    image_patches,
    indexing,
    losses,
    normalization,
    padding,
    pooling,
    resampling,
    scans,
    scatters,
    selection,
)
from .primitives import GRADIENTS
from .table import COMPOSITES, Composite
from .values import Traced

__all__ = ["COMPOSITES", "GRADIENTS", "Composite", "Traced"]
