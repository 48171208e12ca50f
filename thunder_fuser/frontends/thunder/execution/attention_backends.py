"""The `sdpa_kernel` blocks inside compiled code. They are noted while tracing, and entered again around each attention.

A block outside the compiled code needs nothing, since attention calls torch's own dispatch at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

Block = tuple[tuple[int, ...], bool]  # The arguments of `sdpa_kernel`, as values that a trace can print.
Blocks = tuple[Block, ...]  # The outermost comes first.

# The functions that read the back ends and that dynamo leaves whole.
ATTENDING = (
    F.scaled_dot_product_attention,
    F.multi_head_attention_forward,
    torch._native_multi_head_attention,
    torch._transformer_encoder_layer_fwd,
)

_open_blocks: ContextVar[Blocks] = ContextVar("sdpa_kernel_blocks", default=())


def enabled_backends() -> tuple[int, ...]:
    return tuple(sorted(backend.value for backend in _cur_sdpa_kernel_backends()))


def chosen_backend(*args: Any, **kwargs: Any) -> SDPBackend:
    """The back end that torch picks for these arguments of attention. It is the math one too if none takes them."""
    try:
        return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))
    except RuntimeError:
        return SDPBackend.MATH


@contextmanager
def entered(blocks: Iterable[Block]) -> Iterator[None]:
    with ExitStack() as stack:
        for backends, set_priority in blocks:
            stack.enter_context(sdpa_kernel(list(map(SDPBackend, backends)), set_priority))
            stack.callback(_open_blocks.reset, _open_blocks.set((*_open_blocks.get(), (backends, set_priority))))
        yield


@contextmanager
def traced_sdpa_kernel(backends: list[SDPBackend] | SDPBackend, set_priority: bool = False) -> Iterator[dict[str, str]]:
    """Takes the place of `sdpa_kernel` in traced code."""
    listed = [backends] if isinstance(backends, SDPBackend) else backends
    with entered([(tuple(backend.value for backend in listed), bool(set_priority))]):
        yield {}


def call_in_blocks(blocks: Blocks, which: int, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `ATTENDING[which]`. One node of an FX graph can say this, so the graph may be cut anywhere."""
    with entered(blocks):
        return ATTENDING[which](*args, **kwargs)


def noted_blocks() -> Blocks:
    """The open blocks, and last the back ends in force, since traced code may also set those one by one."""
    return *_open_blocks.get(), (enabled_backends(), False)


def own_blocks(noted: Blocks) -> Blocks:
    """Called after tracing. Drops the last of the noted blocks if it only repeats the enclosing one or the caller's."""
    *blocks, (enabled, _) = noted
    inherited = blocks[-1][0] if blocks else enabled_backends()
    return tuple(blocks) if set(enabled) == set(inherited) else noted
