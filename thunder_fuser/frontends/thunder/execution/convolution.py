"""The gradients of a convolution's input and weight, in one call of torch's."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from torch import Tensor

from ..operators import operator


def _gradients(
    gradient: Tensor, a: Tensor, weight: Tensor, options: Sequence[Any], wanted: Sequence[int]
) -> list[Tensor]:
    mask = [0 in wanted, 1 in wanted, False]
    found = torch.ops.aten.convolution_backward.default(gradient, a, weight, None, *options, mask)
    return [found[at] for at in wanted]


def _meta(
    gradient: TensorProxy, a: TensorProxy, weight: TensorProxy, options: Sequence[Any], wanted: Sequence[int]
) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(like=(a, weight)[at]) for at in wanted)


convolution_gradients = operator("convolution_gradients", _meta, _gradients)


def only_those_read(bsym: BoundSymbol, read: Container[str]) -> BoundSymbol:
    """Autodiff asks for both, and its removal of dead code cannot take one result from a call."""
    *operands, wanted = bsym.args
    kept = {at: result for at, result in zip(wanted, bsym.output, strict=True) if result.name in read}
    return bsym.from_bsym(args=(*operands, tuple(kept)), output=tuple(kept.values()))
