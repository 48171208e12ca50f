"""Which ops are decomposed. Torch is the authority, apart from the few here."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from .calls import name_of
from .internals.tracing import decompositions, is_in_backward

aten = torch.ops.aten

# Torch's decompositions down to core ATen leave these out, so they are asked for by name.
_EXTRA = """
_batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training batch_norm_backward elu gelu hardtanh leaky_relu native_layer_norm
"""
# Their own kernels are quicker than a decomposition, or check more.
_KEPT_WHOLE = ("_euclidean_dist", "_trilinear", "dot", "isin", "mv", "vdot")


def decomposition_for(node: fx.Node) -> Callable[..., Any] | None:
    if node.target in PARTIAL:
        has_bias, split = PARTIAL[node.target]
        return split if has_bias(*node.args) else None
    name = name_of(node.target)
    return None if name in _KEPT_WHOLE or "attention" in name else _table().get(node.target)


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    torchs = decompositions(getattr(aten, name) for name in _EXTRA.split())
    return torchs | {aten.native_group_norm.default: _group_norm, selected_once: selected_once}


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, positions: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    """Torch's own decomposition reads by address, which no kernel of ours does."""
    grouped = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(batch, groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0)
    scale = (variance + eps).rsqrt()
    y = ((grouped - mean[..., None]) * scale[..., None]).reshape(batch, channels, positions)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype), mean.to(x.dtype), scale.to(x.dtype)


def selected_once(g: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, with zeros for each position that comes again."""
    if not g.ndim or not index.numel():
        return g.index_select(dim, index)
    size, turns = g.shape[dim], torch.arange(index.numel(), device=index.device)
    positions = torch.where(index < 0, index + size, index).flatten()
    is_last = turns.new_zeros(size).scatter_reduce(0, positions, turns, "amax").gather(0, positions) == turns
    return torch.where(is_last.view(-1, *[1] * (g.ndim - 1 - dim % g.ndim)), g.index_select(dim, positions), 0)


def avoid_unique(graph: fx.Graph) -> None:
    """The gradient of `index_fill`'s value sums over the distinct positions, whose count torch traces wrongly."""
    for unique in graph.find_nodes(op="call_function", target=aten._unique.default):
        for distinct in [user for user in unique.users if user.target is operator.getitem and user.args[1] == 0]:
            for selection in [user for user in distinct.users if user.target is aten.index_select.default]:
                if all(user.target is aten.sum.default for user in selection.users):
                    selection.target, selection.args = selected_once, (*selection.args[:2], unique.args[0])
                    examples = fx.map_arg(selection.args, lambda operand: operand.meta["val"])
                    selection.meta["val"] = aten.index_select.default(*examples)
        for node in (*unique.users, unique):
            if not node.users:
                graph.erase_node(node)


def avoid_adding_zeros(graph: fx.Graph) -> None:
    """An overwritten tensor's gradient is row-major zeros, which would hand that order on to a sum of gradients."""
    for add in filter(is_in_backward, graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        terms = [term for term in add.all_input_nodes if term.target is not aten.zeros_like.default]
        if len(add.all_input_nodes) == 2 and len(terms) == 1 and not add.kwargs:
            given, made = terms[0].meta["val"], add.meta["val"]
            if isinstance(given, Tensor) and repr((given.shape, given.dtype)) == repr((made.shape, made.dtype)):
                add.target, add.args = aten.clone.default, (terms[0],)


def _convolution(image: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """cuDNN leaves the bias to a second kernel, which may as well be the next region."""
    result = aten.convolution.default(image, weight, None, *options)
    return result + bias.view(-1, *[1] * (result.ndim - 2))


def _convolution_backward(g: Tensor, image: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    *options_of_forward, (for_image, for_weight, _) = options
    gradients = [None, None]
    if for_image or for_weight:
        wanted = [for_image, for_weight, False]
        gradients = aten.convolution_backward.default(g, image, weight, None, *options_of_forward, wanted)
    return gradients[0] if for_image else None, gradients[1] if for_weight else None, g.sum([0, *range(2, g.ndim)])


# Decompositions that keep a library call, each with the test of its arguments.
PARTIAL: dict[Any, tuple[Callable[..., bool], Callable[..., Any]]] = {
    aten.convolution.default: (lambda image, weight, bias, *_: bias is not None, _convolution),
    aten.convolution_backward.default: (lambda *args: args[-1][2], _convolution_backward),
}
