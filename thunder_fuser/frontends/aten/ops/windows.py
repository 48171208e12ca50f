"""`Tensor.unfold`, which is a view, and the average pools that other functions such as `lp_pool2d` call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F

from ....composites import COMPOSITES, Traced
from ....composites.sliding import gradient_of_unfold
from ....ir.infer import require
from .table import aten, axis_of, translates


@translates(aten.unfold.default, is_view=True)
def _unfold(out: Traced, a: Traced, dimension: int, size: int, step: int) -> Traced:
    return a.apply("window", axis=axis_of(a, dimension), size=size, step=step, dilation=1)


@translates(aten.unfold_backward.default)
def _unfold_backward(out: Traced, g: Traced, sizes: Sequence[int], dim: int, size: int, step: int) -> Traced:
    axis = axis_of(out, dim)
    return gradient_of_unfold(g, axis, out.shape[axis], step).to(out.dtype)


def _translate_pool(op: Any, op_of_gradient: Any, function: Callable[..., Any]) -> None:
    """The op has the function's arguments, and that of its gradient has the cotangent before them."""

    def defined(*args: Any) -> Any:
        require(COMPOSITES[function].takes(args, {}), "no kernel takes its arguments")
        return COMPOSITES[function].define(*args)

    def gradient(out: Traced, g: Traced, *args: Any) -> Traced:
        _, backward = defined(*args)
        ((_, found),) = backward(g)
        return found

    translates(op.default)(lambda out, *args: defined(*args)[0])
    translates(op_of_gradient.default)(gradient)


_translate_pool(aten.avg_pool2d, aten.avg_pool2d_backward, F.avg_pool2d)
_translate_pool(aten.avg_pool3d, aten.avg_pool3d_backward, F.avg_pool3d)
