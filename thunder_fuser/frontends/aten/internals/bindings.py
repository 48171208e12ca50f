"""Torch's own bindings of some ops. They take the same arguments, and parse them sooner than the general path does."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

BINDINGS: dict[Any, Any] = {
    aten.addmm.default: torch.addmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
    aten.mm.default: torch.mm,
    aten._scaled_dot_product_cudnn_attention.default: torch._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention.default: torch._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention.default: torch._scaled_dot_product_flash_attention,
}
