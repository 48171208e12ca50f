"""Attention with a mask or with grouped heads. Torch chooses its back end only once we have simplified those.

The call is traced as it is given, without its mask, and as a causal one. Which of these a plan uses depends on its
sizes, since a constant mask does.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import sdpa_kernel

from ....program import Value
from ....program.passes.attention import MaskPattern
from ..calls import name_of
from ..internals.tracing import enabled_attention_backends, hint_of, trace
from .opaque import Backward, Definition, Substitute

if TYPE_CHECKING:
    from ..graphs import AtenGraph, Expander
    from ..translator import Translator


_MASK = 3  # Its position among the operands.


class AttentionCall(Substitute):
    """Its operands are the query, the key, the value and any mask. `kwargs` are the other arguments."""

    calls_library = True

    def note_context(self) -> None:
        self._backends, device = enabled_attention_backends(), self.example.device.type
        self.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def definition(self, node: fx.Node, wanted: Sequence[int], expander: Expander) -> Definition:
        examples = [operand.meta["val"] for operand in node.args[1]]  # type: ignore[union-attr]

        def variant(pattern: MaskPattern) -> AtenGraph:
            key = pattern, self.kwargs, self._backends, wanted
            traced = [*examples, node.meta["val"][1]]
            return expander.cached(key, traced, partial(self._traced, traced, pattern, wanted))

        variants = {MaskPattern.OTHER: variant(MaskPattern.OTHER)}
        if len(examples) > _MASK and _MASK not in wanted and not self.kwargs["is_causal"]:
            is_square = hint_of(examples[0].shape[-2]) == hint_of(examples[1].shape[-2])
            simpler = [MaskPattern.HIDES_NOTHING, MaskPattern.CAUSAL] if is_square else [MaskPattern.HIDES_NOTHING]
            for pattern in simpler:
                with suppress(RuntimeError):  # The back ends that the user allows may not take it.
                    variants[pattern] = variant(pattern)

        def define(t: Translator, operands: Sequence[Value]) -> tuple[Sequence[Value], Backward]:
            pattern = MaskPattern.OTHER
            if len(variants) > 1:
                pattern = t.mask_pattern(operands[_MASK], (operands[0].shape[-2], operands[1].shape[-2]))
            result, backward = t.forward_and_backward(variants.get(pattern, variants[MaskPattern.OTHER]), operands)
            return [result], backward

        return define

    def _traced(self, examples: Sequence[Tensor], pattern: MaskPattern, wanted: Sequence[int]) -> fx.GraphModule:
        """A graph from the operands and the cotangent to the result and the gradients."""

        def joint(repeats_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
            *operands, cotangent = tensors
            leaves = [operands[at].requires_grad_() for at in wanted]
            with torch.enable_grad():
                result = self._attend(pattern, repeats_heads, *operands)
            return result, *(torch.autograd.grad(result, leaves, cotangent) if leaves else ())

        is_current = enabled_attention_backends() == self._backends
        with nullcontext() if is_current else sdpa_kernel(self._backends, set_priority=True):
            if self.kwargs["enable_gqa"]:
                # Not every fused back end takes grouped heads, and a copy of them costs far less than the math one.
                with suppress(RuntimeError):
                    grouped = trace(partial(joint, False), examples)
                    if any("scaled_dot_product" in name_of(node.target) for node in grouped.graph.nodes):
                        return grouped
            return trace(partial(joint, self.kwargs["enable_gqa"]), examples)

    def _attend(
        self, pattern: MaskPattern, repeats_heads: bool, query: Tensor, key: Tensor, value: Tensor, mask: Any = None
    ) -> Tensor:
        options = dict(self.kwargs)
        if pattern is not MaskPattern.OTHER:
            mask, options["is_causal"] = None, pattern is MaskPattern.CAUSAL
        elif mask is not None and mask.is_floating_point() and mask.ndim and hint_of(mask.stride(-1)) != 1:
            mask = mask.contiguous()  # Only the math back end takes other strides.
        if repeats_heads:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
            options["enable_gqa"] = False
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
