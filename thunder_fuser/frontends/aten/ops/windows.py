"""`Tensor.unfold`, which is a view, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from ....composites import Traced
from ....composites.sliding import unfolding_undone
from .table import aten, axis_of, translates


@translates(aten.unfold.default, is_view=True)
def _unfold(out: Traced, a: Traced, dimension: int, size: int, step: int) -> Traced:
    return a.apply("window", axis=axis_of(a, dimension), size=size, step=step, dilation=1)


@translates(aten.unfold_backward.default)
def _unfold_backward(out: Traced, g: Traced, sizes: Sequence[int], dim: int, size: int, step: int) -> Traced:
    axis = axis_of(out, dim)
    return unfolding_undone(g, axis, out.shape[axis], step).to(out.dtype)
