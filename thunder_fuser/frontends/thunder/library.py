"""Gradients of the ops that a library runs, and the table of all gradients that are not a rule's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol

from . import attention, interpolation, scatters  # noqa: F401 (it adds to the derivatives)
from .claims import are_ours
from .derivatives import DERIVATIVES, Gradient, derivative, has_derivative
from .operators import operator
from .proxies import tensors
from .rules.table import reshape, sum_to

addmm = ltorch._torch_to_thunder_function_map[torch.addmm]


def _convolution_gradient(
    gradient: torch.Tensor, a: torch.Tensor, weight: torch.Tensor, options: Sequence[Any], which: int
) -> torch.Tensor:
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward.default(gradient, a, weight, None, *options, wanted)[which]


convolution_gradient = operator(
    "convolution_gradient",
    lambda gradient, a, weight, options, which: TensorProxy(like=(a, weight)[which]),
    _convolution_gradient,
)


@derivative(prims.convolution)
def _convolution(
    convolution: Symbol,
    a: TensorProxy,
    weight: TensorProxy,
    bias: TensorProxy | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: int,
    output_padding: Sequence[int],
    groups: int,
) -> TensorProxy:
    rank = a.ndim - 2
    stride, padding, dilation, output_padding = (
        tuple(sizes) * (rank if len(sizes) == 1 else 1) for sizes in (stride, padding, dilation, output_padding)
    )
    options = stride, padding, dilation, bool(transposed), output_padding, groups
    result = convolution(a, weight, None, *options)
    if bias is not None:  # cuDNN leaves it to a second kernel, which may as well be the next region.
        result = result + prims.broadcast_in_dim(bias, result.shape, (1,))
    g = prims.get_grad(result)
    for which, operand in enumerate((a, weight)):
        prims.put_grad(operand, convolution_gradient(g, a, weight, options, which))
    if bias is not None:
        prims.put_grad(bias, ltorch.sum(g, (0, *range(2, g.ndim))))
    return result


@derivative(addmm, ltorch.baddbmm, applies=lambda *operands, **_: len(operands) == 3)
def _product_with_bias(
    symbol: Symbol, bias: TensorProxy, a: TensorProxy, b: TensorProxy, *, beta: float = 1, alpha: float = 1, **_: None
) -> TensorProxy:
    """The op stays whole, and so never reads a bias whose `beta` is 0."""
    result = symbol(bias, a, b, beta=beta, alpha=alpha)
    g = prims.get_grad(result)
    scaled = g if alpha == 1 else g * alpha
    prims.put_grad(a, prims.matmul(scaled, b.mT))
    prims.put_grad(b, prims.matmul(a.mT, scaled))
    summed = sum_to(g, bias.shape)
    prims.put_grad(bias, summed if beta == 1 else summed * beta)
    return result


def _has_a_vector_and_an_axis_of_one(a: TensorProxy, b: TensorProxy) -> bool:
    return 1 in (a.ndim, b.ndim) and 1 in (*a.shape, *b.shape)


@derivative(prims.matmul, applies=_has_a_vector_and_an_axis_of_one)
def _product_with_a_vector(matmul: Symbol, a: TensorProxy, b: TensorProxy) -> TensorProxy:
    """Thunder squeezes every axis of size 1 out of the gradients, and not only the one that it added."""
    result = matmul(a, b)
    left, right = a if a.ndim > 1 else a.unsqueeze(0), b if b.ndim > 1 else b.unsqueeze(1)
    g = reshape(prims.get_grad(result), (*left.shape[:-2], *right.shape[:-2], left.shape[-2], right.shape[-1]))
    prims.put_grad(a, reshape(sum_to(g @ right.mT, left.shape), a.shape))
    prims.put_grad(b, reshape(sum_to(left.mT @ g, right.shape), b.shape))
    return result


# These take symbolic shapes too.
_WHOLE = {attention.attention: attention.differentiate, interpolation.whole: interpolation.differentiate}
GRADIENTS: dict[object, Gradient] = {
    symbol.id: langctx(Languages.TORCH)(gradient)
    for symbol, gradient in (
        *((symbol, gradient) for symbol, (gradient, _) in DERIVATIVES.items()),
        *_WHOLE.items(),
        (ltorch.scaled_dot_product_attention, attention.differentiate_sdpa),
    )
}


def has_gradient(bsym: BoundSymbol) -> bool:
    if any(bsym.sym.id == symbol.id for symbol in _WHOLE) or is_attention(bsym):
        return True
    return bsym.sym.id in GRADIENTS and are_ours(tensors(bsym.flat_args)) and has_derivative(bsym)


def is_attention(bsym: BoundSymbol) -> bool:
    return bsym.sym.id == ltorch.scaled_dot_product_attention.id and are_ours(tensors(bsym.flat_args), symbolic=True)
