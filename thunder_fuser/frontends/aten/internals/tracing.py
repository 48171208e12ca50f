"""Torch's decompositions, its symbolic sizes, and the tracing of small functions on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._guards import TracingContext
from torch._ops import OpOverload as OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from torch.utils._pytree import tree_leaves as tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def decompositions(extra: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """Those down to core ATen, and those of the `extra` ops."""
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(list(extra))}


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """`examples` are fake tensors and symbolic numbers of the graph being compiled. That graph gains any guards."""
    with TracingContext.get().fake_mode, torch.no_grad():  # type: ignore[union-attr]
        fresh = [empty_as(x, x.device) if isinstance(x, Tensor) else x for x in examples]
        return make_fx(function)(*fresh)


def empty_as(example: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=device)


def expression_of(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def hint_of(size: int | torch.SymInt) -> int | None:
    """Its value in the call that is being traced, or None if it depends on data. It adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def enabled_attention_backends() -> list[SDPBackend]:
    """In the order of their priority."""
    return _cur_sdpa_kernel_backends(with_priority=True)
