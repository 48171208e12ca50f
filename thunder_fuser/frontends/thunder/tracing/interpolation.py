"""Leaves to torch the calls of `F.interpolate` that its composite declines, such as those with `antialias`.

Thunder's decomposition picks other elements than eager, and can even give another shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from thunder.core import prims
from thunder.core.proxies import TensorProxy, pyval
from thunder.core.pytree import tree_map
from torch._subclasses.fake_tensor import FakeTensorMode

from ..operators import operator
from ..proxies import dtype_of, shape_of


def _result(a: TensorProxy, options: Sequence[Any]) -> TensorProxy:
    with FakeTensorMode():
        shape = F.interpolate(torch.empty(tuple(map(pyval, shape_of(a))), dtype=dtype_of(a)), *options).shape
    return TensorProxy(like=a, shape=tuple(shape))


def _gradient(cotangent: torch.Tensor, shape: Sequence[int], options: Sequence[Any]) -> torch.Tensor:
    """The op is linear, so any operand has the same gradient, and none needs saving."""
    with torch.enable_grad():
        operand = cotangent.new_zeros(shape).requires_grad_()
        return torch.autograd.grad(F.interpolate(operand, *options), operand, cotangent)[0]


whole = operator("interpolate", _result, lambda a, options: F.interpolate(a, *options))
whole_gradient = operator("interpolate_gradient", lambda g, shape, _: TensorProxy(like=g, shape=shape), _gradient)


def differentiate(a: TensorProxy, options: Sequence[Any]) -> TensorProxy:
    result = whole(a, options)
    prims.put_grad(a, whole_gradient(prims.get_grad(result), tuple(a.shape), options))
    return result


def interpolate(
    input: TensorProxy,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> TensorProxy:
    size, scale_factor = tree_map(lambda x: x if x is None else pyval(x), (size, scale_factor))
    return whole(input, (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias))
