"""A boolean mask as the one that torch adds to the scores.

What stands for a hidden score depends on torch's back end and version. It decides the result of a row that is hidden
whole, as that of a padded position may be.
"""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...aten.internals.tracing import TorchDispatchMode, apart_from_the_caller
from .attention_backends import Blocks, chosen_backend, entered

_hidden_scores: dict[tuple[SDPBackend, torch.dtype], float] = {}


@dataclass(frozen=True)
class AdditiveMask:
    """Converts the mask for attention with these options. A call takes the mask, the query, the key and the value."""

    dropout_p: float
    grouped: bool
    blocks: Blocks

    def __call__(self, mask: Tensor, *operands: Tensor, is_tracked: bool) -> tuple[Tensor]:
        dtype = operands[0].dtype
        if is_tracked:
            operands = tuple(x.detach().requires_grad_() for x in operands)
        with entered(self.blocks) if self.blocks else nullcontext(), torch.set_grad_enabled(is_tracked):
            backend = chosen_backend(*operands, mask, self.dropout_p, enable_gqa=self.grouped)
        if (backend, dtype) not in _hidden_scores:
            with apart_from_the_caller(), sdpa_kernel(backend):
                query, key, value, shown = map(torch.empty_like, (*operands, mask))
                with _Conversion() as conversion, suppress(_Converted):
                    F.scaled_dot_product_attention(query, key, value, shown, enable_gqa=self.grouped)
            _hidden_scores[backend, dtype] = min(conversion.numbers, default=0) or -math.inf
        return (torch.where(mask, mask.new_zeros((), dtype=dtype), _hidden_scores[backend, dtype]),)


class _Converted(Exception):
    pass


class _Conversion(TorchDispatchMode):
    """Notes the numbers with which attention begins to convert its mask, and stops it there."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[float] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.scalar_tensor.default:
            raise _Converted
        self.numbers.append(args[0])
        return op(*args, **kwargs or {})
